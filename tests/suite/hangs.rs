//! Each kind of hang must have its true cause on the first line, whether a timeout or an interrupt ends it.

use serde_json::json;

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases, mpi};

const STACK: Stack = Stack::Debian13;
const DEADLOCK: &str = "every process waits for a message, and none is on its way";
const LONG_RETRIES: &str = "--fault timeout=10min";

/// Each row has a kind for `tests/programs/hangs/verbs.c`, the options that it needs, the reason of the first
/// wait, and what the lines must say. A `*` stands for any text.
const HANGS: &[(&str, &str, &str, &[&str])] = &[
    (
        "no-receive",
        "",
        "no-receive",
        &[
            "QP 41216 of node1 (*) has no receive posted, and its process has never polled",
            "request 1* on QP 40960 of node0 (*), a write of 1.0 MiB for QP 41216 on node1, has waited * s",
        ],
    ),
    (
        "stopped",
        "",
        "stopped",
        &["node1 (*) is stopped, by a signal or a debugger", "request 1* a write of 8 B"],
    ),
    (
        "wrong-cq",
        "",
        "unread-completions",
        &[
            "1 completion has lain unread in CQ * of node0 (*) for * s, although the process polls",
            "node1 (*) has never polled",
        ],
    ),
    (
        "unarmed",
        "",
        "unread-completions",
        &["unread in CQ * of node1 *; the CQ is not armed", "node0 (*) polls"],
    ),
    ("armed", "", "unread-completions", &["unread in CQ * of node1 *; the CQ is armed", "node0 (*) polls"]),
    (
        "no-doorbell",
        "",
        "no-doorbell",
        &["node0 (*) has written requests for QP 40960 and has rung no doorbell", "node1"],
    ),
    ("not-ready", "", "qp-not-ready", &["QP 40960 of node0 (*) has requests, and is in state SQD", "node1"]),
    (
        "write",
        "--fault block --fault timeout=10min",
        "rule",
        &["the rule `block` drops the packets", "request 1"],
    ),
    ("write", "--fault delay=1min", "rule", &["the rule `delay=1min` delays the packets", "request 1"]),
    (
        "write",
        "--fault admin=create_ah,stall=1min",
        "rule",
        &["the rule `*` stalls the command CREATE_AH of node"],
    ),
    (
        "dropped-datagram",
        "",
        "dropped-datagram",
        &["a datagram for QP 41216 of node1 *has no receive posted", "node0"],
    ),
    (
        "lost-datagram",
        "--fault block",
        "rule",
        &["the rule `block` drops datagrams", "node0 (*) polls", "node1 (*) polls"],
    ),
    (
        "failed",
        "",
        "failed",
        &["node1 (*) ended with status 3 * s ago", "node0 (*) polls with nothing on its way to it"],
    ),
    ("killed", "", "failed", &["node1 (*) was killed by SIGKILL", "node0 (*) polls"]),
    ("ended", "", "ended", &["node1 (*) ended with status 0", "node0 (*) polls"]),
    (
        "idle",
        "",
        "idle",
        &["node1 (*) has never polled, so it is busy or blocked elsewhere", "node0 (*) polls"],
    ),
    (
        "deadlock",
        "",
        "polling",
        &[
            DEADLOCK,
            "node0 (*) polls *in poll_for_ever (verbs.c:*be_initiator",
            "node1 (*) polls *in poll_for_ever (verbs.c:*be_target",
        ],
    ),
    (
        "after-error",
        "",
        "idle",
        &["error[out-of-bounds] node0", "node1 (*) has never polled", "node0 (*) polls"],
    ),
    (
        "elsewhere",
        "",
        "idle",
        &["2 processes on node0 and node1 do not poll*no process is waiting for a card"],
    ),
    ("busy", "", "", &["nothing is stuck, and data was still moving"]),
];

