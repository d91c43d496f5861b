//! These cases test what libfabric, hwloc and lspci make of instance types and profiles.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Debian13,
        "instances",
        cases![
            libfabric_counts_the_cards,
            the_fourth_generation_has_its_own_limits,
            hwloc_puts_four_cards_beside_each_gpu,
            paths_with_parents_resolve,
            libfabric_behaves_by_profile,
            a_profile_is_read_or_refused_with_its_cause,
            realistic_is_the_cards_delay_and_rate
        ],
    );
}

fn on(instance: &str, command: &str) -> Outcome {
    sandbox::run(Stack::Debian13, &format!("softefa run --instance {instance} -- {command}"))
}

fn libfabric_counts_the_cards() {
    for (instance, cards) in [
        ("p4d.24xlarge", 4),
        ("P5.48xlarge", 32),
        ("p5en.48xlarge", 16),
        ("/mnt/examples/profiles/many-rail.toml", 32),
    ] {
        assert_eq!(
            on(instance, "fi_info -p efa -t FI_EP_DGRAM").succeeded().stdout.matches("domain: rdmap").count(),
            cards
        );
    }
    on("p4d.24xlarge", "fi_info -p efa -v")
        .succeeded()
        .printed("rdmap16s27-rdm")
        .printed("bus_id: 16")
        .printed("device_id: 0xefa0");
}

fn the_fourth_generation_has_its_own_limits() {
    for instance in [
        "c8gn.48xlarge",
        "g7e.48xlarge",
        "hpc8a.96xlarge",
        "p6-b200.48xlarge",
        "p6-b300.48xlarge",
        "p6e-gb200.36xlarge",
    ] {
        on(&format!("{instance} --cards 1"), "ibv_devinfo -v | tr -d '\\t'")
            .succeeded()
            .printed("vendor_part_id:61347\n")
            .printed("max_mr:524288\n")
            .printed("max_qp_wr:2048\n");
    }
}

fn hwloc_puts_four_cards_beside_each_gpu() {
    let tree = on("p5.48xlarge", "lstopo-no-graphics").succeeded().stdout;
    let switches: Vec<_> = tree.split("HostBridge").filter(|switch| switch.contains("(3D)")).collect();
    assert_eq!(switches.len(), 8, "{tree}");
    assert!(
        switches.iter().all(|it| (it.matches("(3D)").count(), it.matches("OpenFabrics").count()) == (1, 4)),
        "{tree}"
    );
    let tree = on("p5.48xlarge", "lspci -tvn")
        .succeeded()
        .printed("-[0000:44]---00.0-[45-53]----00.0-[46-53]--+-00.0-[4f]----00.0  1d0f:efa1");
    tree.printed("04.0-[53]----00.0  10de:2330");
}

fn paths_with_parents_resolve() {
    const RESOLVED: &str = "/sys/devices/pci0000:44/0000:44:00.0/0000:45:00.0/0000:46:00.0/0000:4f:00.0\n";
    let cpp = sandbox::build(Stack::Host, "canonical", "g++ -std=c++17 canonical.cpp");
    sandbox::stage(&std::env::current_exe().unwrap(), "suite");
    let script = format!("softefa run --instance p5.48xlarge -- $SCRIPTS/instances/parents.sh {cpp}");
    let outcome = sandbox::run(Stack::Host, &script)
        .succeeded()
        .printed("has infiniband")
        .printed("16.0 GT/s PCIe\n8\np5.48xlarge\n");
    assert_eq!(outcome.stdout.matches(RESOLVED).count(), 3, "{}", outcome.stdout);
}

/// Returns the bytes that a ping-pong of 1 MiB moved by sends, and by reads. libfabric 2.1 must be asked
/// to use RDMA on old cards.
fn ping_pong([first, second]: [&str; 2], variables: &str) -> [u64; 2] {
    let script = format!("{variables} $SCRIPTS/instances/ping_pong.sh {first} {second}");
    let outcome = sandbox::run(Stack::Debian13, &script).succeeded();
    ["send", "read"].map(|operation| {
        outcome.bytes("node0", "node1", &[operation]) + outcome.bytes("node1", "node0", &[operation])
    })
}

