//! What a driver's developer uses: the audit, the debug kernel, faults of the card itself, coverage and gdb.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

const FAILED_REGISTRATION: &str = "--fault admin=reg_mr,fail";
const DEBUG: &str = "--kernel debug";

/// Each row has a bug of `planted.sh`, its options, and the kind and the words of the finding that must catch it.
const PLANTED: [(&str, &[&str], &str, &[&str]); 9] = [
    (
        "write-after-free",
        &[FAILED_REGISTRATION],
        "kernel-report",
        &["Poison overwritten", "freed in efa_reg_mr (efa_verbs.c:"],
    ),
    ("leaked-pins", &[FAILED_REGISTRATION], "kernel-report", &["1024 pages stayed pinned"]),
    ("leaked-pd", &[], "driver-leak", &["without destroying PD ", "(ALLOC_PD) made"]),
    ("early-unpin", &[], "driver-leak", &["without destroying the MR with key", "(REG_MR) made"]),
    (
        "early-unpin",
        &["--iommu"],
        "driver-mistake",
        &["unmapped the memory at 0x", "before it destroyed the MR"],
    ),
    (
        "write-after-free",
        &[DEBUG, FAILED_REGISTRATION],
        "kernel-report",
        &["KASAN: slab-use-after-free", "called in efa_reg_mr (efa_verbs.c:"],
    ),
    (
        "leaked-pins",
        &[DEBUG, FAILED_REGISTRATION],
        "kernel-report",
        &["a leak: unreferenced object", "efa_reg_mr (efa_verbs.c:"],
    ),
    (
        "lock-inversion",
        &[DEBUG],
        "kernel-report",
        &["circular locking dependency", "efa_dealloc_pd (efa_verbs.c:", "efa_alloc_pd (efa_verbs.c:"],
    ),
    (
        "missed-unmap",
        &[DEBUG],
        "kernel-report",
        &["pending DMA allocations", "allocated in efa_zalloc_mapped (efa_verbs.c:"],
    ),
];

pub fn add(suite: &mut Suite) {
    for (bug, options, kind, words) in PLANTED {
        let variant = options.iter().filter(|&&it| it != FAILED_REGISTRATION).map(|it| it.replace(' ', "="));
        let name = format!("driver::{bug}{}", variant.collect::<String>());
        suite.add(Tier::quick_if(bug == "leaked-pd"), Stack::Host, &name, move || {
            is_caught(bug, options, kind, words)
        });
    }
    suite.add(Tier::Quick, Stack::Debian13, "driver::removal_looks_the_same_through_the_shim", removal);
    let cases: &[(_, fn())] = cases![a_peer_gives_up_on_a_dead_card_and_outlasts_a_short_silence];
    suite.add_all(Tier::Quick, Stack::Debian13, "driver", cases);
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "driver",
        cases![an_image_boots_with_the_card_and_stays_unchanged],
    );
    let cases: &[(_, fn())] = cases![
        the_driver_meets_each_fault_of_its_card,
        the_stock_driver_is_clean_on_the_debug_kernel_and_its_lines_add_up,
        the_example_takes_the_driver_down_its_error_paths,
        a_cmake_project_is_configured_once,
        gdb_has_the_drivers_symbols_before_it_probes,
    ];
    suite.add_all(Tier::Full, Stack::Host, "driver", cases);
}

fn script(words: &str) -> Outcome {
    sandbox::script(Stack::Host, words)
}

fn program() -> String {
    let compile = "gcc -DRDMA_CORE=56 removal.c scenarios/endpoint.c -libverbs -lefa";
    format!("/mnt/built/{}", sandbox::build(Stack::Debian13, "removal", compile))
}

fn is_caught(bug: &str, options: &[&str], kind: &str, words: &[&str]) {
    let outcome = script(&format!(
        "driver/planted.sh {bug} {} -- sh -c '{} ran || true'",
        options.join(" "),
        program()
    ));
    let summary: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with("softefa: ")).collect();
    for text in words.iter().chain([&&*format!("misuse[{kind}]")]) {
        assert!(
            summary.iter().any(|line| line.contains(text)),
            "no finding has {text:?}:\n{}",
            outcome.stderr
        );
    }
    outcome.exited(125);
}

