//! The conformance kit finds no difference where there is none, and each one that there is.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Full,
        Stack::Conda,
        "conformance",
        cases![the_kernels_driver_answers_as_the_shim_does],
    );
    let cases: &[(_, fn())] = cases![
        a_changed_profile_shows_just_its_change,
        a_fault_rule_shows_just_its_effect,
        a_profile_survives_the_round_trip,
        a_peer_is_asked_and_never_named,
        a_bad_recording_is_refused_with_its_cause
    ];
    suite.add_all(Tier::Quick, Stack::Conda, "conformance", cases);
    suite.add_all(Tier::Full, Stack::Conda, "conformance", cases![a_peer_that_is_cut_off_times_out]);
    suite.add_all(
        Tier::Full,
        Stack::Debian13,
        "conformance",
        cases![linux_6_12_answers_as_the_shim_says_it_does],
    );
    for (stack, instance) in
        [(Stack::Host, "c5n.18xlarge"), (Stack::Debian13, "p4d.24xlarge"), (Stack::Conda, "hpc7g.16xlarge")]
    {
        suite.add(Tier::quick_if(stack == Stack::Host), stack, "conformance::an_older_card_finishes_every_question", move || {
            let script = format!("softefa run -q --instance {instance} -- softefa conformance record --also raw-queues card.json; softefa conformance compare card.json");
            let outcome = run(stack, &script).succeeded().printed("0 differences");
            assert!(!outcome.stderr.contains("unfinished"), "{}", outcome.stderr);
        });
    }
}

/// The kit loads libibverbs by name, so the loader must be told of conda's.
fn run(stack: Stack, script: &str) -> Outcome {
    let libraries =
        stack.prefix().map_or(String::new(), |prefix| format!("export LD_LIBRARY_PATH={prefix}/lib;"));
    sandbox::run(stack, &format!("{libraries} {script}"))
}

fn differences(outcome: &Outcome) -> Vec<&str> {
    outcome.stdout.lines().filter_map(|line| line.strip_prefix("differs   ")).collect()
}

fn from_a_guest(stack: Stack, options: &str, environment: &str) -> Outcome {
    let script = format!(
        "(unset LD_LIBRARY_PATH; softefa vm -q {options} --share /mnt/bin -- env {environment} /mnt/bin/softefa conformance record --also raw-queues card.json)
        softefa conformance compare card.json"
    );
    let outcome = run(stack, &script).succeeded().printed("0 differences, and ");
    assert!(
        !outcome.stdout.contains("only one side") && !outcome.stderr.contains("unfinished"),
        "{}{}",
        outcome.stdout,
        outcome.stderr
    );
    outcome
}

fn the_kernels_driver_answers_as_the_shim_does() {
    let conda = stack::conda_prefix();
    from_a_guest(Stack::Conda, &format!("--share {conda}"), &format!("LD_LIBRARY_PATH={conda}/lib"));
}

fn linux_6_12_answers_as_the_shim_says_it_does() {
    from_a_guest(Stack::Debian13, "--kernel 6.12", "");
}

fn compared_after(options: &str) -> Outcome {
    let script = format!(
        "printf '[card]\\nmax_ah = 99' >changed.toml
        softefa run -q {options} -- softefa conformance record card.json; softefa conformance compare card.json"
    );
    run(Stack::Conda, &script).exited(1)
}

fn a_changed_profile_shows_just_its_change() {
    let outcome = compared_after("--instance changed.toml").said("softefa has no type custom");
    assert_eq!(differences(&outcome), ["limits: card.max_ah: recorded 99, softefa 1024"]);
}

fn a_fault_rule_shows_just_its_effect() {
    let outcome = compared_after("--fault status=12,op=read");
    let differences = differences(&outcome);
    assert!(differences.len() > 4, "{differences:?}");
    assert!(
        differences.iter().all(|it| it.contains(": a read ") && it.contains("recorded \"vendor_err 12\"")),
        "{differences:?}"
    );
}

fn a_profile_survives_the_round_trip() {
    let outcome = run(Stack::Conda, "$SCRIPTS/conformance/round_trip.sh /mnt/programs/profiles/unusual.toml")
        .succeeded();
    let original = include_str!("../programs/profiles/unusual.toml");
    for line in original.lines().filter(|line| line.contains(" = ") && !line.starts_with("name")) {
        assert!(
            outcome.stdout.contains(&format!("\n{line}  # seen\n")),
            "{line} is lost:\n{}",
            outcome.stdout
        );
    }
}

fn a_peer_is_asked_and_never_named() {
    let script = "softefa run -q --nodes 2 --instance p5.4xlarge -- $SCRIPTS/conformance/with_peer.sh
        softefa conformance compare card.json >&2; cat card.json";
    let outcome = run(Stack::Conda, script)
        .succeeded()
        .said("0 differences")
        .printed(r#""a write of 1 MiB": "success""#);
    for private in ["127.0.0.1", "fe80", "node0", "node1", "localhost", "i-0"] {
        assert!(!outcome.stdout.contains(private), "{private}: {}", outcome.stdout);
    }
}

fn a_peer_that_is_cut_off_times_out() {
    let rule = "--fault block,from=node0,to=node1";
    let script = format!(
        "softefa run -q --nodes 2 {rule} -- $SCRIPTS/conformance/with_peer.sh --also time-out
        softefa conformance compare {rule} card.json; softefa conformance compare card.json"
    );
    run(Stack::Conda, &script)
        .exited(1)
        .printed("0 differences")
        .printed(r#"the first send: recorded "vendor_err 15", softefa "success""#);
}

fn a_bad_recording_is_refused_with_its_cause() {
    let compare = |text: &str| {
        run(Stack::Conda, &format!("echo '{text}' >card.json; softefa conformance compare card.json"))
            .exited(125)
    };
    compare("max_qp = 7").said("card.json is not a recording: expected value at line 1");
    compare(r#"{"format_version": 2}"#).said("card.json has format 2, and this softefa reads 1");
    run(Stack::Conda, "softefa conformance record card.json || ls").succeeded().said("this machine has no ");
}
