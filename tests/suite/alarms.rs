//! `--check` must pass the correct programs of `tests/programs/alarms.c`, and fail the others.

use crate::sandbox::{self, CALLERS, Outcome, THREAD};
use crate::stack::{self, Stack};
use crate::stock::is_clean;
use crate::{Suite, Tier};

const REUSE: &str = "reuse_after_the_receipt";
/// The first two rules touch only the target's ACKs.
const REUSE_RULES: [(&str, &str); 4] = [
    ("lost_acks", "--fault loss=50%,from=node1"),
    ("late_acks", "--fault delay=20ms,from=node1"),
    ("duplicates", "--fault duplicate=100%"),
    ("chaos", "--chaos"),
];
const LATE_PACKETS: &str = "--fault delay=3s,from=node0";
const CORRECT_READERS: [&str; 2] = ["batches_that_empty_the_cq", "a_cq_that_the_program_reads_itself"];
const LAPPED: &str = "a_poll_that_is_two_laps_late";

fn program() -> String {
    let compile =
        "gcc -DRDMA_CORE=65 -DBUFFER_SIZE=65536 alarms.c scenarios/{main,endpoint}.c -libverbs -lefa";
    sandbox::build(Stack::Conda, "alarms", compile)
}

fn run(prefix: &str, options: &str, scenario: &str) -> Outcome {
    let command = format!("softefa run {options} --seed 1 --require-traffic --report report.json");
    sandbox::run(Stack::Conda, &format!("{prefix} {command} -- {} {scenario}", program()))
}

fn across_a_link(options: &str, scenario: &str) -> Outcome {
    sandbox::script(Stack::Conda, &format!("links/checked.sh {} {scenario} {options} --seed 1", program()))
}

/// Asserts that the run has failed for one case of that misuse, and for nothing else.
fn has_only(kind: &str, outcome: Outcome) {
    let outcome = outcome.exited(125);
    let report = outcome.report();
    let misuse = report["findings"].as_array().unwrap().iter().filter(|it| it["severity"] == "misuse");
    let found: Vec<_> = misuse.map(|it| (it["kind"].as_str().unwrap(), it["count"].as_u64())).collect();
    assert_eq!(found, [(kind, Some(1))], "{}", outcome.stderr);
}

fn in_a_guest() {
    let correct = [REUSE, CORRECT_READERS[0], CORRECT_READERS[1]].join(" ");
    let script = format!(
        "softefa vm --check --fault loss=30% --seed 1 --share /mnt/built --share {} --share $SCRIPTS \
         --report report.json -- $SCRIPTS/guest/scenarios.sh {} {correct} {LAPPED}",
        stack::conda_prefix(),
        program()
    );
    has_only("cq-overflow", sandbox::run(Stack::Conda, &script));
}

pub fn add(suite: &mut Suite) {
    let mut add = |tier, name: &str, case: Box<dyn FnOnce() + Send>| {
        suite.add(tier, Stack::Conda, &format!("alarms::{name}"), case)
    };
    for (name, rules) in REUSE_RULES {
        let on_one_host = move || {
            for check in ["", "--check"] {
                let outcome = is_clean(run("", &format!("{check} {rules}"), REUSE));
                assert!(name != "lost_acks" || outcome.total("retrans_pkts") > 0);
            }
        };
        add(Tier::Quick, &format!("{REUSE}::{name}"), Box::new(on_one_host));
        let linked = move || assert!(is_clean(across_a_link(rules, REUSE)).total("rdma_write_bytes") > 0);
        add(
            Tier::quick_if(name == "lost_acks"),
            &format!("{REUSE}::{name}::across_a_link"),
            Box::new(linked),
        );
    }
    for (tier, name, rules, scenario) in [
        (Tier::Quick, "stopped", "", "change_while_the_target_is_stopped"),
        (Tier::Quick, "lost", "--fault block,for=6", "change_before_the_arrival"),
        (Tier::Full, "late", LATE_PACKETS, "change_before_the_arrival"),
    ] {
        let case = move || has_only("buffer-changed", run("", &format!("--check {rules}"), scenario));
        add(tier, &format!("a_change_in_flight::{name}"), Box::new(case));
    }
    let linked = || has_only("buffer-changed", across_a_link(LATE_PACKETS, "change_before_the_arrival"));
    add(Tier::Full, "a_change_in_flight::late::across_a_link", Box::new(linked));

    for progress in [CALLERS, THREAD] {
        for scenario in CORRECT_READERS {
            let case = move || drop(is_clean(run(progress.script, "--check", scenario)));
            add(Tier::Quick, &format!("{scenario}{}", progress.suffix), Box::new(case));
        }
    }
    for (progress, scenario) in [
        (CALLERS, "batches_that_fall_behind"),
        (CALLERS, "a_flood_after_an_empty_poll"),
        (THREAD, "a_flood_after_an_empty_poll"),
        (THREAD, LAPPED),
    ] {
        let case = move || has_only("cq-overflow", run(progress.script, "--check", scenario));
        add(Tier::Quick, &format!("{scenario}{}", progress.suffix), Box::new(case));
    }
    add(Tier::Full, "in_a_guest", Box::new(in_a_guest));
}