pub fn add(suite: &mut Suite) {
    for &(kind, options, reason, lines) in HANGS {
        let rule = options.split([' ', '=']).nth(1).map_or(String::new(), |effect| format!("::{effect}"));
        suite.add(Tier::Quick, STACK, &format!("hangs::{kind}{rule}"), move || {
            let outcome = times_out(STACK, &format!("run {options}"), &format!("{} {kind}", verbs()), lines);
            assert_eq!(outcome.report()["waits"][0]["reason"].as_str().unwrap_or_default(), reason);
        });
    }
    for stack in [Stack::Debian13, Stack::Conda] {
        for fabric in ["efa", "efa-direct"] {
            let rows: [(_, &[_]); _] = [
                (
                    "more",
                    &["node0 (*) has written requests for QP * and has rung no doorbell", "node1 (*) polls"],
                ),
                (
                    "asleep",
                    &["node1 (*has not polled for", "node0 (*) polls *await_completion (libfabric.c:"],
                ),
                (
                    "deadlock",
                    &[
                        DEADLOCK,
                        "2 processes on node0 and node1 poll with nothing on its way to them, in await_",
                    ],
                ),
            ];
            for (kind, lines) in rows {
                // On this fabric, libfabric 2.1 sends a message at once in spite of FI_MORE.
                if (stack, fabric, kind) == (Stack::Debian13, "efa", "more") {
                    continue;
                }
                let name = format!("hangs::libfabric::{fabric}::{kind}");
                suite.add(Tier::quick_if(fabric == "efa-direct"), stack, &name, move || {
                    times_out(stack, "run", &format!("{} {fabric} {kind}", libfabric(stack)), lines);
                });
            }
        }
    }
    suite.add_all(
        Tier::Quick,
        STACK,
        "hangs",
        cases![
            the_report_has_the_request,
            a_rule_under_a_stock_program_is_named,
            a_security_group_is_named,
            a_crowd_that_waits_for_one_makes_three_lines,
            a_stopped_process_still_shows_its_request,
            a_stopped_peer_and_a_cut_link_show_across_hosts,
            a_guest_is_explained_too,
        ],
    );
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "hangs",
        cases![status_top_and_the_terminals_interrupt_say_the_same, memcheck_finds_no_fault_in_the_sampling],
    );
    suite.add_all(Tier::Quick, Stack::Conda, "hangs", cases![the_odd_rank_out_comes_first]);
    suite.add_all(Tier::Quick, Stack::Docker, "hangs", cases![a_paused_container_is_named]);
}

fn verbs() -> String {
    verbs_on(STACK)
}

fn verbs_on(stack: Stack) -> String {
    let sources = "hangs/verbs.c scenarios/endpoint.c -libverbs -lefa";
    sandbox::build(stack, "hang", &format!("gcc -DRDMA_CORE={} {sources}", stack.rdma_core()))
}

fn libfabric(stack: Stack) -> String {
    let sources = "hangs/libfabric.c scenarios/endpoint.c -libverbs -lefa -l:libfabric.so.1";
    sandbox::build(stack, "fi-hang", &format!("gcc -DRDMA_CORE={} {sources}", stack.rdma_core()))
}

/// Says whether `line` has the parts of `pattern` between its stars, in that order.
fn matches(line: &str, pattern: &str) -> bool {
    pattern.split('*').try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

/// Returns the line that begins with `event`, and the indented lines below it.
fn explanation<'a>(outcome: &'a Outcome, event: &str) -> Vec<&'a str> {
    let start = format!("softefa: {event}");
    let mut lines = outcome.stderr.lines().skip_while(|line| !line.starts_with(&start));
    lines.next().into_iter().chain(lines.take_while(|line| line.starts_with("softefa:   "))).collect()
}

fn says(outcome: &Outcome, event: &str, patterns: &[&str]) -> bool {
    let lines = explanation(outcome, event);
    lines.len() == patterns.len() && lines.iter().zip(patterns).all(|(line, pattern)| matches(line, pattern))
}

/// A slow machine may not reach the hang in time, so the run gets more time until its lines are the right
/// ones.
#[track_caller]
fn times_out(stack: Stack, options: &str, command: &str, lines: &[&str]) -> Outcome {
    let mut said = String::new();
    for timeout in [1.5, 4.0, 12.0, 40.0] {
        let script = format!("softefa {options} --timeout {timeout} --report report.json -- {command}");
        let outcome = sandbox::run(stack, &script).exited(124);
        if says(&outcome, "timed out", lines) {
            assert!(!outcome.stderr.contains("TCP"), "{}", outcome.stderr);
            return outcome;
        }
        said = outcome.stderr;
    }
    panic!("expected {lines:#?}, and got:\n{said}");
}

#[track_caller]
fn was_interrupted(outcome: Outcome, lines: &[&str]) -> Outcome {
    let outcome = outcome.succeeded();
    assert!(says(&outcome, "interrupted", lines), "expected {lines:#?}, and got:\n{}", outcome.stderr);
    assert!(!outcome.stderr.contains("TCP"), "{}", outcome.stderr);
    outcome
}

fn memcheck_finds_no_fault_in_the_sampling() {
    let command = format!("valgrind -q {} armed", verbs_on(Stack::Host));
    let outcome = times_out(Stack::Host, "run", &command, &["unread in CQ * of node1", "node0 (*) polls"]);
    assert!(!outcome.stderr.contains("=="), "{}", outcome.stderr);
}

