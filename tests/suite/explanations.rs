//! The findings of a failed run must lead its author to the cause.

use serde_json::Value;

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases, mpi};

/// It has RDMA write, and a libefa whose WQEs never carry a whole `wr_id`.
const STACK: Stack = Stack::Debian13;

fn build(stack: Stack, name: &str, libraries: &str) -> String {
    let compile = format!(
        "gcc -DRDMA_CORE={} -DBUFFER_SIZE=65536 -fno-optimize-sibling-calls explanations/{name}.c \
         scenarios/main.c scenarios/endpoint.c -libverbs -lefa {libraries}",
        stack.rdma_core()
    );
    sandbox::build(stack, &format!("explain-{name}"), &compile)
}

fn run(stack: Stack, options: &str, command: &str) -> Outcome {
    sandbox::run(stack, &format!("softefa run --timeout 120 --report report.json {options} -- {command}"))
}

fn verbs_on(stack: Stack, options: &str, scenario: &str) -> Outcome {
    run(stack, options, &format!("{} {scenario}", build(stack, "verbs", "")))
}

fn verbs(options: &str, scenario: &str) -> Outcome {
    verbs_on(STACK, options, scenario)
}

fn libfabric(stack: Stack, options: &str, scenario: &str) -> Outcome {
    run(stack, options, &format!("{} {scenario}", build(stack, "libfabric", "-lfabric"))).exited(1)
}

fn findings(outcome: &Outcome) -> Vec<Value> {
    outcome.report()["findings"].as_array().unwrap().clone()
}

/// Checks the kinds of the findings that were printed, in their order, and that the JSON starts likewise.
#[track_caller]
fn shows(outcome: Outcome, kinds: &[&str]) -> Outcome {
    let kind_of = |line| {
        let (severity, rest) = str::strip_prefix(line, "softefa: ")?.split_once('[')?;
        ["error", "misuse"].contains(&severity).then_some(rest.split_once(']')?.0)
    };
    let shown: Vec<_> = outcome.stderr.lines().filter_map(kind_of).collect();
    assert_eq!(shown, kinds, "{}", outcome.stderr);
    let mut listed: Vec<_> = findings(&outcome).iter().map(|it| it["kind"].clone()).collect();
    let mut kinds = kinds.to_vec();
    listed.dedup();
    kinds.dedup();
    assert_eq!(listed[..kinds.len()], kinds);
    outcome
}

#[track_caller]
fn never_said(outcome: Outcome, text: &str) -> Outcome {
    assert!(!outcome.stderr.contains(text), "stderr has {text:?}:\n{}", outcome.stderr);
    outcome
}

fn an_error_comes_before_what_its_peer_sees_of_it() {
    let outcome = verbs("", "an_error_ends_the_peer").exited(1);
    // The hub may or may not have taken the dead process's QP off the card.
    let consequence = findings(&outcome)[1]["kind"].as_str().unwrap().to_owned();
    assert!(["no-such-qp", "peer-failed"].contains(&consequence.as_str()));
    shows(outcome, &["invalid-argument", &consequence]).said("fix: start with the error on node1");
}

fn an_error_that_was_outlived_comes_later() {
    shows(verbs("", "a_handled_error_and_a_fatal_one").exited(1), &["too-long", "out-of-bounds"])
        .said("the process went on after this");
}

fn misuse_comes_first_only_if_it_is_what_fails_the_run() {
    let program = format!("{} a_hasty_teardown_after_an_error", build(STACK, "verbs", ""));
    let first_kind = |outcome: Outcome| findings(&outcome)[0]["kind"].clone();
    assert_eq!(first_kind(run(STACK, "--check", &program).exited(125)), "early-deregistration");
    assert_eq!(first_kind(run(STACK, "--check", &format!("sh -c '{program}; false'")).exited(1)), "too-long");
}

fn a_recovered_rnr_is_not_blamed(stack: Stack) {
    let outcome = never_said(libfabric(stack, "", "a_message_is_delivered_late"), "receiver-not-ready");
    let outcome = never_said(outcome, "object-in-use");
    assert!(findings(&outcome).iter().any(|it| it["kind"] == "receiver-not-ready" && it["routine"] == true));
    assert_ne!(outcome.bytes("node0", "node0", &["send"]), 0);
}

fn a_lasting_rnr_is_shown(stack: Stack) {
    let outcome =
        libfabric(stack, "", "a_message_is_never_delivered").said("error[receiver-not-ready] node0");
    never_said(never_said(outcome.said("poll its CQ"), "rnr_retry"), "wr_id");
}

