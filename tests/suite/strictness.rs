//! The card refuses what a real one does, and says why. `tests/programs/strictness.c` makes the checks.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases};

/// Each row has a scenario, the options that it needs, and part of what is said when its run fails.
const ROWS: [(&str, &str, &str); 12] = [
    ("an_empty_request_needs_good_keys", "", "EFA checks the keys and addresses of an empty request too"),
    ("memory_past_the_end_of_its_file_cannot_be_pinned", "", "it lies past the end"),
    ("a_destroyed_qp_leaves_its_sends_in_the_cq", "", "its queue pair was destroyed"),
    ("a_batch_has_a_limit", "", "more than 64 WQEs were written to QP 40960 without a doorbell"),
    ("the_card_chooses_nothing_convenient", "", ""),
    ("a_small_write_overtakes_a_large_one_within_a_process", "", ""),
    ("a_payload_may_land_twice_but_not_after_its_completion", "--fault duplicate=100%", "note[landed-twice]"),
    (
        "a_new_ah_is_not_reported_at_once",
        "--instance /mnt/programs/profiles/slow-to-learn.toml",
        "note[new-ah]",
    ),
    (
        "contexts_and_pages_run_out",
        "--instance /mnt/programs/profiles/frugal.toml",
        "the card has 5 device contexts",
    ),
    ("an_older_card_has_no_wide_wqes", "--instance p5.4xlarge", "the card lacks 128-byte WQEs"),
    ("the_oldest_card_has_no_service_levels", "--instance c5n.18xlarge", "8 is not a valid service level"),
    ("a_full_cq_fails_the_initiator", "", "all 16 entries of the target's CQ were unread"),
];
/// Nothing shows a guest's card that a CQ is unread, and the order within a guest depends on its speed.
const NOT_IN_GUESTS: [&str; 2] =
    ["a_full_cq_fails_the_initiator", "a_small_write_overtakes_a_large_one_within_a_process"];

pub fn program() -> String {
    sandbox::build(
        Stack::Conda,
        "strictness",
        "gcc -DRDMA_CORE=65 strictness.c scenarios/{endpoint,main}.c -libverbs -lefa",
    )
}

/// The command fails with 7 once its scenario has passed, so that every finding is shown.
fn passes(command: &str, scenario: &str) -> Outcome {
    sandbox::run(Stack::Conda, &format!("softefa {command} -- sh -c '{} {scenario} && exit 7'", program()))
        .exited(7)
}

fn vm(options: &str) -> String {
    format!("vm {options} --share /mnt/built --share {}", stack::conda_prefix())
}

pub fn add(suite: &mut Suite) {
    for (scenario, options, explanation) in ROWS {
        suite.add(Tier::Quick, Stack::Conda, &format!("strictness::{scenario}"), move || {
            passes(&format!("run {options}"), scenario).said(explanation);
        });
        if !NOT_IN_GUESTS.contains(&scenario) {
            // The kernel refuses a pin by itself, and a guest's speed decides whether it sees both copies.
            let is_the_cards = !scenario.contains("pinned")
                && !scenario.contains("twice")
                && !scenario.contains("destroyed");
            let tier = Tier::quick_if(scenario.contains("oldest"));
            suite.add(tier, Stack::Conda, &format!("strictness::guest::{scenario}"), move || {
                passes(&vm(options), scenario).said(if is_the_cards { explanation } else { "" });
            });
        }
    }
    let cases: &[(_, fn())] = cases![
        a_shared_file_is_pinned_only_by_an_old_kernel,
        a_card_that_promises_order_lands_nothing_twice,
        a_p4d_mixes_with_no_other_type,
        a_sub_cq_overflows_by_itself,
        a_refusal_names_its_card,
        guids_show_the_physical_device,
        the_driver_hears_keep_alives
    ];
    suite.add_all(Tier::Quick, Stack::Conda, "strictness", cases);
    suite.add_all(Tier::Full, Stack::Conda, "strictness", cases![a_fork_with_huge_pages_is_noted]);
}

