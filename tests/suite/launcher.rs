//! These cases test `softefa vm` and `softefa vfio-user` themselves.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "launcher",
        cases![
            streams_files_variables_and_the_status_pass_through,
            a_signal_reaches_the_command_and_nothing_is_left,
            the_time_limit_ends_everything,
            a_panic_shows_the_console_and_fails,
            a_module_is_built_and_loaded_and_its_warning_fails_a_check,
            the_log_names_registers_commands_and_interrupts,
            a_qemu_of_ones_own_takes_the_printed_options,
            bad_options_are_refused_at_once
        ],
    );
    suite.add_all(
        Tier::Full,
        Stack::Host,
        "launcher",
        cases![
            a_closed_stdout_ends_the_command,
            a_terminal_stays_a_terminal,
            a_missing_program_gives_127,
            a_signal_ends_a_guest_that_hangs,
            a_boot_that_never_ends_is_reported,
            the_clocksource_watchdog_is_off,
            switching_off_early_fails,
            a_stray_breakpoint_gets_one_more_boot,
            an_edited_driver_replaces_the_kernels,
            a_module_that_fails_says_why,
            the_users_own_kernel_and_root_boot,
            a_debugger_is_waited_for
        ],
    );
}

fn script(words: &str) -> Outcome {
    sandbox::script(Stack::Host, words)
}

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, script)
}

fn streams_files_variables_and_the_status_pass_through() {
    let outcome = script("launcher/pass_through.sh").exited(7);
    assert_eq!(
        outcome.stderr,
        "a \"b\" $c é /out 10.239.0.0/16 dev eth0 proto kernel scope link src 10.239.0.1\n"
    );
}

fn a_closed_stdout_ends_the_command() {
    run("softefa vm -- yes | head -n 1").exited(141).printed("y\n");
}

fn a_terminal_stays_a_terminal() {
    let command = r"softefa vm -- sh -c 'test -t 0 -a -t 1 && read word && echo got \$word'";
    run(&format!(r#"echo hello | script -qec "{command}" /dev/null"#)).succeeded().printed("got hello");
}

fn a_missing_program_gives_127() {
    run("softefa vm -- absent").exited(127).said("cannot run absent: not found");
}

fn a_signal_reaches_the_command_and_nothing_is_left() {
    script("launcher/signal.sh").succeeded().printed("caught\nstatus 9");
}

fn a_signal_ends_a_guest_that_hangs() {
    script("launcher/hung_guest.sh").succeeded().printed("status 143").said("did not answer a signal");
}

fn a_boot_that_never_ends_is_reported() {
    script("launcher/endless_boot.sh").succeeded().said("Waiting for root device").printed("status 143");
}

/// Linux 7 can deadlock in it while it boots.
fn the_clocksource_watchdog_is_off() {
    let count = |options| {
        let script = format!("softefa vm {options} --share $SCRIPTS -- $SCRIPTS/launcher/watchdog_runs.sh");
        run(&script).succeeded().stdout.trim().parse::<u32>().unwrap()
    };
    assert_eq!(count(""), 0);
    assert!(count("--append tsc=watchdog") > 0);
}

fn the_time_limit_ends_everything() {
    let outcome = script("launcher/time_limit.sh");
    assert_eq!(outcome.succeeded().printed("status 124").stderr, "softefa: timed out after 2 s\n");
}

fn a_panic_shows_the_console_and_fails() {
    run("softefa vm -- sh -c 'echo c > /proc/sysrq-trigger'")
        .exited(125)
        .said("Call Trace:")
        .said("node0: the guest's kernel panicked: sysrq triggered crash");
}

fn switching_off_early_fails() {
    run("softefa vm -- sh -c 'poweroff; sleep 600'")
        .exited(125)
        .said("switched off before the command ended");
}

fn a_module_is_built_and_loaded_and_its_warning_fails_a_check() {
    script("launcher/module_warning.sh")
        .exited(125)
        .printed("0\nran\n")
        .said("Call Trace:")
        .said("misuse[kernel-report] guest node0: the kernel reported ");
}

fn a_stray_breakpoint_gets_one_more_boot() {
    let outcome =
        script("launcher/breakpoint.sh").exited(125).said("Oops: int3").said("the guest's kernel panicked");
    assert_eq!((&*outcome.stdout, outcome.stderr.matches("booting again").count()), ("ran\n", 2));
    script("launcher/breakpoint_in_worker.sh").succeeded().printed("ran").said("booting again");
}

fn an_edited_driver_replaces_the_kernels() {
    script("launcher/edited_driver.sh").succeeded().printed("edited").printed("efa_0");
}

fn a_module_that_fails_says_why() {
    script("launcher/module.sh 'return -ENOSPC'")
        .exited(125)
        .said("cannot load the module sample: No space left");
    script("launcher/module.sh oops").exited(125).said("error:").said("cannot build /out/m");
}

fn the_users_own_kernel_and_root_boot() {
    let script = r#"softefa vm --kernel "$SOFTEFA_CACHE"/kernel-6.12.*/boot/vmlinuz-* \
        --root "$SOFTEFA_CACHE/../debian13" -- sh -c 'uname -r; which mpirun'"#;
    run(script).succeeded().printed("6.12.").printed("/usr/bin/mpirun");
}

fn the_log_names_registers_commands_and_interrupts() {
    let script = "SOFTEFA_LOG=debug softefa vm -- true";
    run(script)
        .succeeded()
        .said("write AQ_PROD_DB")
        .said("command CREATE_EQ")
        .said("interrupt 0, for the admin");
}

fn a_debugger_is_waited_for() {
    // The instruction pointer is still at the reset vector.
    script("launcher/debugger.sh").succeeded().printed("$f0ff").printed("ran");
}

fn a_qemu_of_ones_own_takes_the_printed_options() {
    let outcome =
        script("launcher/own_qemu.sh").succeeded().printed("status 125").said("another server uses it");
    assert!(!outcome.stdout.contains(".sock"));
}

fn bad_options_are_refused_at_once() {
    for (arguments, cause) in [
        ("vm --kernel 6.13 -- true", "give latest, latest-16k, 6.12, debug, debug-latest or a kernel image"),
        ("vm --kernel /etc/passwd -- true", "neither a bzImage nor a vmlinux"),
        ("vm --arch riscv -- true", "give x86-64 or arm64"),
        ("vm --arch aarch64 -- true", "needs this softefa built for arm64"),
        ("vm --arch arm64 --iommu -- true", "--iommu needs an x86-64 guest"),
        ("vm --kernel latest-16k -- true", "needs --arch arm64"),
        ("vm --module /etc/passwd -- true", "/etc/passwd is not a kernel module"),
        ("vm --module-src /etc -- true", "it has no Kbuild, Makefile or CMakeLists.txt"),
        ("vm --root /etc/passwd -- true", "not a directory"),
        ("vm --memory 1 -- true", "give a size from 256M"),
        ("vm --admin-api 3 -- true", "give 0.1, 0.2 or 0.3"),
        ("pair --iommu -- true", "--vm"),
        ("pair --vm --node a --node a -- true", "two guests cannot share a"),
        ("vfio-user --socket /etc/passwd", "it exists, and is not a socket"),
        ("vfio-user --socket a --cards 2", "give --socket once for each"),
        ("run -- softefa vm --cards 2 -- true", "its number of cards is 1"),
    ] {
        run(&format!("softefa {arguments}")).exited(125).said(cause);
    }
    run("SOFTEFA_CACHE=/etc/x softefa vm -- true").exited(125).said("set SOFTEFA_CACHE to another directory");
}
