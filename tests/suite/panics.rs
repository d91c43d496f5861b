//! These cases make softefa panic. It has no switch for that, so they call a function of Rust's `core` that
//! panics, at the address that `nm` gives.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

const BUG: &str = "this is a bug in softefa, and not in your program";
const RUN_FAILS: &str = "a bug in softefa ended one of the run's processes, so the run fails";
/// This is longer than the sandbox's time limit, so a run that waits for it fails its case.
const CARRY_ON: &str = "sleep 1000";

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "panics",
        cases![
            one_on_a_callers_thread_ends_the_run,
            one_on_the_background_thread_ends_the_run,
            a_script_that_ignores_one_is_ended,
            a_script_that_hides_one_and_succeeds_fails_the_run,
            one_in_a_nested_run_ends_the_outer_run,
            one_in_a_stand_in_ends_the_run,
            one_in_the_hub_leaves_no_process,
            a_peers_outstanding_request_fails
        ],
    );
}

fn program() -> String {
    let compile =
        format!("gcc -DRDMA_CORE={} panics.c scenarios/endpoint.c -libverbs -lefa", Stack::Host.rdma_core());
    sandbox::build(Stack::Host, "panics", &compile)
}

/// Returns a command that makes the shim panic on the `caller` or the `background` thread.
fn panic_on(thread: &str) -> String {
    format!("$SCRIPTS/panics/in_shim.sh {} {thread}", program())
}

/// Checks that a run of `script` fails with 125, says why, and leaves no process or file.
#[track_caller]
fn fails_the_run(options: &str, script: &str) -> Outcome {
    let words =
        format!("command/leaves_nothing.sh softefa run {options} --report report.json -- sh -c '{script}'");
    let outcome = sandbox::script(Stack::Host, &words).succeeded().printed("status 125").said(RUN_FAILS);
    assert_eq!(outcome.report()["exit_status"], 125);
    outcome
}

fn one_on_a_callers_thread_ends_the_run() {
    fails_the_run("", &panic_on("caller")).said(BUG);
}

fn one_on_the_background_thread_ends_the_run() {
    fails_the_run("", &panic_on("background")).said(BUG);
}

fn a_script_that_ignores_one_is_ended() {
    fails_the_run("", &format!("{CARRY_ON} & {}; {CARRY_ON}", panic_on("background"))).said(BUG);
}

fn a_script_that_hides_one_and_succeeds_fails_the_run() {
    fails_the_run("--quiet", &format!("trap \"\" TERM; {} 2>/dev/null; exit 0", panic_on("caller")));
}

fn one_in_a_nested_run_ends_the_outer_run() {
    fails_the_run("", &format!("softefa run -- {}; {CARRY_ON}", panic_on("caller"))).said(BUG);
}

fn one_in_a_stand_in_ends_the_run() {
    fails_the_run("--nodes 1", &format!("$SCRIPTS/panics/in_command.sh ssh ssh node0 true; {CARRY_ON}"))
        .said(BUG);
}

fn one_in_the_hub_leaves_no_process() {
    sandbox::script(Stack::Host, "panics/hub.sh").succeeded().printed("status 125").said(BUG);
}

fn a_peers_outstanding_request_fails() {
    sandbox::script(Stack::Host, &format!("panics/peer.sh {}", program())).succeeded().said(BUG);
}
