//! A node can have an older kernel or driver, or lack device files, and stock libraries then fail as on EC2.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases, strictness};

pub fn add(suite: &mut Suite) {
    let cases: &[(_, fn())] = cases![
        each_version_has_its_features,
        libfabric_aborts_at_a_fork_on_an_old_kernel,
        a_missing_device_is_only_in_sysfs,
        a_denied_device_cannot_be_opened,
        the_config_file_gives_each_node_its_system,
        the_fastest_links_have_their_rates
    ];
    suite.add_all(Tier::Quick, Stack::Conda, "systems", cases);
}

fn run(arguments: &str) -> Outcome {
    sandbox::run(Stack::Conda, &format!("softefa run {arguments}"))
}

fn each_version_has_its_features() {
    let features = |options| run(&format!("{options} -- {} features", strictness::program())).succeeded();
    for (options, expected) in [
        ("", "fork events dmabuf write unsolicited"),
        ("--linux 6.8.0-1021-aws", "fork events dmabuf write"),
        ("--linux 5.15", "fork"),
        ("--linux 5.10 --efa-driver 2.8.0g", "events write"),
        ("--efa-driver 1.14.2", "fork"),
    ] {
        assert_eq!(features(options).stdout.trim(), expected, "{options}");
    }
    features("--linux 5.15").said("Linux 5.15 has no registration of dma-bufs, which came with 5.16");
    run("--efa-driver r2.8.0 -- cat /sys/module/efa/version").succeeded().printed("2.8.0g\n");
    run("--linux five -- true").exited(125).said("a version has at least two numbers");
}

fn libfabric_aborts_at_a_fork_on_an_old_kernel() {
    let program = sandbox::build(Stack::Conda, "forks", "gcc forks_under_libfabric.c -lfabric");
    run(&format!("-- {program}")).succeeded();
    run(&format!("--linux 5.10 -- {program}")).exited(134).said("FI_EFA_FORK_SAFE");
    run(&format!("--linux 5.10 -- env FI_EFA_FORK_SAFE=1 {program}")).succeeded();
}

fn a_missing_device_is_only_in_sysfs() {
    run("--missing-devices all -- fi_info -p efa").exited(61).said("fi_getinfo: -61");
    let command = "sh -c 'ls /sys/class/infiniband_verbs /dev/infiniband | xargs; fi_info -p efa -t FI_EP_DGRAM | grep domain'";
    let outcome = run(&format!("--cards 3 --missing-devices 0,2 -- {command}")).succeeded();
    let outcome = outcome
        .printed("/dev/infiniband: uverbs1 /sys/class/infiniband_verbs: abi_version uverbs0 uverbs1 uverbs2");
    assert!(
        outcome.stdout.contains("rdmap80s0") && !outcome.stdout.contains("rdmap79s0"),
        "{}",
        outcome.stdout
    );
    run("--missing-devices 1 -- true").exited(125).said("there is no device 1; the node's are 0 to 0");
}

fn a_denied_device_cannot_be_opened() {
    run("--cards 2 --denied-devices 1 -- ibv_devinfo -d rdmap79s0").succeeded();
    run("--cards 2 --denied-devices 1 -- sh -c ': </dev/infiniband/uverbs1'")
        .exited(2)
        .said("Operation not permitted")
        .said("it is among the node's denied devices");
}

fn the_config_file_gives_each_node_its_system() {
    let script = format!(
        r#"printf '[[node]]\nname = "old"\nsystem = {{ linux = "5.15" }}\n' >softefa.toml
        softefa run --config softefa.toml --cards 2 -- sh -c 'export SOFTEFA_NODE=old; {} features; ibv_devices | grep -c rdmap'"#,
        strictness::program()
    );
    assert_eq!(sandbox::run(Stack::Conda, &script).succeeded().stdout, "fork \n2\n");
}

fn the_fastest_links_have_their_rates() {
    for (gbps, speed) in [(800, "100.0 Gbps (128)"), (1600, "200.0 Gbps (256)")] {
        let script = format!(
            "printf '[card]\\nlink_gbps = {gbps}' >fast.toml
            softefa run --instance fast.toml -- sh -c 'cat /sys/class/infiniband/*/ports/1/rate; ibv_devinfo -v'"
        );
        sandbox::run(Stack::Conda, &script).succeeded().printed(&format!("{gbps} Gb/sec (8X")).printed(speed);
    }
}