fn a_shared_file_is_pinned_only_by_an_old_kernel() {
    let scenario = "a_shared_file_is_not_pinned_for_writing";
    let run =
        |options| sandbox::run(Stack::Conda, &format!("softefa run {options} -- {} {scenario}", program()));
    run("--linux 6.1").exited(1).said("is 0, not 14");
    // softefa knows a disk by its block device, which an overlay or btrfs does not show.
    if sandbox::run(Stack::Conda, "stat -c %Hd .").stdout.trim() == "0" {
        run("").exited(1).said("is 0, not 14");
    } else {
        run("").succeeded().said("a shared mapping of a file on a disk");
    }
}

fn a_card_that_promises_order_lands_nothing_twice() {
    let scenario = "a_payload_may_land_twice_but_not_after_its_completion";
    passes("run --fault duplicate=100% --instance p5.4xlarge", scenario).printed("0 landed twice");
    passes("run --fault duplicate=100% --instance p5en.48xlarge --cards 1", scenario)
        .printed("3 landed twice");
}

fn a_p4d_mixes_with_no_other_type() {
    let script = format!(
        "softefa run --check --config /mnt/programs/profiles/mixed.toml -- {} a_p4d_cannot_read_from_a_later_card",
        program()
    );
    sandbox::run(Stack::Conda, &script)
        .exited(125)
        .said("vendor_err 12: the card of a P4d cannot read from a later one")
        .said("is on a P4d and got a packet from another type")
        .said("`--allow mixed-generations`");
    // An old driver hides a P4d's RDMA read, but it is still a P4d.
    let script = "softefa run --instance p4d.24xlarge --cards 1 --node new -- bash -c ' \
    softefa node add old --instance p4d.24xlarge --cards 1 --linux 5.4 && \
    softefa pair --check --node old --node new -- ib_send_bw -c SRD -x 0 -F -s 8 -n 100'";
    sandbox::run(Stack::Debian13, script).succeeded();
}

fn a_sub_cq_overflows_by_itself() {
    let script = format!(
        "softefa run --check --instance /mnt/programs/profiles/two-sub-cqs.toml -- {} receives_overflow_their_sub_cq",
        program()
    );
    sandbox::run(Stack::Conda, &script).exited(125).said("misuse[cq-overflow]");
}

fn a_refusal_names_its_card() {
    let report = passes("run --cards 2 --report report.json", "the_second_card_has_no_srq").report();
    assert_eq!(report["findings"][0]["device"], "rdmap80s0");
}

fn guids_show_the_physical_device() {
    let low_halves = |instance: &str, names: &str| {
        let script = format!(
            "softefa run --instance {instance} -- sh -c 'cd /sys/class/infiniband; for it in {names}; do cut -d: -f3- $it/node_guid; done'"
        );
        sandbox::run(Stack::Conda, &script).succeeded().stdout.replace('\n', " ")
    };
    assert_eq!(low_halves("p5.48xlarge", "rdmap79s0 rdmap80s0 rdmap81s0"), "0000:4f00 0000:4f01 0000:5100 ");
    assert_eq!(low_halves("p5en.48xlarge", "rdmap85s0 rdmap135s0"), "0000:5500 0001:8700 ");
    assert_eq!(low_halves("p4d.24xlarge", "rdmap16s27"), "0000:0000 ");
}

fn the_driver_hears_keep_alives() {
    let script = "softefa run -- sh -c 'cd /sys/class/infiniband/*/hw_counters; cat lifespan; until grep -v ^0 keep_alive_rcvd; do sleep 0.2; done'";
    sandbox::run(Stack::Conda, script).succeeded().printed("12\n");
}

/// Only root can reserve huge pages, so the shim runs inside a guest. The guest's own driver shows the harm.
fn a_fork_with_huge_pages_is_noted() {
    let scenario = format!("{} a_fork_needs_huge_pages", program());
    let script = format!(
        "softefa {} -- sh -c 'echo 2 >/proc/sys/vm/nr_hugepages; {scenario}
        /mnt/bin/softefa run --check -- {scenario}; KEEP_FROM_CHILD=1 /mnt/bin/softefa run --check -- {scenario}'",
        vm("--share /mnt/bin")
    );
    let outcome = sandbox::run(Stack::Conda, &script)
        .succeeded()
        .printed("fork Cannot allocate memory\nfork works\nfork works");
    assert_eq!(outcome.said("fork must copy 4096 KiB").stderr.matches("[fork-with-huge-pages]").count(), 1);
}
