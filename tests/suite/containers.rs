//! These cases run containers on a real engine, with no root, capability or writable root.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

fn script(words: &str) -> Outcome {
    sandbox::run_beside_docker(&format!("exec \"$SCRIPTS\"/{words}"))
}

pub fn add(suite: &mut Suite) {
    for (tier, [server, client], operation, program) in [
        (Tier::Quick, ["debian13"; 2], "send", "fi_pingpong -p efa -e rdm -c"),
        (Tier::Quick, ["debian13"; 2], "read", "ib_read_bw -c SRD -x 0 -F -n 100"),
        (Tier::Quick, ["debian13"; 2], "write", "ib_write_bw -c SRD -x 0 -F -n 100"),
        (Tier::Quick, ["debian12", "debian13"], "send", "fi_pingpong -p efa -e dgram -S 4096 -I 100 -c"),
    ] {
        suite.add(tier, Stack::Docker, &format!("{client}_to_{server}::{operation}"), move || {
            let outcome = script(&format!("containers/pair.sh {server} {client} {program}"));
            assert!(outcome.succeeded().bytes("node1", "node0", &[operation]) > 50_000);
        });
    }
    let cases: &[(&str, fn())] = cases![
        a_killed_containers_peer_gets_an_error_and_its_replacement_joins,
        exec_sees_the_cards_and_a_container_without_its_hub_says_so,
        user_namespaces_talk,
        a_container_gets_gpus,
        podman_takes_the_cdi_device,
        the_compose_example,
        the_mpi_example
    ];
    for &(name, case) in cases {
        suite.add(Tier::Quick, Stack::Docker, name, case);
    }
}

fn a_killed_containers_peer_gets_an_error_and_its_replacement_joins() {
    let outcome = script("containers/killed.sh")
        .succeeded()
        .printed("ib_read_bw  uid 1002  1 queue pair")
        .printed("the peer failed");
    assert!([8, 9].contains(&outcome.report()["cards"][1]["errors"][0]["vendor_err"].as_u64().unwrap()));
}

fn exec_sees_the_cards_and_a_container_without_its_hub_says_so() {
    script("containers/exec.sh")
        .succeeded()
        .printed("PORT_ACTIVE")
        .said("this process has no EFA card")
        .said("softefa-docker-args-failed");
}

fn a_container_gets_gpus() {
    script("containers/gpus.sh").succeeded().printed("NVIDIA A100-SXM4-40GB, 5 MiB");
}

fn user_namespaces_talk() {
    assert_eq!(script("containers/user_namespaces.sh").succeeded().bytes("node1", "node0", &["send"]), 6400);
}

fn podman_takes_the_cdi_device() {
    script("containers/podman.sh").succeeded().printed(":0001\n");
}

fn the_compose_example() {
    assert!(script("containers/compose.sh").succeeded().bytes("node1", "node0", &["send"]) > 50_000);
}

fn the_mpi_example() {
    sandbox::run_beside_docker(r#"BASE=softefa-test-debian13 "$SOURCE/examples/mpi/run.sh""#)
        .succeeded()
        .printed("rank 3 on node1: the sum is 6")
        .printed("node0 -> node1: ")
        .printed("node1 -> node0: ");
}
