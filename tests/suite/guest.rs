//! These cases run the kernel's own driver on the card, in QEMU guests.

use std::path::Path;

use crate::sandbox::{self, Outcome};
use crate::scenarios::Property;
use crate::stack::{self, Stack};
use crate::{Suite, Tier, pyverbs, scenarios};

/// Each row has a program, after the operation that it is about.
const PROGRAMS: [(&str, &str); 4] = [
    ("send", "fi_pingpong -p efa -e rdm -c"),
    ("send", "ib_send_bw -c SRD -x 0 -F -n 100 -s 8192"),
    ("read", "ib_read_bw -c SRD -x 0 -F -n 100 -s 65536"),
    ("write", "ib_write_bw -c SRD -x 0 -F -n 100 -s 65536"),
];

pub fn add(suite: &mut Suite) {
    for (tier, options) in [
        (Tier::Quick, "--kernel=latest"),
        (Tier::Full, "--kernel=6.12"),
        (Tier::Full, "--admin-api=0.1"),
        (Tier::Full, "--admin-api=0.2"),
        (Tier::Full, "--iommu"),
    ] {
        suite.add(tier, Stack::Debian13, &format!("guest::reload_and_reboot{options}"), move || {
            reload_and_reboot(options)
        });
    }
    for (index, (operation, program)) in PROGRAMS.into_iter().enumerate() {
        let (name, tier) = (program.split(' ').next().unwrap(), Tier::quick_if(index == 0));
        suite.add(tier, Stack::Host, &format!("guest::to_guest::{name}"), move || {
            moved(&format!("softefa pair --vm --check --report report.json -- {program}"), operation);
        });
        suite.add(tier, Stack::Debian13, &format!("guest::to_process::{name}"), move || {
            to_process(operation, program)
        });
    }
    for stack in [Stack::Debian13, Stack::Conda] {
        suite.add(Tier::Quick, stack, "guest::the_shim_answers_as_the_kernel_does", move || {
            transcripts(stack)
        });
    }
    suite.add(Tier::Full, Stack::Conda, "guest::verbs", verbs_scenarios);
    suite.add(Tier::Quick, Stack::Debian13, "guest::pyverbs", python_suite);
    suite.add(Tier::Quick, Stack::Host, "guest::the_userspace_driver_passes_over_vfio", vfio_probe);
    suite.add(Tier::Full, Stack::Host, "guest::several_cards_behind_an_iommu", || {
        let script = "softefa pair --vm --check --iommu --cards 3 --report report.json -- \
            ib_write_bw -d efa_2 -c SRD -x 0 -F -n 10 -s 1048576";
        let report = moved(script, "write").report();
        let written =
            report["cards"].as_array().unwrap().iter().map(|card| &card["counters"]["rdma_write_recv_bytes"]);
        assert_eq!(written.collect::<Vec<_>>(), [0, 0, 10 << 20, 0, 0, 0]);
    });
}

fn moved(script: &str, operation: &str) -> Outcome {
    let outcome = sandbox::run(Stack::Host, script).succeeded();
    assert!(outcome.bytes("node1", "node0", &[operation]) > 50_000);
    outcome
}

fn reload_and_reboot(options: &str) {
    let scenarios = scenarios::program(Stack::Debian13);
    let script = format!(
        "softefa vm {options} --check --share /mnt/built --share $SCRIPTS --report report.json -- \
         $SCRIPTS/guest/reload_and_reboot.sh {scenarios}"
    );
    let outcome = sandbox::run(Stack::Debian13, &script).succeeded().printed("booted\nbooted\n");
    assert_eq!(outcome.bytes("node0", "node0", &["send"]), 2 * 2 * 6 * 100);
}

fn to_process(operation: &str, program: &str) {
    let outcome = sandbox::script(Stack::Debian13, &format!("guest/to_process.sh {program}")).succeeded();
    assert!(outcome.bytes("node1", "node0", &[operation]) > 50_000);
}

fn shares(stack: Stack) -> String {
    format!(
        "--share /mnt/built {}",
        if stack == Stack::Conda { format!("--share {}", stack::conda_prefix()) } else { "".into() }
    )
}

fn transcripts(stack: Stack) {
    let compile =
        format!("gcc -DRDMA_CORE={} transcript/*.c scenarios/endpoint.c -libverbs -lefa", stack.rdma_core());
    let (program, shares) = (sandbox::build(stack, "transcript", &compile), shares(stack));
    sandbox::script(stack, &format!("guest/transcripts.sh {program} {shares}"))
        .succeeded()
        .printed("the end");
}

fn verbs_scenarios() {
    let scenarios = scenarios::all().into_iter().filter(|scenario| !scenario.has(Property::NoGuest));
    let names = scenarios.map(|scenario| scenario.name).collect::<Vec<_>>().join(" ");
    let program = scenarios::program(Stack::Conda);
    // The shim stands for a machine without rdma_ucm.
    let script = format!(
        "softefa vm --require-traffic {} --share $SCRIPTS --append module_blacklist=rdma_ucm -- \
         $SCRIPTS/guest/scenarios.sh {program} {names}",
        shares(Stack::Conda)
    );
    sandbox::run(Stack::Conda, &script).succeeded().said("warning: the send doorbell of QP");
}

fn python_suite() {
    let pinned = pyverbs::pinned(Stack::Debian13.rdma_core()).unwrap();
    let names = Vec::from_iter(pinned.clone()).join(" ");
    let outcome = sandbox::script(Stack::Debian13, &format!("guest/pyverbs.sh '{names}'")).succeeded();
    assert_eq!(pyverbs::listed_in(&outcome.stdout), pinned);
}

fn vfio_probe() {
    sandbox::stage(&Path::new(env!("CARGO_BIN_EXE_softefa")).with_file_name("efa-probe"), "efa-probe");
    let script =
        "softefa vm --iommu --check --share /mnt/bin --share $SCRIPTS -- $SCRIPTS/guest/vfio_probe.sh";
    // The probe's mistakes are on purpose, and are what --check is for.
    sandbox::run(Stack::Host, script)
        .exited(125)
        .printed("passed: a function-level reset destroys everything")
        .said("warning: an admin command has the checksum")
        .said("warning: DESTROY_CQ was refused: CQ 346 is still in use")
        .said("misuse[driver-mistake] guest node0: an admin command has the checksum")
        .said("misuse[driver-mistake] guest node0: DESTROY_CQ was refused")
        .said("is outside the memory that the card may reach")
        .said("--check fails the run; `--allow unmapped-memory,doorbell-overrun,driver-mistake,driver-leak`")
        .said("node0 -> node0: 17 sends");
}