fn libfabric_behaves_by_profile() {
    const MOVED: u64 = 10 << 20;
    assert!(matches!(ping_pong(["c5n.18xlarge"; 2], ""), [(MOVED..), 0]));
    assert!(
        matches!(ping_pong(["p4d.24xlarge"; 2], "FI_EFA_USE_DEVICE_RDMA=1"), [_, read] if read > MOVED / 2)
    );
    for generations in [
        ["c5n.18xlarge", "p6-b300.48xlarge"],
        ["p4d.24xlarge", "p5en.48xlarge"],
        ["p5.48xlarge", "p6-b200.48xlarge"],
    ] {
        assert!(ping_pong(generations, "").iter().sum::<u64>() >= MOVED);
    }
    let program = sandbox::build(Stack::Debian13, "rdma_options", "gcc rdma_options.c -lfabric");
    for (instance, emulated) in
        [("c5n.18xlarge", "read write"), ("p4d.24xlarge", "write"), ("p5.4xlarge", "")]
    {
        assert_eq!(on(instance, &program).succeeded().stdout.trim(), emulated);
    }
    for (instance, depth) in [("p5.4xlarge", 4096), ("p6-b300.48xlarge", 2048)] {
        on(instance, "fi_info -p efa -f efa-direct -v | grep -m1 -A7 fi_tx_attr: || true")
            .printed(&format!(" size: {depth}"));
    }
}

fn a_profile_is_read_or_refused_with_its_cause() {
    let with = |text: &str| {
        sandbox::run(
            Stack::Host,
            &format!("printf '{text}' > my.toml; softefa run --instance my.toml -- ibv_devinfo -v"),
        )
    };
    with(r"\357\273\277[card]\r\nmax_qp = 7\r\n").succeeded().printed("max_qp:\t\t\t\t7\n");
    with(r"[card]\nmax_qps = 7")
        .exited(125)
        .said("my.toml, line 2: unknown key `max_qps`; did you mean `max_qp`?");
    with(r"[card]\nmax_qp = 257").exited(125).said("card.max_qp is 257, and must be from 1 to 256");
    with(r#"groups = [{ cards = ["4f:00.1"] }]"#).exited(125).said("line 1: a PCI address is");
    with(r#"groups = [{ switch = 0x4e, cards = ["4f:00.0"] }]"#)
        .exited(125)
        .said("at least 3 above its switch");
    with(r#"groups = [{ cards = ["4f:00.0"] }, { cards = ["4f:01.0"] }]"#)
        .exited(125)
        .said("two groups span the bus 0x4f");
    let script = "softefa instances; softefa instances p5.48xlarge | tee copy.toml
        softefa run --instance ./copy.toml -- ibv_devices";
    sandbox::run(Stack::Host, script)
        .succeeded()
        .printed("32 x 100 Gbps")
        .printed("max_qp = 256  # seen")
        .printed("max_pd = 256  # assumed")
        .printed("rdmap201s0");
}

fn realistic_is_the_cards_delay_and_rate() {
    let script = "softefa pair --realistic --instance c5n.18xlarge --report report.json -- \
        ib_send_lat -c SRD -x 0 -F -n 100";
    let report = sandbox::run(Stack::Host, script).succeeded().report();
    assert!(
        report["faults"][0]["rule"] == "delay=17us,rate=100Gbps"
            && report["faults"][0]["matches"].as_u64() >= Some(200)
    );
    let joined = "softefa run --instance c5n.18xlarge -- softefa run --realistic -- softefa fault list";
    sandbox::run(Stack::Host, joined).succeeded().printed("delay=17us,rate=100Gbps");
}
