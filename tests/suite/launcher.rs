//! `softefa vm` and `softefa vfio-user` themselves.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier};

/// A module whose loading runs the C statement in `$BODY`.
const WRITE_MODULE: &str = r##"mkdir -p m; echo 'obj-m += sample.o' > m/Kbuild
    echo "#include <linux/module.h>
    static int level; module_param(level, int, 0444); MODULE_LICENSE(\"GPL\"); MODULE_DESCRIPTION(\"a test\");
    static int __init start(void) { $BODY; return 0; } module_init(start);" > m/sample.c"##;
/// Fails if a process of the run or a file of its own is left.
const NOTHING_IS_LEFT: &str = "[ -z \"$(grep -ls 'ld-linu[x]' /proc/[0-9]*/comm; ls /tmp)\" ]";

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, script)
}

pub fn add(suite: &mut Suite) {
    let mut case =
        |tier, name: &str, case: fn()| suite.add(tier, Stack::Host, &format!("launcher::{name}"), case);

    case(Tier::Quick, "streams_files_variables_and_the_status_pass_through", || {
        let script = r#"head -c 3000000 /dev/urandom > in; status=0
            NOTE='a "b" $c' softefa vm -- sh -c 'cat; echo "$NOTE" $1 $PWD $(ip route) >&2; cp in copy; echo > /usr/x; exit 7' - é \
                < in > out || status=$?
            cmp in out; cmp in copy; [ -O copy ]; exit $status"#;
        let outcome = run(script).exited(7);
        assert_eq!(
            outcome.stderr,
            "a \"b\" $c é /out 10.239.0.0/16 dev eth0 proto kernel scope link src 10.239.0.1\n"
        );
    });
    case(Tier::Full, "a_closed_stdout_ends_the_command", || {
        run("softefa vm -- yes | head -n 1").exited(141).printed("y\n");
    });
    case(Tier::Full, "a_terminal_stays_a_terminal", || {
        run("echo hello | script -qec \"softefa vm -- sh -c 'test -t 0 -a -t 1 && read word && echo got \\$word'\" /dev/null")
            .succeeded()
            .printed("got hello");
    });
    case(Tier::Full, "a_missing_program_gives_127", || {
        run("softefa vm -- absent").exited(127).said("cannot run absent: not found");
    });
    case(Tier::Quick, "a_signal_reaches_the_command_and_nothing_is_left", || {
        let script =
            "set -m; softefa vm -- sh -c 'trap \"echo caught; exit 9\" INT; touch started; sleep 600' &
            until [ -e started ]; do sleep 0.1; done; kill -INT $!; wait $! || echo status $?";
        run(&format!("{script}\n{NOTHING_IS_LEFT}")).succeeded().printed("caught\nstatus 9");
    });
    case(Tier::Full, "a_signal_ends_a_guest_that_hangs", || {
        let script = "softefa vm -- sh -c 'touch started; sleep 600' &
            until [ -e started ]; do sleep 0.1; done
            for process in $(grep -ls 'qemu-syste[m]' /proc/[0-9]*/cmdline); do
                grep -q ld-linux ${process%cmdline}comm && kill -STOP ${process//[^0-9]}
            done
            kill $!; wait $! || echo status $?";
        run(&format!("{script}\n{NOTHING_IS_LEFT}")).succeeded().printed("status 143");
    });
    case(Tier::Quick, "the_time_limit_ends_everything", || {
        let outcome =
            run(&format!("softefa vm --timeout 2 -- sleep 600 || echo status $?\n{NOTHING_IS_LEFT}"));
        assert_eq!(outcome.succeeded().printed("status 124").stderr, "softefa: timed out after 2 s\n");
    });
    case(Tier::Quick, "a_panic_shows_the_console_and_fails", || {
        run("softefa vm -- sh -c 'echo c > /proc/sysrq-trigger'")
            .exited(125)
            .said("Call Trace:")
            .said("node0: the guest's kernel panicked: sysrq triggered crash");
    });
    case(Tier::Full, "switching_off_early_fails", || {
        run("softefa vm -- sh -c 'poweroff; sleep 600'")
            .exited(125)
            .said("switched off before the command ended");
    });
    case(Tier::Quick, "a_module_is_built_and_loaded_and_its_warning_fails_a_check", || {
        let script = format!(
            "BODY='WARN_ON(level == 3)'; {WRITE_MODULE}
             softefa vm --check --module-src m -- cat /sys/module/sample/parameters/level
             softefa vm --check --module m/sample.ko --append sample.level=3 -- echo ran"
        );
        run(&script)
            .exited(125)
            .printed("0\nran\n")
            .said("Call Trace:")
            .said("since the kernel reported WARNING:");
    });
    case(Tier::Full, "a_stray_breakpoint_gets_one_more_boot", || {
        // A spare byte of the CMOS outlasts the reset.
        let script = format!(
            r#"BODY='char seen; asm volatile("mov $112,%%al; outb %%al,$112; inb $113,%%al" : "=a"(seen));
                     if (level || seen != 90) asm volatile("mov $112,%al; outb %al,$112; mov $90,%al; outb %al,$113; int3")'
               {WRITE_MODULE}
               softefa vm --accel tcg --check --module-src m -- echo ran
               softefa vm --accel tcg --module m/sample.ko --append sample.level=1 -- echo again"#
        );
        let outcome = run(&script).exited(125).said("Oops: int3").said("the guest's kernel panicked");
        assert_eq!((&*outcome.stdout, outcome.stderr.matches("booting again").count()), ("ran\n", 2));
    });
    case(Tier::Full, "an_edited_driver_replaces_the_kernels", || {
        let script = r#"cp -r "$SOFTEFA_CACHE"/kernel-latest.*/efa .; echo 'MODULE_VERSION("edited");' >> efa/efa_main.c
            softefa vm --check --module-src efa -- sh -ec 'modprobe -r efa; modprobe efa; cat /sys/module/efa/version; ibv_devices'"#;
        run(script).succeeded().printed("edited").printed("efa_0");
    });
    case(Tier::Full, "a_module_that_fails_says_why", || {
        run(&format!("BODY='return -ENOSPC'; {WRITE_MODULE}; softefa vm --module-src m -- true"))
            .exited(125)
            .said("cannot load the module sample: No space left");
        run(&format!("BODY=oops; {WRITE_MODULE}; softefa vm --module-src m -- true"))
            .exited(125)
            .said("error:")
            .said("cannot build /out/m");
    });
    case(Tier::Full, "the_users_own_kernel_and_root_boot", || {
        let script = r#"softefa vm --kernel "$SOFTEFA_CACHE"/kernel-6.12.*/boot/vmlinuz-* --root "$SOFTEFA_CACHE/../debian13" -- \
            sh -c 'uname -r; which mpirun'"#;
        run(script).succeeded().printed("6.12.").printed("/usr/bin/mpirun");
    });
    case(Tier::Quick, "the_log_names_registers_commands_and_interrupts", || {
        let script = "SOFTEFA_LOG=debug softefa vm -- true";
        run(script)
            .succeeded()
            .said("write AQ_PROD_DB")
            .said("command CREATE_EQ")
            .said("interrupt 0, for the admin");
    });
    case(Tier::Full, "a_debugger_is_waited_for", || {
        let script = r#"softefa vm --gdb -- echo ran 2> said &
            until [ -S "$(grep -o '/tmp/[^ ]*/gdb' said)" ]; do sleep 0.1; done
            python3 - "$(grep -o '/tmp/[^ ]*/gdb' said)" <<< "
import socket, sys
stub = socket.socket(socket.AF_UNIX); stub.connect(sys.argv[1]); stub.sendall(b'\$p10#d1')
answer = b''
while b'#' not in answer: answer += stub.recv(99)
print(answer.decode(), flush=True); stub.sendall(b'+\$D#44'); stub.recv(99)"
            wait $!"#;
        // The instruction pointer is still at the reset vector.
        run(script).succeeded().printed("$f0ff").printed("ran");
    });
    case(Tier::Quick, "a_qemu_of_ones_own_takes_the_printed_options", || {
        let script = r#"softefa vfio-user --socket "efa, it's.sock" > options &
            until [ -s options ]; do sleep 0.1; done
            softefa vfio-user --socket "efa, it's.sock" || echo status $?
            cd "$SOFTEFA_CACHE"/qemu.*/usr; libraries=$PWD/lib/x86_64-linux-gnu
            for guest in first second; do
                eval QEMU_MODULE_DIR=$libraries/qemu $libraries/ld-linux-x86-64.so.2 --library-path $libraries bin/qemu-system-x86_64 \
                    -L share/qemu -L share/seabios -nodefaults -display none -serial stdio -no-reboot "$(cat /out/options)" \
                    -kernel "$SOFTEFA_CACHE"/kernel-latest.*/vmlinux -append "'console=ttyS0 panic=-1'" > /out/console
                grep -F '[1d0f:efa2]' /out/console
            done
            kill $!; wait $!; ls /out"#;
        let outcome = run(script).succeeded().printed("status 125").said("another server uses it");
        assert!(!outcome.stdout.contains(".sock"));
    });
    case(Tier::Quick, "bad_options_are_refused_at_once", || {
        for (arguments, cause) in [
            ("vm --kernel 6.13 -- true", "give latest, 6.12 or a kernel image"),
            ("vm --kernel /etc/passwd -- true", "neither a bzImage nor a vmlinux"),
            ("vm --module /etc/passwd -- true", "/etc/passwd is not a kernel module"),
            ("vm --module-src /etc -- true", "it has no Kbuild or Makefile"),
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
        run("SOFTEFA_CACHE=/etc/x softefa vm -- true")
            .exited(125)
            .said("set SOFTEFA_CACHE to another directory");
    });
}