fn the_report_has_the_request() {
    let outcome =
        times_out(STACK, "run --quiet", &format!("{} no-receive", verbs()), &["has no receive posted"]);
    let wait = &outcome.report()["waits"][0];
    let request = json!({
        "number": 1, "wr_id": 42, "operation": "write", "bytes": 1 << 20, "peer": "node1", "peer_qp": 41216, "outstanding": 1
    });
    assert_eq!([&wait["node"], &wait["qp"], &wait["request"]], [&json!("node0"), &json!(40960), &request]);
    assert!(wait["seconds"].as_f64() > Some(0.7), "{wait}");
}

fn a_rule_under_a_stock_program_is_named() {
    let options = format!("pair --fault block,after=20 {LONG_RETRIES}");
    let lines =
        ["the rule `block,after=20` drops the packets", "request * of node* (fi_pingpong *has waited"];
    let outcome = times_out(STACK, &options, "fi_pingpong -p efa -e rdm -I 1000", &lines);
    assert!(outcome.bytes("node1", "node0", &["send"]) > 0);
}

fn a_security_group_is_named() {
    let options = "run --config $SCRIPTS/hangs/closed_group.toml";
    let lines = ["the security groups do not let node0 and node1 reach each other", "request 1"];
    times_out(STACK, options, &format!("{} write", verbs()), &lines);
}

fn a_crowd_that_waits_for_one_makes_three_lines() {
    let until = "'128 processes.*' run";
    let outcome = sandbox::script(STACK, &format!("hangs/interrupt.sh {until} -- {} crowd 255", verbs()));
    let lines = [
        "node0 (*) is stopped",
        "request 1* has waited * s, as have the requests of 126 more QPs",
        "128 processes on 4 nodes poll with nothing on its way to them",
    ];
    assert_eq!(was_interrupted(outcome, &lines).report()["waits"].as_array().unwrap().len(), 256);
}

fn status_top_and_the_terminals_interrupt_say_the_same() {
    let outcome = sandbox::script(Stack::Host, &format!("hangs/terminal.sh {}", verbs_on(Stack::Host)));
    let outcome = was_interrupted(outcome, &["QP 41216 of node1 (*) has no receive posted", "request 1"]);
    assert_eq!(outcome.printed("Waiting").printed("has waited").report()["waits"][0]["reason"], "no-receive");
}

fn a_stopped_process_still_shows_its_request() {
    let outcome = sandbox::script(STACK, &format!("hangs/stopped_waiter.sh {}", verbs()));
    was_interrupted(
        outcome,
        &["node0 (*) is stopped", "QP 41216 of node1 (*) has no receive", "request 1* of node0"],
    );
}

fn a_stopped_peer_and_a_cut_link_show_across_hosts() {
    let outcome =
        sandbox::script(STACK, &format!("links/three_hosts.sh $SCRIPTS/hangs/across_hosts.sh {}", verbs()));
    let outcome = was_interrupted(
        outcome,
        &["the link to 10.2.0.2*, the host of node1, is down", "request 1* of node0"],
    );
    assert!(
        outcome.stdout.lines().any(|line| matches(line, "waiting: node1 (*) is stopped")),
        "{}",
        outcome.stdout
    );
}

fn a_guest_is_explained_too() {
    let program = verbs();
    let words = format!("'has waited' vm --share /mnt -- env ONE_NODE=1 /mnt/built/{program} no-receive");
    let outcome = sandbox::script(STACK, &format!("hangs/interrupt.sh {words}"));
    was_interrupted(
        outcome,
        &["QP * of guest node0 has no receive posted", "request 1 on QP * of guest node0"],
    );
}

fn the_odd_rank_out_comes_first() {
    let program = sandbox::build(Stack::Conda, "mpi-hang", "OMPI_CC=gcc mpicc hangs/mpi.c");
    let command = format!("mpirun -n 4 --oversubscribe {} {program}", mpi::TWO_SIDED);
    let lines = [
        DEADLOCK,
        "node3 (*) polls *, in receive_with_wrong_tag (mpi.c:7) < main",
        "3 processes on node0, node1 and node2 poll *main (mpi.c:20)",
    ];
    times_out(Stack::Conda, "run --nodes 4", &command, &lines);
}

fn a_paused_container_is_named() {
    let outcome = sandbox::run_beside_docker(r#"exec "$SCRIPTS"/hangs/paused_container.sh"#).succeeded();
    let report = outcome.report();
    let wait = report["waits"].as_array().unwrap().iter().find(|it| it["node"] == "node1").unwrap();
    assert_eq!([&wait["reason"], &wait["request"]["operation"]], ["stopped", "read"]);
    assert!(matches(wait["cause"].as_str().unwrap(), "node0 (ib_read_bw *) is stopped or frozen"), "{wait}");
}
