//! These cases test a fabric whose runs, nodes and hubs come and go.

use serde_json::json;

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases, findings};

const STACK: Stack = Stack::Debian13;

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        STACK,
        "lifetimes",
        cases![
            nodes_are_added_listed_and_removed,
            a_removed_node_looks_like_a_terminated_instance,
            a_full_fabric_gives_up_the_nodes_that_runs_have_left,
            a_hub_stays_level_while_nodes_come_and_go,
            a_run_whose_hub_has_gone_keeps_its_status,
            a_process_finds_the_next_hub,
            nothing_outlives_a_killed_run
        ],
    );
    for (how, status) in [("exit", 0), ("timeout", 124), ("TERM", 143), ("KILL", 137)] {
        suite.add(
            Tier::Quick,
            STACK,
            &format!("lifetimes::a_run_goes_on_after_its_hosts_{how}"),
            move || {
                script(&format!("host_ends_first.sh {how}")).succeeded().printed(&format!("status {status}"));
            },
        );
    }
    for (tier, runs) in [(Tier::Quick, 320), (Tier::Full, 2000)] {
        suite.add(tier, STACK, &format!("lifetimes::{runs}_runs_share_a_fabric"), move || {
            let outcome = script(&format!("many_runs.sh {}", runs / 8)).succeeded();
            assert_eq!((outcome.stdout, outcome.stderr), (format!("{runs}\n"), String::new()));
        });
    }
    suite.add(Tier::Quick, Stack::Conda, "lifetimes::no_run_speaks_for_another", no_run_speaks_for_another);
    suite.add(Tier::Quick, Stack::Host, "lifetimes::env_refuses_a_noexec_fabric", || {
        sandbox::script(Stack::Host, "lifetimes/noexec.sh").exited(125).said("is mounted noexec");
    });
}

fn script(words: &str) -> Outcome {
    sandbox::script(STACK, &format!("lifetimes/{words}"))
}

fn program() -> String {
    let sources = "lifetimes.c scenarios/main.c scenarios/endpoint.c -libverbs -lefa";
    sandbox::build(STACK, "lifetimes", &format!("gcc -DRDMA_CORE={} {sources}", STACK.rdma_core()))
}

fn nodes_are_added_listed_and_removed() {
    let outcome = script("nodes.sh").succeeded().said("did you mean `store`?").said("store exists already");
    let listed =
        "trainer  p4d.24xlarge  4 cards\nstore  p4d.24xlarge  4 cards\npassing  1 card  reclaimable\n";
    assert_eq!(outcome.stdout, format!("{listed}status 125\nstatus 125\n1\n"));
    let store = json!({
        "name": "store", "instance": "p4d.24xlarge", "cards": 4, "host": null, "processes": 0, "reclaimable": false
    });
    assert_eq!(outcome.report(), json!([store]));
}

fn a_removed_node_looks_like_a_terminated_instance() {
    for options in ["", "--chaos"] {
        let command = format!("{} a_removed_node_looks_like_a_terminated_instance", program());
        let outcome =
            sandbox::run(STACK, &format!("softefa run {options} --report report.json -- {command}"))
                .succeeded()
                .said("this process's node, node1, has been removed")
                .said("error[peer-unresponsive] node0");
        assert_eq!(outcome.bytes("node1", "node0", &["write"]), 16);
    }
}

fn a_full_fabric_gives_up_the_nodes_that_runs_have_left() {
    assert_eq!(script("full_fabric.sh").succeeded().stdout, "first\nn6\nn260\n");
}

fn a_hub_stays_level_while_nodes_come_and_go() {
    let outcome = script(&format!("node_churn.sh {} 3 150", program())).succeeded();
    let figures = |line: &str| line.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<u64>>();
    let rounds: Vec<_> = outcome.stdout.lines().map(figures).collect();
    assert_eq!(rounds[1][..3], rounds[2][..3], "{rounds:?}");
    assert!(rounds[2][3] < rounds[1][3] + 1024, "{rounds:?}");
    assert_eq!(outcome.report()["nodes"].as_array().unwrap().len(), 1);
    assert!(outcome.bytes("passing149", "steady", &["write"]) >= 4096);
}

fn a_run_whose_hub_has_gone_keeps_its_status() {
    for (arguments, status) in
        [("0", 0), ("7", 7), ("7 --check", 7), ("0 --check", 125), ("0 --require read", 125)]
    {
        let report =
            script(&format!("hub_goes.sh {arguments}")).exited(status).said("the hub ended").report();
        assert_eq!((&report["exit_status"], &report["hub_lost"]), (&json!(status), &json!(true)));
    }
}

fn a_process_finds_the_next_hub() {
    let outcome = script(&format!("next_hub.sh {}", program())).succeeded().said("opened earlier are dead");
    assert_eq!(outcome.bytes("survivor", "survivor", &["send"]), 100);
}

fn nothing_outlives_a_killed_run() {
    for which in ["front", "worker"] {
        script(&format!("killed_run.sh {which}")).succeeded().printed("status 137");
    }
}

fn no_run_speaks_for_another() {
    let script = format!("lifetimes/neighbours.sh {}", findings::bugs_program(Stack::Conda));
    let outcome = sandbox::script(Stack::Conda, &script).succeeded();
    assert_eq!(outcome.stdout, "checked 125\n0\n");
    assert!(outcome.report()["findings"].as_array().unwrap().iter().all(|it| it["routine"] == true));
}