fn a_libfabric_bug_is_shown_alone(stack: Stack) {
    shows(libfabric(stack, "", "a_write_takes_an_offset_for_an_address"), &["out-of-bounds"])
        .said("0x10 looks like an offset")
        .said("FI_MR_VIRT_ADDR")
        .said("connect_pair (libfabric.c:");
}

fn a_refusal_that_ends_the_run_is_not_routine(stack: Stack) {
    let outcome =
        shows(libfabric(stack, "--instance c5n.18xlarge", "a_buffer_is_read_only"), &["unpinnable-memory"]);
    assert_eq!(findings(&outcome.said("a_buffer_is_read_only (libfabric.c:"))[0]["routine"], false);
}

fn a_feature_that_a_library_needed_is_not_a_probe(stack: Stack) {
    shows(libfabric(stack, "", "a_cq_is_too_deep"), &["invalid-argument"]).said("fix: ask for 32768 at most");
}

fn probes_that_were_outlived_are_not_blamed() {
    let program = sandbox::build(Stack::Conda, "mpi_hosts", "OMPI_CC=gcc mpicc mpi_hosts.c");
    let command = format!("sh -c 'mpirun -n 2 --oversubscribe {} {program}; false'", mpi::UCX);
    let outcome = run(Stack::Conda, "--nodes 2", &command).exited(1);
    assert!(findings(&outcome).iter().any(|it| it["kind"] == "unsupported" && it["routine"] == true));
    never_said(never_said(outcome, "[unsupported]"), "[invalid-argument]");
}

fn each_site_has_its_finding() {
    shows(verbs("", "two_sends_miss_one_mr").succeeded(), &["out-of-bounds"; 2])
        .said("run 1 bytes past")
        .said("run 2 bytes past")
        .said("posted in post (endpoint.c:");
    shows(verbs("", "three_refusals").succeeded(), &["invalid-argument"; 3])
        .said("fix: ask for 32768 at most");
}

fn a_loop_is_one_finding_and_hides_no_other() {
    let outcome = verbs("", "a_loop_over_mrs_and_another_bug").succeeded();
    let outcome = shows(outcome, &["out-of-bounds", "too-long", "out-of-bounds"]).said("(2000 times)");
    assert!(findings(&outcome).len() < 10);
}

fn one_bug_in_many_processes_is_one_group() {
    let program = build(STACK, "verbs", "");
    let command = format!(
        "sh -c 'for rank in $(seq 32); do \
         SOFTEFA_NODE=node$((rank % 8)) {program} two_sends_miss_one_mr & done; wait'"
    );
    shows(run(STACK, "", &command).succeeded(), &["out-of-bounds"; 2]).said("(32 times on 8 nodes)");
}

fn the_fix_knows_which_end_is_out_of_bounds() {
    let found = findings(&verbs("", "a_local_and_a_remote_miss").succeeded());
    assert_eq!(found[0]["fix"], "register at least 65543 bytes, or shorten the request");
    assert!(found[1]["fix"].as_str().unwrap().starts_with("0x10 looks like an offset; add the MR's address"));
}

fn a_dead_rail_has_its_card_and_rule() {
    let options = "--cards 2 --fault loss=1% --fault block,node=node1,card=1 --fault timeout=50ms";
    verbs(options, "a_send_on_the_second_card").succeeded().said(
        "fix: the rule `block,node=node1,card=1` drops packets between card 1 (rdmap80s0) of node0 and \
         card 1 of node1",
    );
}

fn a_shortage_has_its_limit_and_holders() {
    let outcome = verbs("--fault max-pages=100", "two_processes_use_up_the_card")
        .succeeded()
        .said("the card has 256 queue pairs, and this call needs 1; this process holds 255, explain-verbs-d ")
        .said(" holds 1; one SRD QP")
        .said("the rule `max-pages=100` leaves the card 100 registered pages, and this call needs 100;")
        .said("this process holds 16")
        .said(" holds 16; use huge pages");
    shows(outcome, &["limit-reached"; 2]);
}

fn a_qp_that_libefa_refuses_is_explained(stack: Stack) {
    shows(verbs_on(stack, "--instance p4d.24xlarge", "a_qp_with_write").exited(1), &["unsupported"])
        .said("create_qp was refused with EOPNOTSUPP: the card lacks RDMA write on p4d.24xlarge")
        .said("called in create_qp (endpoint.c:");
    verbs_on(stack, "", "a_qp_that_is_too_deep")
        .exited(1)
        .said("8192 is not a valid max_send_wr")
        .said("ask for 4096 at most");
}