fn removal() {
    let run = |subcommand| {
        let script = format!(
            "softefa {subcommand} --require-traffic --fault admin-timeout=1500ms -- $SCRIPTS/driver/removal.sh {}",
            program()
        );
        sandbox::run(Stack::Debian13, &script).succeeded()
    };
    let guest = run("vm --share /mnt/built --share $SCRIPTS");
    let guest =
        guest.printed("completions: 0\nibv_reg_mr: ETIME\nibv_reg_mr: ENODEV\n").printed("it is back");
    assert_eq!(run("run").stdout, guest.stdout);
}

fn a_peer_gives_up_on_a_dead_card_and_outlasts_a_short_silence() {
    let run = |rules| {
        let script =
            format!("softefa pair {rules} --report report.json -- ib_write_bw -c SRD -x 0 -F -n 1000");
        sandbox::run(Stack::Debian13, &script)
    };
    let outcome = run("--fault silent,node=node0,after=100,for=200ms --fault timeout=1h").succeeded();
    assert!(outcome.bytes("node1", "node0", &["write"]) == 1000 << 16 && outcome.total("retrans_pkts") > 0);
    run("--fault remove,node=node0,after=100,admin-timeout=100ms --fault timeout=100ms")
        .said("vendor_err 13")
        .said("the rule `remove,node=node0");
}

fn the_driver_meets_each_fault_of_its_card() {
    let script =
        "softefa vm --check --share $SCRIPTS --fault admin-timeout=1500ms -- $SCRIPTS/driver/mishaps.sh";
    let outcome =
        sandbox::run(Stack::Host, script).succeeded().printed("all-ones: fails\nffff\n").printed("node0");
    assert_eq!(
        [": opens", ": fails"].map(|it| outcome.stdout.matches(it).count()),
        [4, 7],
        "{}",
        outcome.stdout
    );
}

fn the_stock_driver_is_clean_on_the_debug_kernel_and_its_lines_add_up() {
    let run = "softefa vm --check --require-traffic --coverage cov --share /mnt/built";
    let script = format!(
        "{run} -- {0} ran; cat cov/summary.txt >&2; grep -c ^DA:.*,0$ cov/lcov.info
        {run} --fault admin=reg_mr,fail,nth=3 -- sh -c '{0} ran; ! {0}'; grep -c ^DA:.*,0$ cov/lcov.info",
        program()
    );
    let outcome = sandbox::run(Stack::Host, &script).succeeded().said("/efa_verbs.c\n").said("lines  in all");
    let missed: Vec<u32> = outcome.stdout.lines().filter_map(|line| line.parse().ok()).collect();
    assert!(missed[1] < missed[0], "{missed:?}");
    sandbox::run(Stack::Host, "softefa vm --kernel 6.12 --coverage cov -- true")
        .exited(125)
        .said("needs --kernel debug");
}

fn a_cmake_project_is_configured_once() {
    let outcome = script("driver/cmake.sh").succeeded();
    assert_eq!(outcome.stdout, "7\n8\nCMakeLists.txt\nKbuild.in\nsample.c\n");
    assert_eq!(outcome.stderr.matches("with CMake").count(), 1);
}

fn gdb_has_the_drivers_symbols_before_it_probes() {
    script("driver/gdb.sh").succeeded().printed("efa_com.c:").printed("efa_0");
    script("driver/gdb.sh --kernel debug").succeeded().printed("efa_com.c:").printed(" in local_pci_probe ");
}

fn an_image_boots_with_the_card_and_stays_unchanged() {
    script("driver/disk.sh").succeeded().printed("EFAW");
    sandbox::run(Stack::Host, "touch image; softefa vm --disk image -- true").exited(125).said("--disk");
}

fn the_example_takes_the_driver_down_its_error_paths() {
    let script = "softefa vm --require-traffic --share /mnt/examples --fault admin-timeout=1500ms --report report.json -- \
        sh -c '/mnt/examples/driver/error-paths.sh && dmesg'";
    let outcome = sandbox::run(Stack::Host, script).succeeded();
    outcome
        .printed("Failed to destroy qp")
        .printed("Failed to create eq")
        .printed("didn't send any completion");
}
