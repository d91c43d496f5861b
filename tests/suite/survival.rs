//! These cases test deaths, shortages and limits of softefa itself. Those within one program are in
//! `scenarios/survival.c`.

use crate::sandbox;
use crate::scenarios;
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "survival",
        cases![
            a_hundred_random_kills_under_load_leave_no_hang_or_leak,
            kills_under_chaos_lose_repeat_and_corrupt_nothing,
            a_scribbler_cannot_turn_fault_rules_against_others,
            each_failure_of_softefas_own_has_a_line,
            a_hub_without_descriptors_turns_callers_away_and_goes_on,
            a_full_disk_refuses_the_node_until_there_is_room,
            a_line_for_a_closed_stderr_kills_no_program,
            a_run_spares_the_children_of_the_shell_that_it_replaced,
            what_is_past_a_limit_is_refused_by_name
        ],
    );
}

fn churn(options: &str) {
    let compile =
        format!("gcc -DRDMA_CORE={} churn.c scenarios/endpoint.c -libverbs -lefa", Stack::Host.rdma_core());
    let program = sandbox::build(Stack::Host, "churn", &compile);
    let outcome = sandbox::script(Stack::Host, &format!("survival/churn.sh {program} {options}")).succeeded();
    print!("{}", outcome.stdout);
    assert!(
        outcome.bytes("worker0", "worker1", &["send"]) > 0
            && outcome.bytes("worker2", "worker0", &["read"]) > 0
    );
    assert!(outcome.report()["nodes"].as_array().unwrap().iter().all(|node| node["processes"][0].is_null()));
}

fn a_hundred_random_kills_under_load_leave_no_hang_or_leak() {
    churn("100 300");
}

fn kills_under_chaos_lose_repeat_and_corrupt_nothing() {
    churn("30 300 --chaos");
}

fn a_scribbler_cannot_turn_fault_rules_against_others() {
    let program = scenarios::program(Stack::Host);
    let scenario = "a_process_that_scribbles_on_all_it_shares_harms_only_its_own_traffic";
    sandbox::run(
        Stack::Host,
        &format!("softefa run --chaos --realistic --report report.json -- {program} {scenario}"),
    )
    .succeeded()
    .report();
}

fn each_failure_of_softefas_own_has_a_line() {
    let run = |scenario| {
        sandbox::run(Stack::Host, &format!("softefa run -- {} {scenario}", scenarios::program(Stack::Host)))
            .succeeded()
    };
    run("every_shortage_is_an_errno")
        .said("Too many open files")
        .said("Cannot allocate memory")
        .said("File too large");
    run("a_ring_that_either_end_cannot_afford_fails_the_request")
        .said("cannot share memory with a peer: Too many open files")
        .said("error[out-of-resources]");
    run("without_the_hub_rings_go_on_and_the_rest_fails_at_once").said("lost the connection to the hub");
}

fn a_hub_without_descriptors_turns_callers_away_and_goes_on() {
    sandbox::script(Stack::Host, "survival/no_descriptors.sh")
        .succeeded()
        .said("it cannot take another connection: Too many open files");
}

fn a_full_disk_refuses_the_node_until_there_is_room() {
    let script = "$SCRIPTS/survival/full_disk.sh";
    sandbox::run_with(Stack::Host, &["--perms", "1777", "--size", "33554432", "--tmpfs", "/small"], script)
        .succeeded()
        .said("cannot write the node's files in /small/fab: No space left on device");
}

fn a_line_for_a_closed_stderr_kills_no_program() {
    assert_eq!(sandbox::script(Stack::Host, "survival/closed_stderr.sh").succeeded().stdout, "1\n");
}

fn a_run_spares_the_children_of_the_shell_that_it_replaced() {
    sandbox::script(Stack::Host, "survival/bystander.sh").succeeded();
}

fn what_is_past_a_limit_is_refused_by_name() {
    for (script, message) in [
        ("softefa run --nodes 8193 true", "1..=8192"),
        ("softefa run --nodes 257 --cards 32 true", "have 8224 cards, and a fabric has room for 8192"),
        ("softefa serve --fabric fab --nodes 257 --instance p5.48xlarge", "have 8224 cards"),
        ("softefa run --nodes 256 --cards 32 --node another true", "room for 8192 cards"),
        ("softefa run --fault=delay={1..257}us true", "room for 256 rules"),
        (
            "echo faults = [ '\"block\",'{,}{,}{,}{,}{,}{,}{,}{,}{,} ] > file; softefa serve --config file",
            "line 1: a fabric has room for 256 rules",
        ),
        ("softefa run --fault $(printf loss=1%%,%.0s {1..40})block true", "256 bytes"),
    ] {
        sandbox::run(Stack::Host, script).exited(125).said(message);
    }
}
