//! `--require-traffic` and `--require` must pass on the traffic that they ask for, and on no other.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

const STACK: Stack = Stack::Debian13;
/// This follows the name of a perftest program, and makes it move 100 KiB.
const PERFTEST: &str = "-c SRD -x 0 -F -s 1024 -n 100";
const WARNING: &str = "warning: the run has";

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        STACK,
        "demands",
        cases![
            each_operation_meets_only_its_own_demand,
            bytes_are_counted_exactly,
            an_unused_node_or_card_is_named,
            traffic_within_one_card_meets_only_require_traffic,
            another_runs_traffic_does_not_count,
            both_ends_of_a_write_get_the_credit,
            a_nested_runs_traffic_counts,
            nodes_without_traffic_get_a_warning,
            a_bad_demand_is_refused
        ],
    );
    suite.add_all(Tier::Quick, Stack::Mpich, "demands", cases![mpis_wire_up_alone_is_not_enough]);
}

/// By default, MPICH finds all its ranks on one host, and uses the cards at most to exchange addresses.
fn mpis_wire_up_alone_is_not_enough() {
    let program = sandbox::build(Stack::Mpich, "mpi_phases", "MPICH_CC=gcc mpicc mpi_phases.c");
    let run = |options| {
        sandbox::run(
            Stack::Mpich,
            &format!("softefa run --nodes 4 {options} -- mpiexec -n 4 {program} 4 allreduce"),
        )
    };
    run("--require-traffic").succeeded().said(WARNING);
    run("--require every-node,bytes=64K").exited(125).said("--require bytes=65536 fails the run: only ");
}

fn pair(options: &str, program: &str) -> Outcome {
    sandbox::run(STACK, &format!("softefa pair --report report.json {options} -- {program} {PERFTEST}"))
}

fn each_operation_meets_only_its_own_demand() {
    pair("--require read --require every-node,every-card", "ib_read_bw").succeeded();
    pair("--require write", "ib_write_bw").succeeded();
    let outcome = pair("--require read,write,gpudirect --quiet", "ib_send_bw")
        .exited(125)
        .said("--require read fails the run: there was no RDMA read; between different cards there was only this: 100 sends (100.0 KiB)")
        .said("--require write fails the run: there was no RDMA write")
        .said("--require gpudirect fails the run: no card read or wrote GPU memory");
    assert_eq!(outcome.report()["exit_status"], 125);
}

fn bytes_are_counted_exactly() {
    pair("--require bytes=100KiB", "ib_write_bw").succeeded();
    pair("--require bytes=102401", "ib_write_bw").exited(125).said("only 102400 of 102401 bytes passed");
}

fn an_unused_node_or_card_is_named() {
    pair("--nodes 3 --require every-node", "ib_send_bw")
        .exited(125)
        .said("1 of 3 nodes had no traffic (node2)");
    pair("--cards 2 --require every-node", "ib_send_bw").succeeded();
    pair("--cards 2 --require every-card", "ib_send_bw")
        .exited(125)
        .said("2 of 4 cards had no traffic (rdmap");
}

fn traffic_within_one_card_meets_only_require_traffic() {
    pair("--node a --node a --require-traffic", "ib_write_bw").succeeded();
    pair("--node a --node a --require write", "ib_write_bw").exited(125).said(
        "between different cards there was no traffic, and 100 writes (100.0 KiB) went from a card to itself",
    );
}

fn another_runs_traffic_does_not_count() {
    for node in ["elsewhere", "node0"] {
        let outcome = sandbox::script(STACK, &format!("demands/beside_another_run.sh --node {node}"))
            .exited(125)
            .said("no card carried data for this run's own processes, so --require-traffic fails the run");
        let cards = outcome.report()["cards"].as_array().unwrap().clone();
        assert!(cards.iter().all(|card| card["node"] == node), "{cards:?}");
    }
}

fn both_ends_of_a_write_get_the_credit() {
    let outcome = sandbox::script(STACK, "demands/one_side_each.sh").succeeded();
    assert_eq!(outcome.bytes("right", "left", &["write"]), 100 << 10);
}

fn a_nested_runs_traffic_counts() {
    let inner = format!("softefa pair --require write -- ib_write_bw {PERFTEST}");
    sandbox::run(STACK, &format!("softefa run --require write,bytes=100K -- {inner}")).succeeded();
}

fn nodes_without_traffic_get_a_warning() {
    sandbox::run(STACK, "softefa run --nodes 2 -- true")
        .succeeded()
        .said("2 nodes, and nothing passed between them");
    let little = "softefa pair --nodes 2 --require-traffic -- ib_send_bw -c SRD -x 0 -F -s 8 -n 10";
    sandbox::run(STACK, little).succeeded().said("2 nodes, and only 80 B passed between them");
    let outcome = pair("--nodes 2", "ib_send_bw").succeeded();
    assert!(!outcome.stderr.contains(WARNING), "{}", outcome.stderr);
}

fn a_bad_demand_is_refused() {
    sandbox::run(STACK, "softefa run --require wirte -- true").exited(125).said("did you mean `write`?");
    sandbox::run(STACK, "softefa run --require bytes=much -- true").exited(125).said("as in bytes=4096");
}
