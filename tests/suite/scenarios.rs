//! The verbs scenarios of `tests/programs/scenarios` make their own checks. This file says where each runs.

use std::collections::BTreeMap;
use std::fs;

use self::Property::{AcrossLink, NeedsHooks, NoGuest, NoTraffic, OneSlotRings, QuickOnThread};
use crate::sandbox::{self, CALLERS, Progress, THREAD};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

/// A scenario with no property must move data. It runs on every stack that can compile it, with and
/// without `SOFTEFA_PROGRESS=thread`, and in a guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Property {
    /// It does not run with `SOFTEFA_PROGRESS=thread`. Without the hooks, a spare event is allowed and an
    /// inherited ring is not guarded.
    NeedsHooks,
    /// It completes no transfer on the run's fabric.
    NoTraffic,
    /// It runs on rings of one slot, which are nearly always full.
    OneSlotRings,
    /// `make test` runs it with `SOFTEFA_PROGRESS=thread` too, and not only `make test-full`.
    QuickOnThread,
    /// It has a partner on another node, and also runs with that partner on another host.
    AcrossLink,
    /// It does not run in a guest. It sets fault rules, tests the shim itself, or repeats too often for an
    /// emulated CPU.
    NoGuest,
}

/// Each scenario has one row here.
const TABLE: &[(&str, &[Property])] = &[
    // counters.c
    ("completion_counters_count_what_they_are_attached_for", &[]),
    ("the_card_itself_echoes_a_64_bit_request_id", &[]),
    // events.c
    ("one_arm_gives_one_event", &[NeedsHooks]),
    ("two_sleepers_never_miss_a_wakeup", &[QuickOnThread, AcrossLink]),
    // faults.c
    ("a_peer_that_falls_silent_gives_13_and_a_strange_one_15", &[NoGuest]),
    ("a_partition_that_heals_in_time_goes_unnoticed", &[NoGuest]),
    ("a_one_way_block_delivers_once_and_fails_the_sender", &[AcrossLink, NoGuest]),
    ("a_blocked_destination_holds_up_no_other", &[AcrossLink, NoGuest]),
    ("a_stopped_peer_outlasts_the_time_out", &[AcrossLink, NoGuest]),
    ("a_status_is_injected_on_the_nth_operation", &[NoGuest]),
    ("a_late_receive_holds_up_its_caller", &[NeedsHooks, NoGuest]),
    ("a_rule_kills_a_peer_at_its_nth_request", &[NoGuest]),
    ("delay_and_rate_take_their_time", &[NoGuest]),
    ("datagrams_are_lost_in_silence_and_never_repeated", &[NoGuest]),
    ("large_transfers_stay_intact_under_heavy_faults", &[NoGuest]),
    ("a_small_write_overtakes_a_large_one_with_no_rule", &[NoGuest]),
    ("a_peer_killed_during_a_transfer_gives_8_and_then_9", &[NoTraffic, AcrossLink, NoGuest]),
    ("unsolicited_writes_overrun_a_small_cq", &[NoGuest]),
    ("commands_fail_or_stall_and_limits_fall", &[NoGuest]),
    ("the_locked_memory_limit_holds_on_request", &[NoTraffic, NoGuest]),
    // ioctl.c
    ("malformed_ioctls_get_the_kernels_errno", &[NoTraffic]),
    ("random_ioctls_harm_nobody", &[NoGuest]),
    // memory.c
    ("registering_touches_no_page", &[NoTraffic, NoGuest]),
    ("a_region_has_any_alignment_and_its_own_iova", &[]),
    ("a_memfd_is_reached_without_the_programs_mapping", &[NoGuest]),
    ("a_fault_in_dma_fails_the_request_and_any_other_is_the_programs", &[NoGuest]),
    // messages.c
    ("sends_gather_scatter_and_carry_immediate_data", &[]),
    ("datagrams_land_after_the_grh_or_vanish", &[]),
    ("a_sender_without_a_handle_is_named_by_its_gid", &[]),
    ("a_queue_pair_may_lack_a_receive_queue", &[]),
    ("the_counters_in_sysfs_are_live", &[]),
    ("a_write_with_immediate_data_completes_after_all_its_bytes", &[]),
    ("an_unsolicited_write_needs_no_receive_but_both_ends_must_agree", &[]),
    ("wide_requests_carry_eighty_inline_bytes", &[]),
    // peers.c
    ("two_processes_flood_each_other", &[OneSlotRings, QuickOnThread, AcrossLink]),
    ("endless_rnr_delays_no_other_queue_pair", &[AcrossLink]),
    ("ones_own_rkey_is_not_the_peers", &[QuickOnThread]),
    ("a_killed_parent_is_gone_though_its_child_lives", &[AcrossLink, NoGuest]),
    ("a_stopped_peer_answers_when_it_resumes", &[AcrossLink, NoGuest]),
    ("many_processes_share_one_card", &[]),
    ("limits_hold_across_processes_and_return_at_death", &[NoTraffic, NoGuest]),
    // process.c
    ("a_forked_child_leaves_its_parent_alone_and_attaches_anew", &[NeedsHooks, NoGuest]),
    ("opening_and_closing_leaks_nothing", &[NoGuest]),
    ("many_threads_share_a_device_while_one_forks", &[]),
    // refusals.c
    ("what_efa_lacks_is_refused", &[NoTraffic]),
    ("bad_arguments_get_the_kernels_errno", &[NoTraffic]),
    ("transitions_follow_the_drivers_table", &[NoTraffic]),
    ("memory_that_cannot_be_pinned_is_refused", &[NoTraffic]),
    // statuses.c
    ("local_errors_leave_the_queue_pair_usable", &[]),
    ("remote_errors_leave_both_queue_pairs_usable", &[]),
    ("outstanding_requests_are_flushed_and_a_reset_starts_afresh", &[]),
    ("malformed_descriptors_get_error_completions", &[NoTraffic]),
    // survival.c
    ("descriptors_that_the_program_did_not_open_may_be_closed_or_replaced", &[NoGuest]),
    ("a_descriptor_closed_behind_the_shims_back_is_never_used_again", &[NoTraffic, NoGuest]),
    ("every_shortage_is_an_errno", &[NoTraffic, NoGuest]),
    ("traffic_goes_on_when_malloc_has_nothing_left", &[NoGuest]),
    ("a_ring_that_either_end_cannot_afford_fails_the_request", &[NoGuest]),
    ("without_the_hub_rings_go_on_and_the_rest_fails_at_once", &[NoTraffic, NoGuest]),
    ("a_process_that_scribbles_on_all_it_shares_harms_only_its_own_traffic", &[AcrossLink, NoGuest]),
    // tools.c
    ("descriptors_have_the_kernels_names_and_all_go", &[]),
    ("bytes_that_arrive_are_defined_whatever_was_sent", &[]),
];

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    properties: &'static [Property],
    /// The `#if` around its source asks for this version of rdma-core, or a later one.
    pub rdma_core: u32,
}

