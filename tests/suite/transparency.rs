//! These cases test that what is legal beside a real card is legal beside softefa's, or else is explained.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

const STACK: Stack = Stack::Debian13;

/// Each scenario comes with the options of its run, and with what softefa must say.
const SCENARIOS: [(&str, &str, &[&str]); 13] = [
    ("a_thread_posts_while_another_has_a_batch_open", "", &[]),
    ("a_thread_gets_the_spin_lock_of_a_poller_on_its_core", "", &[]),
    ("a_pending_cancellation_waits_for_the_program", "--check --fault admin=reg_mr,stall=1ms", &[]),
    ("a_thread_is_cancelled_through_the_shims_frames", "", &[]),
    ("a_thread_may_block_every_signal", "", &[]),
    ("a_thread_may_have_a_small_stack", "--check --chaos", &["called in use_the_card"]),
    ("a_coroutine_may_have_a_small_stack", "--check --chaos", &["called in use_the_card"]),
    ("the_process_ends_with_its_last_thread", "--capture packets.pcapng", &["the exit handlers ran"]),
    ("a_pinned_real_time_poller_leaves_the_card_a_core", "", &[]),
    (
        "a_handler_jumps_out_of_a_verb",
        "--fault admin=reg_mr,stall=1h,after=2",
        &["has jumped out of an RDMA"],
    ),
    ("closing_a_range_of_descriptors_releases_a_device", "--fault max-qp=2", &[]),
    (
        "a_child_that_bypasses_the_fork_handlers_is_told_so",
        "",
        &["use fork\nsoftefa: this process cannot use"],
    ),
    ("calls_that_softefa_makes_fail_are_explained", "", &["do that before opening", "raise `ulimit -l`"]),
];

/// POSIX lets `pthread_cancel` act in these. The shim's own `open` and `close` are not imports.
const CANCELLATION_POINTS: &str = "accept accept4 clock_nanosleep connect epoll_wait fcntl fdatasync fsync \
    msync nanosleep open openat pause poll ppoll pread pread64 pwrite pwrite64 read readv recv recvfrom \
    recvmsg select send sendmsg sendto sigwait sleep usleep wait waitpid write writev";

pub fn add(suite: &mut Suite) {
    for (name, options, messages) in SCENARIOS {
        suite.add(Tier::Quick, STACK, &format!("transparency::{name}"), move || {
            let program = build("transparency", "transparency/threads.c transparency/process.c -rdynamic");
            let options = format!("--require-traffic --allow unmapped-memory,leaked-objects {options}");
            let outcome = sandbox::run(STACK, &format!("softefa run {options} -- {program} {name} >&2"));
            messages.iter().fold(outcome.succeeded(), |outcome, message| outcome.said(message));
        });
    }
    suite.add_all(
        Tier::Quick,
        STACK,
        "transparency",
        cases![
            a_correct_program_is_clean_under_thread_sanitizer,
            thread_sanitizer_finds_races_between_threads_and_with_the_card,
            each_copy_of_libfabric_serves_its_own_callers
        ],
    );
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "transparency",
        cases![
            a_program_without_cards_sees_no_difference,
            the_shim_needs_only_libc_and_none_of_its_cancellation_points,
            a_program_that_loses_the_shim_is_named
        ],
    );
}

fn build(name: &str, sources: &str) -> String {
    let harness = "scenarios/main.c scenarios/endpoint.c -libverbs -lefa -pthread";
    sandbox::build(STACK, name, &format!("gcc -DRDMA_CORE={} {sources} {harness}", STACK.rdma_core()))
}

fn sanitized(scenario: &str) -> Outcome {
    let program = build("sanitized", "-fsanitize=thread transparency/sanitized.c");
    sandbox::run(STACK, &format!("softefa run --require-traffic -- {program} {scenario}"))
}

fn a_correct_program_is_clean_under_thread_sanitizer() {
    let outcome = sanitized("correct").succeeded();
    assert!(!outcome.stderr.contains("ThreadSanitizer"), "{}", outcome.stderr);
}

fn thread_sanitizer_finds_races_between_threads_and_with_the_card() {
    sanitized("race_between_threads").exited(66).said("global 'unguarded'");
    sanitized("race_with_the_card").exited(66).said("change_buffer_in_flight").said("'EFA card'");
}

fn each_copy_of_libfabric_serves_its_own_callers() {
    let program = sandbox::build(STACK, "two-libfabrics", "gcc transparency/two_libfabrics.c");
    let copies = "for name in libfabric-1a2b libfabric; do cp /usr/lib/*/libfabric.so.1 $name.so.1; done";
    let run = format!("FI_PROVIDER=efa softefa run -- {program} ./libfabric-1a2b.so.1 ./libfabric.so.1");
    sandbox::run(STACK, &format!("{copies}; {run}")).succeeded();
}

fn a_program_without_cards_sees_no_difference() {
    for compiler in ["gcc", "musl-gcc"] {
        let program = sandbox::build(Stack::Host, compiler, &format!("{compiler} transparency/plain.c"));
        let script = format!("{program}; softefa run --nodes 1 -- sh -c {program}");
        let outcome = sandbox::run(Stack::Host, &script).succeeded();
        let figures: Vec<u64> = outcome.stdout.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let [alone, 0, with_shim, 1] = figures[..] else { panic!("{figures:?}") };
        // The usual `ulimit -l` is 8 MiB, and such a program needs less than 3.
        assert!(with_shim - alone < 4096 && outcome.stderr.is_empty(), "{figures:?}: {}", outcome.stderr);
    }
}

fn the_shim_needs_only_libc_and_none_of_its_cancellation_points() {
    let inspect = |tool| {
        sandbox::run(Stack::Host, &format!("softefa run -- sh -c '{tool} $LD_PRELOAD'")).succeeded().stdout
    };
    let dynamic = inspect("readelf --dynamic");
    let needed: Vec<_> = dynamic.lines().filter(|line| line.contains("NEEDED")).collect();
    assert!(matches!(needed[..], [only] if only.contains("libc.so.6")), "{needed:?}");
    let imports = inspect("nm --dynamic --undefined-only --without-symbol-versions --just-symbols");
    let is_imported = |name: &&str| imports.lines().any(|line| line == *name);
    assert!(is_imported(&"malloc"));
    assert_eq!(CANCELLATION_POINTS.split(' ').find(is_imported), None);
}

fn a_program_that_loses_the_shim_is_named() {
    let run = |command: &str| sandbox::run(Stack::Host, &format!("softefa run -- {command}"));
    run("env -i /usr/bin/ibv_devinfo").said("ibv_devinfo was started without softefa's LD_PRELOAD");
    run("env -u SOFTEFA_FABRIC ibv_devinfo").said("ibv_devinfo was started without SOFTEFA_FABRIC");
    assert_eq!(run("env -i /usr/bin/env").succeeded().stdout, "");
    for (library, message) in
        [("libibverbs.so.1", "load it without that flag"), ("libefa.so.1", "RTLD_DEEPBIND")]
    {
        run(&format!("python3 -c 'import ctypes, os; ctypes.CDLL(\"{library}\", os.RTLD_DEEPBIND)'"))
            .succeeded()
            .said(message);
    }
}
