//! The verbs scenarios of `tests/programs/scenarios`, which make their own checks.

use std::fs;

use crate::sandbox::{self, CALLERS, THREAD};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

/// Without the hooks, a spare event is allowed and an inherited ring is not guarded.
const NEED_HOOKS: [&str; 2] =
    ["one_arm_gives_one_event", "a_forked_child_leaves_its_parent_alone_and_attaches_anew"];
/// These complete no transfer on the run's fabric.
const MOVE_NOTHING: [&str; 13] = [
    "a_descriptor_closed_behind_the_shims_back_is_never_used_again",
    "without_the_hub_rings_go_on_and_the_rest_fails_at_once",
    "every_shortage_is_an_errno",
    "a_peer_killed_during_a_transfer_gives_8_and_then_9",
    "the_locked_memory_limit_holds_on_request",
    "what_efa_lacks_is_refused",
    "bad_arguments_get_the_kernels_errno",
    "transitions_follow_the_drivers_table",
    "memory_that_cannot_be_pinned_is_refused",
    "registering_touches_no_page",
    "malformed_ioctls_get_the_kernels_errno",
    "malformed_descriptors_get_error_completions",
    "limits_hold_across_processes_and_return_at_death",
];

/// Each scenario in the sources but those in `left_out`, with the version of rdma-core that its `#if` asks for.
pub fn declared(left_out: &[&str]) -> Vec<(String, u32)> {
    let mut scenarios = Vec::new();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/scenarios")).unwrap() {
        if left_out.iter().any(|name| file.as_ref().unwrap().file_name() == *name) {
            continue;
        }
        let mut needs = 0;
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            match line {
                "#if HAS_WRITE" => needs = Stack::Debian13.rdma_core(),
                "#if HAS_RAW_QUEUES" => needs = Stack::Conda.rdma_core(),
                "#endif" => needs = 0,
                _ => scenarios.extend(
                    line.strip_prefix("SCENARIO(").map(|name| (name.trim_end_matches(')').to_owned(), needs)),
                ),
            }
        }
    }
    assert!(!scenarios.is_empty());
    scenarios.sort();
    scenarios
}

pub fn program(stack: Stack) -> String {
    let compile =
        format!("gcc -DRDMA_CORE={} scenarios/*.c -libverbs -lefa -lrdmacm -pthread", stack.rdma_core());
    sandbox::build(stack, "scenarios", &compile)
}

pub fn add(suite: &mut Suite) {
    for (name, needs) in declared(&[]) {
        for stack in stack::ALL.into_iter().filter(|stack| stack.rdma_core() >= needs) {
            for progress in
                [CALLERS, THREAD].into_iter().filter(|&it| it == CALLERS || !NEED_HOOKS.contains(&&*name))
            {
                let is_peers = name.contains("flood") || name.contains("sleepers") || name.contains("rkey");
                let tier = Tier::quick_if(if progress == CALLERS {
                    stack == Stack::Debian13 || needs == 65
                } else {
                    is_peers
                });
                let scenario = name.clone();
                suite.add(tier, stack, &format!("verbs::{name}{}", progress.suffix), move || {
                    let slots = if scenario.contains("flood") { "SOFTEFA_RING_SLOTS=1" } else { "" };
                    let traffic = if MOVE_NOTHING.contains(&&*scenario) { "" } else { "--require-traffic" };
                    let script = format!(
                        "{} {slots} softefa run {traffic} -- {} {scenario}",
                        progress.script,
                        program(stack)
                    );
                    sandbox::run(stack, &script).succeeded();
                });
            }
        }
    }
}
