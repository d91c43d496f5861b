//! These cases fail if a hook on the fast path stops being used.
//!
//! The background thread does the work of a missing hook, only more slowly, so no other case would notice.
//! The programs in `tests/programs/hooks` park that thread, and try each function of a library by itself.
//! They print whether the function leads into the shim, and whether it moved a packet.

use crate::sandbox::{self, CALLERS, Progress, THREAD};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

const VERBS: &str = "post_send wr_complete poll_cq start_poll req_notify_cq";
const FABRIC: &str = "send sendv sendmsg inject senddata injectdata read readv readmsg write writev writemsg \
                      writedata cq_read cq_readfrom";
/// `efa-direct` has no tagged messages, and on this card it cannot inject a write.
const ONLY_ON_EFA: &str = "tsend tsendv tsendmsg tinject tsenddata tinjectdata inject_write inject_writedata";
const COUNTERS: &str = "cntr_read cntr_wait cq_read cq_readfrom";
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

/// Runs `command` on each of `functions`. Without hooks, every one must stall, which shows that the
/// programs can tell.
fn check(
    stack: Stack,
    progress: Progress,
    command: &str,
    functions: &str,
    is_wrapped: bool,
) -> sandbox::Outcome {
    // With the thread parked and no hook, nothing can ever move, so a short timeout proves as much.
    let (timeout_ms, verdict) = if progress == CALLERS { (30_000, "moves") } else { (100, "stalls") };
    let owner = if progress == CALLERS && is_wrapped { "shim" } else { "library" };
    let script = format!(
        "{} TIMEOUT_MS={timeout_ms} softefa run --nodes 2 --require-traffic -- {command} {functions}",
        progress.script
    );
    let outcome = sandbox::run(stack, &script).succeeded();
    let expected: String = functions.split(' ').map(|name| format!("{name}: {owner}, {verdict}\n")).collect();
    assert_eq!(outcome.stdout, expected, "{command}\n{}", outcome.stderr);
    outcome
}

fn libibverbs(stack: Stack, progress: Progress) {
    let program = build(stack, "libibverbs", "");
    for objects in ["classic", "extended"] {
        let functions = if objects == "classic" { "post_send poll_cq req_notify_cq" } else { VERBS };
        check(stack, progress, &format!("{program} {objects}"), functions, true);
    }
}

/// Up to 2.2, libfabric is not wrapped, and relies on the hooks in libibverbs.
fn libfabric(stack: Stack, fabric: &str, progress: Progress) {
    let mut command = build(stack, "libfabric", "-l:libfabric.so.1");
    let has_direct_path = stack == Stack::Conda;
    let transfers = if fabric == "efa" { format!("{FABRIC} {ONLY_ON_EFA}") } else { FABRIC.into() };
    let mut setups = vec![("plain", transfers.as_str()), ("counter", COUNTERS)];
    if has_direct_path {
        let probe = sandbox::build(stack, "witness", "gcc -shared -fPIC direct_path_witness.c");
        command = format!("sh -c 'LD_PRELOAD=$LD_PRELOAD:/mnt/built/{probe} exec $0 \"$@\"' {command}");
        setups.push(("wait", WAITS));
    }
    for (setup, functions) in setups {
        let outcome =
            check(stack, progress, &format!("{command} {fabric} {setup}"), functions, has_direct_path);
        if has_direct_path && setup == "plain" {
            outcome.said("the direct data path is on");
        }
    }
}

/// With libc preloaded ahead of the shim, no library after the shim defines libc's functions.
fn a_missing_definition_fails() {
    let program = sandbox::build(Stack::Host, "no-next", "gcc hooks/no_next.c");
    let script = format!("softefa run -- sh -c 'LD_PRELOAD=libc.so.6:$LD_PRELOAD {program} $LD_PRELOAD'");
    let outcome = sandbox::run(Stack::Host, &script).succeeded();
    assert_eq!(outcome.stderr.matches("softefa: chdir fails with ENOSYS").count(), 1, "{}", outcome.stderr);
}
