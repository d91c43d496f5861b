//! These cases test large fabrics, threads, and what the data path must not wait for. `make bench` times
//! the same program.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

const STACK: Stack = Stack::Debian13;

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        STACK,
        "scale",
        cases![
            an_all_to_all_of_128_needs_few_descriptors,
            a_ring_of_512_cards_moves_data_on_every_rail,
            a_node_of_a_large_cluster_gets_its_files_on_first_use,
            threads_on_their_own_contexts_move_their_own_data,
            contexts_that_share_no_engine_still_share_their_card,
            no_post_waits_for_a_stalled_command,
            no_post_waits_for_a_stopped_hub,
            sleeping_processes_do_not_keep_each_other_awake,
            sends_that_wait_for_a_receive_back_off,
            the_data_path_allocates_nothing,
            the_summary_says_when_there_are_no_hooks
        ],
    );
    suite.add_all(
        Tier::Full,
        STACK,
        "scale",
        cases![
            an_all_to_all_of_256_needs_few_descriptors_and_2_gib,
            a_ring_of_8192_cards_moves_data_on_every_rail
        ],
    );
}

fn run_after(prelude: &str, options: &str, case: &str) -> Outcome {
    let program = sandbox::scale_program(STACK);
    let script = format!("{prelude} softefa run --report report.json {options} -- {program} {case}");
    sandbox::run(STACK, &script).succeeded()
}

fn run(options: &str, case: &str) -> Outcome {
    run_after("", options, case)
}

fn figures(outcome: &Outcome) -> Vec<f64> {
    outcome.stdout.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn all_to_all(nodes: u64, bytes: u64) -> Outcome {
    let outcome = run_after("ulimit -n 1024;", "", &format!("all_to_all {nodes} {bytes}"));
    assert_eq!(outcome.total("rdma_write_recv_bytes"), nodes * (nodes - 1) * bytes);
    outcome
}

fn an_all_to_all_of_128_needs_few_descriptors() {
    all_to_all(128, 8);
}

fn an_all_to_all_of_256_needs_few_descriptors_and_2_gib() {
    let mebibytes = figures(&all_to_all(256, 64 << 10))[1];
    assert!(mebibytes <= 2048.0, "{mebibytes} MiB");
}

fn ring(nodes: u64) {
    let options = format!("--nodes {nodes} --instance p5.48xlarge");
    let outcome = run_after("ulimit -n 1024;", &options, &format!("ring_on_every_rail {nodes} 32"));
    assert_eq!(outcome.total("rdma_write_recv_bytes"), nodes * 32 * 4096);
}

fn a_ring_of_512_cards_moves_data_on_every_rail() {
    ring(16);
}

fn a_ring_of_8192_cards_moves_data_on_every_rail() {
    ring(256);
}

fn a_node_of_a_large_cluster_gets_its_files_on_first_use() {
    let outcome = sandbox::script(STACK, "scale/files_on_first_use.sh").succeeded();
    assert_eq!(outcome.stdout, "node0\n32\n32\n0\nnode0\nnode200\nnode255\n");
}

fn threads_on_their_own_contexts_move_their_own_data() {
    assert_eq!(run("--check", "threads 12 2000").total("rdma_write_recv_bytes"), 12 * 2000 * 8);
}

fn contexts_that_share_no_engine_still_share_their_card() {
    assert_eq!(run("", "more_contexts_than_engines").total("recv_wrs"), 20);
}

fn no_post_waits_for_a_stalled_command() {
    let outcome = run("--fault admin=reg_mr,stall=3600s,after=1", "beside_a_stalled_command");
    assert_eq!(outcome.total("rdma_write_wrs"), 1000);
}

fn no_post_waits_for_a_stopped_hub() {
    assert_eq!(run("", "beside_a_stopped_hub").total("rdma_write_wrs"), 1001);
}

/// A slower machine only lowers the rate. Threads that rouse each other reach 50,000.
fn sleeping_processes_do_not_keep_each_other_awake() {
    let outcome = run("--fault delay=1500ms", "asleep_with_packets_delayed");
    assert_eq!(outcome.bytes("node0", "node1", &["write"]), 8);
    assert!(figures(&outcome)[1] < 2000.0, "{}", outcome.stdout);
}

fn sends_that_wait_for_a_receive_back_off() {
    let outcome = run("", "asleep_without_receives 1");
    assert_eq!(outcome.total("recv_wrs"), 1);
    assert!(figures(&outcome)[1] < 2000.0, "{}", outcome.stdout);
}

fn the_data_path_allocates_nothing() {
    let outcome = run("", "count_allocations 100");
    assert_eq!(outcome.total("rdma_read_bytes"), 240 << 20);
    assert!(matches!(figures(&outcome)[..], [0.0, set_up] if set_up > 100.0), "{}", outcome.stdout);
}

fn the_summary_says_when_there_are_no_hooks() {
    assert_eq!(run("", "without_hooks").said("note[no-hooks]").total("rdma_write_wrs"), 10);
    assert!(!run("", "threads 1 10").stderr.contains("no-hooks"));
}
