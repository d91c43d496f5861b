//! These cases run the DaemonSet from its manifest, on a real Kubernetes with one host.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    let cases: &[(_, fn())] =
        cases![pods_run_an_mpi_job_and_lose_a_peer, pods_outlast_restarts, many_pods_leave_nothing];
    suite.add_all(Tier::Full, Stack::Kubernetes, "cluster", cases);
    let cases: &[(_, fn())] = cases![the_manifests_hubs_follow_their_service, bad_options_are_refused];
    suite.add_all(Tier::Quick, Stack::Debian13, "kubernetes", cases);
}

fn on_cluster(words: &str) -> Outcome {
    sandbox::run_beside_docker(&format!("exec \"$SCRIPTS\"/kubernetes/cluster.sh {words}")).succeeded()
}

fn pods_run_an_mpi_job_and_lose_a_peer() {
    let program = sandbox::build(Stack::Debian13, "mpi_until", "mpicc mpi_until.c");
    let outcome = on_cluster(&format!("job.sh {program}"))
        .printed("wide has 4 cards\nround ")
        .printed("busybox sees /dev/infiniband: uverbs0 uverbs1 /sys/class/net/: eth0 lo")
        .printed("the peer of the deleted pod has failed");
    let workers = ["worker-0.default", "worker-1.default"];
    for [from, to] in [workers, [workers[1], workers[0]]] {
        assert!(outcome.bytes(from, to, &["send", "read", "write"]) > 4 << 20, "from {from}");
    }
    let report = outcome.report();
    let mut findings = report["findings"].as_array().unwrap().iter();
    assert!(findings.any(|it| it["node"] == workers[1] && it["peer"] == "wide.default"), "{report}");
}

fn pods_outlast_restarts() {
    let outcome = on_cluster("restarts.sh").printed("outlasted the kubelet").printed("outlasted the plugin");
    assert!(outcome.bytes("two.default", "one.default", &["send"]) > 50_000);
}

fn many_pods_leave_nothing() {
    on_cluster("many_pods.sh").printed("200 pods have succeeded");
}

fn the_manifests_hubs_follow_their_service() {
    let options = ["--perms", "0755", "--dir", "/run", "--perms", "1777", "--tmpfs", "/run/softefa"];
    let script = "$SCRIPTS/links/three_hosts.sh $SCRIPTS/kubernetes/discovery.sh";
    let outcome = sandbox::run_with(Stack::Debian13, &options, script).succeeded();
    assert!(outcome.bytes("other", "pod.default", &["send"]) > 50_000);
    let image = concat!("image localhost/softefa:", env!("CARGO_PKG_VERSION"), "\n");
    assert!(include_str!("../../packaging/kubernetes.yaml").contains(image));
}

fn bad_options_are_refused() {
    for (options, message) in [
        ("--cards 2", "each pod asks for its own number of cards"),
        ("--capacity 0", "not in 1..=8192"),
        ("--gpus", "--gpus needs an instance type that has some"),
        ("--kubelet absent", "cannot find the kubelet in absent"),
        ("--kubelet .", "start one with `softefa serve`"),
    ] {
        sandbox::run(Stack::Debian13, &format!("softefa device-plugin {options}")).exited(125).said(message);
    }
}