impl Scenario {
    pub fn has(self, property: Property) -> bool {
        self.properties.contains(&property)
    }

    fn tier(self, stack: Stack, progress: Progress) -> Tier {
        if progress == THREAD {
            return Tier::quick_if(self.has(QuickOnThread));
        }
        Tier::quick_if(stack == Stack::Debian13 || self.rdma_core > Stack::Debian13.rdma_core())
    }

    fn run(self, stack: Stack, progress: Progress) {
        let slots = if self.has(OneSlotRings) { "SOFTEFA_RING_SLOTS=1" } else { "" };
        let traffic = if self.has(NoTraffic) { "" } else { "--require-traffic" };
        let command = format!("softefa run {traffic} -- {} {}", program(stack), self.name);
        sandbox::run(stack, &format!("{} {slots} {command}", progress.script)).succeeded();
    }
}

/// Returns the scenarios in the order of their names, and panics if the table and the sources differ.
pub fn all() -> Vec<Scenario> {
    let mut declared = declared();
    let mut scenarios = Vec::new();
    for &(name, properties) in TABLE {
        let Some(rdma_core) = declared.remove(name) else {
            panic!("{} has a row too many for {name}", file!());
        };
        scenarios.push(Scenario { name, properties, rdma_core });
    }
    assert!(declared.is_empty(), "{} has no row for {:?}", file!(), declared.keys());
    scenarios.sort_by_key(|scenario| scenario.name);
    scenarios
}

/// Reads each scenario's name from the sources, with the version of rdma-core that its `#if` asks for.
fn declared() -> BTreeMap<String, u32> {
    let mut scenarios = BTreeMap::new();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/scenarios")).unwrap() {
        let mut needs = 0;
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            match line {
                "#if HAS_WRITE" => needs = Stack::Debian13.rdma_core(),
                "#if HAS_RAW_QUEUES" => needs = Stack::Conda.rdma_core(),
                "#endif" => needs = 0,
                _ => {}
            }
            if let Some(name) = line.strip_prefix("SCENARIO(") {
                scenarios.insert(name.trim_end_matches(')').to_owned(), needs);
            }
        }
    }
    scenarios
}

pub fn program(stack: Stack) -> String {
    let compile =
        format!("gcc -DRDMA_CORE={} scenarios/*.c -libverbs -lefa -lrdmacm -pthread", stack.rdma_core());
    sandbox::build(stack, "scenarios", &compile)
}

pub fn add(suite: &mut Suite) {
    for scenario in all() {
        let modes: &[_] = if scenario.has(NeedsHooks) { &[CALLERS] } else { &[CALLERS, THREAD] };
        for stack in stack::ALL.into_iter().filter(|stack| stack.rdma_core() >= scenario.rdma_core) {
            for &progress in modes {
                let name = format!("verbs::{}{}", scenario.name, progress.suffix);
                suite
                    .add(scenario.tier(stack, progress), stack, &name, move || scenario.run(stack, progress));
            }
        }
    }
}
