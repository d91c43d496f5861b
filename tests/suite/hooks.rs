//! These cases fail if a hook on the fast path stops being used.
//!
//! The background thread does the work of a missing hook, only more slowly, so no other case would notice.
//! The programs in `tests/programs/hooks` run without that thread, and call each function of a library once.
//! They print whether the function leads into the shim, and whether the call moved a packet.

use crate::sandbox::{self, CALLERS, Outcome, Progress, THREAD};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

const CLASSIC_VERBS: &str = "post_recv post_send poll_cq req_notify_cq";
const EXTENDED_VERBS: &str = "wr_complete start_poll(send_cq) start_poll(recv_cq)";
const POLLS: &str = "cq_read cq_readfrom";
const TRANSFERS: &str =
    "send sendv sendmsg inject senddata injectdata read readv readmsg write writev writemsg writedata";
/// `efa-direct` has no tagged messages or receipts, and on this card it cannot inject a write.
const ONLY_ON_EFA: &str =
    "inject_write inject_writedata tsend tsendv tsendmsg tinject tsenddata tinjectdata cq_read(receipt)";
const COUNTERS: &str = "cntr_read cntr_wait";
/// In libfabric 2.1, the efa provider cannot wait on a CQ.
const WAITS: &str = "cq_sread cq_sreadfrom trywait";

pub fn add(suite: &mut Suite) {
    for progress in [CALLERS, THREAD] {
        for stack in stack::ALL {
            let name = format!("hooks::libibverbs{}", progress.suffix);
            suite.add(Tier::Quick, stack, &name, move || libibverbs(stack, progress));
        }
        // Only the Debian 13 root has libfabric's headers.
        for stack in [Stack::Debian13, Stack::Conda] {
            for fabric in ["efa", "efa-direct"] {
                let name = format!("hooks::libfabric::{fabric}{}", progress.suffix);
                let tier = Tier::quick_if(progress == CALLERS);
                suite.add(tier, stack, &name, move || libfabric(stack, fabric, progress));
            }
        }
    }
    suite.add(Tier::Quick, Stack::Host, "hooks::a_missing_definition_fails", a_missing_definition_fails);
}

fn build(stack: Stack, library: &str, libraries: &str) -> String {
    let sources = format!("hooks/{library}.c hooks/harness.c scenarios/endpoint.c");
    let compile = format!("gcc -DRDMA_CORE={} {sources} {libraries} -libverbs -lefa", stack.rdma_core());
    sandbox::build(stack, &format!("hooks-{library}"), &compile)
}

/// Checks what `command` prints about `functions`. Without hooks, every one must stall, which shows that
/// the programs can tell.
fn check(stack: Stack, progress: Progress, command: &str, functions: &str, is_wrapped: bool) -> Outcome {
    let verdict = if progress == CALLERS { "moves" } else { "stalls" };
    let owner = if progress == CALLERS && is_wrapped { "shim" } else { "library" };
    let line = |name| match name {
        // A receive gives the card nothing to do.
        "post_recv" => format!("{name}: {owner}\n"),
        _ => format!("{name}: {owner}, {verdict}\n"),
    };
    let script = format!("{} softefa run --require-traffic -- {command}", progress.script);
    let outcome = sandbox::run(stack, &script).succeeded();
    let expected: String = functions.split(' ').map(line).collect();
    assert_eq!(outcome.stdout, expected, "{command}\n{}", outcome.stderr);
    outcome
}

fn libibverbs(stack: Stack, progress: Progress) {
    let program = build(stack, "libibverbs", "");
    let all_verbs = format!("{CLASSIC_VERBS} {EXTENDED_VERBS}");
    check(stack, progress, &format!("{program} classic"), CLASSIC_VERBS, true);
    check(stack, progress, &format!("{program} extended"), &all_verbs, true);
}

/// Up to 2.2, libfabric is not wrapped, and relies on the hooks in libibverbs.
fn libfabric(stack: Stack, fabric: &str, progress: Progress) {
    let mut command = build(stack, "libfabric", "-l:libfabric.so.1");
    let has_direct_path = stack == Stack::Conda;
    let transfers = if fabric == "efa" { format!("{TRANSFERS} {ONLY_ON_EFA}") } else { TRANSFERS.into() };
    let mut setups = vec![("plain", transfers.as_str()), ("counter", COUNTERS)];
    if has_direct_path {
        let probe = sandbox::build(stack, "witness", "gcc -shared -fPIC direct_path_witness.c");
        command = format!("sh -c 'LD_PRELOAD=$LD_PRELOAD:/mnt/built/{probe} exec $0 \"$@\"' {command}");
        setups.push(("wait", WAITS));
    }
    let by_handle = format!("env BY_HANDLE=1 {command} {fabric} counter");
    check(stack, progress, &by_handle, &format!("{POLLS} {COUNTERS}"), has_direct_path);
    if has_direct_path {
        let library = format!("{}/lib", stack::conda_prefix());
        let renamed = format!(
            "sh -c 'cp {library}/libfabric.so.1 libwheel.so; LD_LIBRARY_PATH={library} \
             LD_PRELOAD=$LD_PRELOAD:./libwheel.so exec $0 \"$@\"' {command} {fabric} counter"
        );
        check(stack, progress, &renamed, &format!("{POLLS} {COUNTERS}"), true);
    }
    for (setup, functions) in setups {
        let (command, functions) = (format!("{command} {fabric} {setup}"), format!("{POLLS} {functions}"));
        let outcome = check(stack, progress, &command, &functions, has_direct_path);
        if has_direct_path && setup == "plain" {
            outcome.said("the direct data path is on");
        }
    }
}

/// With libc preloaded ahead of the shim, no library after the shim defines libc's functions.
fn a_missing_definition_fails() {
    let program = sandbox::build(Stack::Host, "no-next", "gcc hooks/no_next.c");
    let script = format!("softefa run -- sh -c 'LD_PRELOAD=libc.so.6:$LD_PRELOAD {program}'");
    let outcome = sandbox::run(Stack::Host, &script).succeeded();
    assert_eq!(outcome.stderr.matches("softefa: chdir fails with ENOSYS").count(), 1, "{}", outcome.stderr);
}
