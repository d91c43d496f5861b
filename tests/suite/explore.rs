//! `softefa explore` finds each bug of `tests/programs/planted.c`, and none in the corrected twins.

use serde_json::Value;

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

/// Lists each program with the kind of its bug, and with what the rules that show it must contain.
const PLANTED: [(&str, &str, &[&str]); 12] = [
    ("assumes_that_messages_keep_their_order", "failure", &["reorder=", "loss="]),
    ("announces_a_write_before_it_has_completed", "failure", &["reorder=", "loss=", "delay=", "block,for="]),
    ("says_that_it_is_ready_before_it_posts", "failure", &["late="]),
    ("does_not_check_a_registration", "crash", &["admin=reg_mr,fail", "max-mr="]),
    ("does_not_check_a_completion", "hang", &["status=", "block"]),
    ("makes_do_with_no_qp_at_all", "crash", &["admin=create_qp,fail", "max-qp="]),
    ("uses_what_an_error_path_has_freed", "sanitizer", &["admin=create_cq,fail", "max-cq="]),
    ("frees_twice_on_an_error_path", "crash", &["admin=reg_mr,fail", "max-mr="]),
    ("leaks_on_an_error_path", "sanitizer", &["status=", "block"]),
    ("deregisters_while_requests_are_on_their_way", "misuse", &["status="]),
    ("waits_for_a_peer_that_has_died", "hang", &["kill", "status=", "block"]),
    ("never_gives_up_a_rail", "hang", &["card=1"]),
];
const UNCHECKED: &str = "does_not_check_a_registration";

pub fn add(suite: &mut Suite) {
    for (name, kind, rules) in PLANTED {
        // Each trial that hangs takes its whole time limit.
        let tier = Tier::quick_if(kind != "hang");
        suite.add(tier, Stack::Debian13, &format!("explore::{name}"), move || finds(name, kind, rules));
    }
    suite.add_all(
        Tier::Full,
        Stack::Debian13,
        "explore",
        cases![stock_fi_pingpong_crashes_when_it_gets_no_cq],
    );
    let cases: &[(_, fn())] = cases![
        a_known_bug_fails_nothing,
        a_budget_says_what_it_has_left_out,
        an_interrupt_reports_what_has_been_found,
        what_cannot_be_explored_is_refused,
        a_program_that_cannot_run_twice_at_once_runs_alone,
        a_seed_holds_however_a_program_paces_its_sends,
    ];
    suite.add_all(Tier::Quick, Stack::Debian13, "explore", cases);
    suite.add_all(Tier::Full, Stack::Host, "explore", cases![guests_are_explored_too]);
}

fn build(name: &str, source: &str) -> String {
    let compile = format!("gcc -DRDMA_CORE=56 {source} scenarios/endpoint.c -libverbs -lefa");
    sandbox::build(Stack::Debian13, name, &compile)
}

pub fn planted() -> String {
    build("planted", "planted.c")
}

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Debian13, script)
}

fn explore(words: &str) -> Outcome {
    run(&format!("softefa explore --report report.json {words}"))
}

fn bugs(outcome: &Outcome) -> Vec<Value> {
    outcome.report()["bugs"].as_array().unwrap().clone()
}

fn finds(name: &str, kind: &str, rules: &[&str]) {
    let program =
        if kind == "sanitizer" { build("planted-asan", "-fsanitize=address planted.c") } else { planted() };
    let twin =
        explore(&format!("--cards 2 -- {program} {name} corrected")).succeeded().printed("all was tried");
    assert!(bugs(&twin).is_empty() && twin.report()["untried_sites"].as_array().unwrap().is_empty());

    let outcome = explore(&format!("--cards 2 --seed 1 -- {program} {name}")).exited(1);
    let [bug] = &bugs(&outcome)[..] else { panic!("there is not just one bug:\n{}", outcome.stdout) };
    let found = bug["rules"].to_string();
    assert!(bug["kind"] == kind && rules.iter().any(|it| found.contains(it)), "{}", outcome.stdout);
    let line = bug["line"].as_str().unwrap();
    let outcome = outcome.printed(line);
    if !["failure", "hang"].contains(&kind) {
        outcome.printed(&format!("in {name} (planted.c:"));
    }
    let statuses: &[_] = match kind {
        "hang" => &[124],
        "crash" => &[134, 136, 139],
        _ => &[1],
    };
    // Some of these bugs are races.
    let repeats = |again: Outcome| {
        statuses.contains(&again.status) && (kind != "misuse" || again.stderr.contains("misuse["))
    };
    assert!((0..10).any(|_| repeats(run(line))), "{line}");
}

