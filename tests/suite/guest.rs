//! The kernel's own driver on the card, in QEMU guests.

use std::path::Path;

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, pyverbs, scenarios};

/// The guest's root has CAP_NET_RAW, and the sandbox's user has not.
const UNPRIVILEGED: &str = "setpriv --bounding-set=-all --inh-caps=-all";
/// Each with the operation that it is about.
const PROGRAMS: [(&str, &str); 4] = [
    ("send", "fi_pingpong -p efa -e rdm -c"),
    ("send", "ib_send_bw -c SRD -x 0 -F -n 100 -s 8192"),
    ("read", "ib_read_bw -c SRD -x 0 -F -n 100 -s 65536"),
    ("write", "ib_write_bw -c SRD -x 0 -F -n 100 -s 65536"),
];
/// These pin down where the shim differs from a kernel, or repeat too often for an emulated CPU.
const NOT_FOR_GUESTS: [&str; 9] = [
    "registering_touches_no_page",
    "a_memfd_is_reached_without_the_programs_mapping",
    "a_fault_in_dma_fails_the_request_and_any_other_is_the_programs",
    "a_killed_parent_is_gone_though_its_child_lives",
    "a_stopped_peer_answers_when_it_resumes",
    "a_forked_child_leaves_its_parent_alone_and_attaches_anew",
    "limits_hold_across_processes_and_return_at_death",
    "opening_and_closing_leaks_nothing",
    "random_ioctls_harm_nobody",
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
        let (name, tier) = (program.split(' ').next().unwrap(), Tier::quick_if(index % 3 == 0));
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
        r#"softefa vm {options} --check --share /mnt/built --report report.json -- sh -ec '
            for round in 1 2; do
                {scenarios} one_arm_gives_one_event
                modprobe -r efa
                ibv_devinfo && exit 1
                modprobe efa
            done
            until [ "$(cat /sys/class/infiniband/efa_0/hw_counters/keep_alive_rcvd)" -gt 0 ]; do sleep 0.1; done
            dmesg --level=warn,err,crit | grep -i "efa\|infiniband" | grep -v taint && exit 1
            echo booted | tee -a boots
            [ $(wc -l < boots) = 2 ] || {{ reboot; sleep 600; }}'"#
    );
    let outcome = sandbox::run(Stack::Debian13, &script).succeeded().printed("booted\nbooted\n");
    assert_eq!(outcome.bytes("node0", "node0", &["send"]), 2 * 2 * 6 * 100);
}

fn to_process(operation: &str, program: &str) {
    let script = format!(
        "softefa run --fabric fabric -- {program} &
         until ss -Htl | grep -q .; do sleep 0.1; done
         softefa vm --fabric fabric --node node1 --network --check --report report.json -- {program} 10.0.2.2
         wait $!"
    );
    assert!(
        sandbox::run(Stack::Debian13, &script).succeeded().bytes("node1", "node0", &[operation]) > 50_000
    );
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
    let script = format!(
        "softefa run --require-traffic -- {program} > shim
         softefa vm --require-traffic {shares} -- {UNPRIVILEGED} {program} > kernel
         diff shim kernel
         [ $(wc -l < kernel) -gt 1000 ]; tail -n 1 kernel"
    );
    sandbox::run(stack, &script).succeeded().printed("the end");
}

fn verbs_scenarios() {
    let names = scenarios::declared(&["faults.c", "survival.c"])
        .into_iter()
        .map(|(name, _)| name)
        .filter(|name| !NOT_FOR_GUESTS.contains(&&**name));
    let (names, program) = (names.collect::<Vec<_>>().join(" "), scenarios::program(Stack::Conda));
    // The shim stands for a machine without rdma_ucm.
    let script = format!(
        "softefa vm --require-traffic {} --append module_blacklist=rdma_ucm -- \
            sh -exc 'for name in {names}; do {UNPRIVILEGED} {program} $name; done'",
        shares(Stack::Conda)
    );
    sandbox::run(Stack::Conda, &script).succeeded().said("warning: the send doorbell of QP");
}

fn python_suite() {
    let pinned = pyverbs::pinned(Stack::Debian13.rdma_core()).unwrap();
    let script = format!(
        "cp -r /usr/share/doc/rdma-core/tests /mnt/programs/list_passes.py .; gunzip -r tests; python3 -m compileall -qq tests
         ONLY='{}' softefa vm --require-traffic -- python3 list_passes.py --dev efa_0",
        Vec::from_iter(pinned.clone()).join(" ")
    );
    assert_eq!(pyverbs::listed_in(&sandbox::run(Stack::Debian13, &script).succeeded().stdout), pinned);
}

fn vfio_probe() {
    sandbox::stage(&Path::new(env!("CARGO_BIN_EXE_softefa")).with_file_name("efa-probe"), "efa-probe");
    let script = "softefa vm --iommu --check --share /mnt/bin -- sh -ec '
        modprobe -r efa
        modprobe -a vfio_iommu_type1 vfio-pci
        echo 1d0f efa2 > /sys/bus/pci/drivers/vfio-pci/new_id
        efa-probe 0000:01:00.0'";
    // The probe's mistakes are on purpose, and are what --check is for.
    sandbox::run(Stack::Host, script)
        .exited(125)
        .printed("passed: a function-level reset destroys everything")
        .said("warning: an admin command has the checksum")
        .said("warning: DESTROY_CQ was refused: CQ 0 is still in use")
        .said("is outside the memory that the card may reach")
        .said("--check fails the run; `--allow unmapped-memory,doorbell-overrun,driver-mistake`")
        .said("node0 -> node0: 17 sends");
}