fn a_request_has_its_wr_id(stack: Stack) {
    let outcome =
        verbs_on(stack, "", "the_second_of_a_list_fails").succeeded().said("request 2 (wr_id 42) on");
    assert_eq!(findings(&outcome)[0]["wr_id"], 42);
    // Only a WQE with a 64-bit request id tells the id of any but the last request of a batch.
    verbs_on(stack, "", "both_of_a_batch_fail")
        .succeeded()
        .said(if stack == Stack::Conda { "request 1 (wr_id 41) on" } else { "request 1 on" })
        .said("request 2 (wr_id 0x123456789a) on");
}

fn python_has_its_lines(stack: Stack) {
    let pyverbs = stack::directory().join("host-pyverbs/usr/lib/python3/dist-packages");
    let path = if stack == Stack::Host { format!("PYTHONPATH={}", pyverbs.display()) } else { String::new() };
    run(stack, "", &format!("env {path} python3 /mnt/programs/explanations/refusals.py"))
        .succeeded()
        .printed("refused")
        .said("called in with_the_gil (refusals.py:16) < <module> (refusals.py:30)\n")
        .said("called in without_the_gïl (refusals.py:22)\n")
        .said("(1000 times)");
}

fn a_guest_has_its_name() {
    let program = build(STACK, "verbs", "");
    let script = format!("softefa vm --node alpha --share /mnt/built -- {program} two_sends_miss_one_mr");
    let outcome = sandbox::run(STACK, &script).succeeded();
    assert_eq!(
        outcome.stderr.matches("error[out-of-bounds] guest alpha: request").count(),
        2,
        "{}",
        outcome.stderr
    );
}

fn mpi_has_one_line_about_memlock() {
    let program = sandbox::build(Stack::Conda, "mpi_hosts", "OMPI_CC=gcc mpicc mpi_hosts.c");
    let command = format!("sh -c 'ulimit -l 64; mpirun -n 2 --oversubscribe {} {program}'", mpi::TWO_SIDED);
    let stderr = run(Stack::Conda, "--nodes 2 --check", &command).succeeded().stderr;
    let lines: Vec<_> = stderr.lines().skip_while(|line| !line.contains("[above-memlock]")).skip(1).collect();
    assert_eq!(stderr.matches("[above-memlock]").count(), 1, "{stderr}");
    assert!(lines.first().is_none_or(|next| !next.starts_with("softefa:  ")), "{stderr}");
}

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        STACK,
        "explanations",
        cases![
            an_error_comes_before_what_its_peer_sees_of_it,
            an_error_that_was_outlived_comes_later,
            misuse_comes_first_only_if_it_is_what_fails_the_run,
            each_site_has_its_finding,
            a_loop_is_one_finding_and_hides_no_other,
            one_bug_in_many_processes_is_one_group,
            the_fix_knows_which_end_is_out_of_bounds,
            a_dead_rail_has_its_card_and_rule,
            a_shortage_has_its_limit_and_holders,
        ],
    );
    suite.add_all(Tier::Full, STACK, "explanations", cases![a_guest_has_its_name]);
    let with_mpi: &[(_, fn())] =
        cases![probes_that_were_outlived_are_not_blamed, mpi_has_one_line_about_memlock];
    suite.add_all(Tier::Quick, Stack::Conda, "explanations", with_mpi);
    let on_each_stack: &[(_, fn(Stack))] = cases![
        a_recovered_rnr_is_not_blamed,
        a_lasting_rnr_is_shown,
        a_libfabric_bug_is_shown_alone,
        a_refusal_that_ends_the_run_is_not_routine,
        a_feature_that_a_library_needed_is_not_a_probe,
        a_qp_that_libefa_refuses_is_explained,
        a_request_has_its_wr_id,
    ];
    for &(name, case) in on_each_stack {
        for stack in [STACK, Stack::Conda] {
            suite.add(Tier::quick_if(stack == STACK), stack, &format!("explanations::{name}"), move || {
                case(stack)
            });
        }
    }
    for stack in [Stack::Host, Stack::Debian13] {
        suite.add(Tier::Quick, stack, "explanations::python_has_its_lines", move || {
            python_has_its_lines(stack)
        });
    }
}