fn stock_fi_pingpong_crashes_when_it_gets_no_cq() {
    let outcome = sandbox::script(
        Stack::Debian13,
        "explore/interrupt.sh 'found: crash' --pair -- fi_pingpong -p efa -e rdm -f efa-direct -S 64 -I 2",
    );
    outcome
        .exited(1)
        .printed("crashed with SIG")
        .printed("in libfabric.so.1+0x")
        .printed("softefa pair --check --fault ");
}

fn a_known_bug_fails_nothing() {
    let with = |file: &str| {
        run(&format!(
            "printf '{file}' > known; softefa explore --known known --junit junit.xml -- {} {UNCHECKED}; cat junit.xml",
            planted()
        ))
    };
    with(&format!("\\357\\273\\277# Ours.\\r\\n\\r\\n  crash in  {UNCHECKED} < main \\r\\nhang in gone"))
        .succeeded()
        .printed(&format!("known bug: crash in {UNCHECKED} < main\n"))
        .printed("these known bugs did not show:\n  hang in gone\n")
        .printed("failures=\"0\"");
    with("crash in other < main").exited(1).printed("1 bug\n");
    with("# Ours.\\nsegfault in main").exited(125).said("line 2").said("as explore prints it");
}

fn a_budget_says_what_it_has_left_out() {
    let outcome = explore(&format!("--budget 1ms --timeout 60 -- {} {UNCHECKED}", planted())).succeeded();
    let outcome =
        outcome.printed("the budget ran out").printed("no fault struck these:\n  alloc_uar on node0");
    let coverage = &outcome.report()["coverage"][0];
    assert!(coverage["planned"].as_u64() > Some(0) && coverage["tried"] == 0);
}

fn an_interrupt_reports_what_has_been_found() {
    let words =
        format!("explore/interrupt.sh found: --timeout 5 -- {} does_not_check_a_completion", planted());
    let outcome = sandbox::script(Stack::Debian13, &words).exited(1);
    let outcome =
        outcome.printed("bug: hang in next_completion").printed("output.txt").printed("left behind: []");
    assert_eq!(outcome.report()["ending"], "interrupted");
}

fn what_cannot_be_explored_is_refused() {
    explore("-- sh -c 'echo broken; exit 3'").exited(125).said("| broken").said("its status is 3");
    explore("-- true").exited(125).said("the command used no card");
    explore("--fabric f -- true").exited(125).said("leave --fabric out");
    explore("--fault loss=5 -- true").exited(125).said("loss=5%");
    explore("--instance p55 -- true").exited(125).said("p55");
}

fn a_program_that_cannot_run_twice_at_once_runs_alone() {
    let outcome = sandbox::script(
        Stack::Debian13,
        &format!("explore/exclusive.sh {} makes_do_with_no_qp_at_all corrected", planted()),
    );
    outcome.succeeded().said("trials run one at a time").printed("0 bugs");
}

fn a_seed_holds_however_a_program_paces_its_sends() {
    let program = build("paced", "paced.c");
    for rules in ["--fault reorder=30%", "--fault loss=30%", "--chaos"] {
        let orders = |seed| {
            let line = format!(
                "for pause in 0 0 0 200 200 200 200 500 500; do softefa run -q {rules} --seed {seed} -- {program} $pause; done | sort | uniq -c | sort -rn"
            );
            let output = run(&line).succeeded().stdout;
            let (count, order) = output.lines().next().unwrap().trim().split_once(' ').unwrap();
            // A process that is kept from running for 40 ms may get another order.
            assert!(count.parse::<u8>().unwrap() >= 7, "{rules}:\n{output}");
            order.to_owned()
        };
        assert_ne!(orders(5), orders(6));
    }
}

fn guests_are_explored_too() {
    let words = format!(
        "explore/interrupt.sh 'found: crash' --vm --share /mnt/built -- /mnt/built/{} makes_do_with_no_qp_at_all",
        planted()
    );
    sandbox::script(Stack::Host, &words)
        .exited(1)
        .printed("SIGFPE")
        .printed("softefa vm --share /mnt/built --check --fault ");
}
