//! The ML stacks run as pip installs them. The programs are in `tests/programs/ml`.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases};

/// Each program writes this many bytes, and then reads as many.
const SIZE: u64 = 8 << 20;
const PROGRAMS: [(&str, &str); 5] = [
    ("mooncake", "with_mooncake.py"),
    ("nixl::libfabric::host", "with_nixl.py LIBFABRIC host"),
    ("nixl::libfabric::gpu", "with_nixl.py LIBFABRIC gpu"),
    ("nixl::ucx::host", "with_nixl.py UCX host"),
    ("nixl::ucx::gpu", "with_nixl.py UCX gpu"),
];

pub fn add(suite: &mut Suite) {
    for (name, program) in PROGRAMS {
        suite.add(Tier::Quick, Stack::Ml, &format!("{name}::plain"), move || {
            let demands = if name == "mooncake" { "--require every-card" } else { "" };
            assert_eq!(transfer(program, demands, "plain").bytes("node0", "node1", &["read"]), SIZE);
        });
        suite.add(Tier::Quick, Stack::Ml, &format!("{name}::chaos"), move || {
            assert!(transfer(program, "--cards 4 --chaos --seed 1", "plain").total("retrans_pkts") > 0);
        });
        suite.add(Tier::Quick, Stack::Ml, &format!("{name}::killed_peer"), move || {
            let outcome = transfer(program, "--cards 4", "kill").printed("the transfer failed");
            assert!(outcome.total("rdma_read_wr_err") > 0);
        });
    }
    suite.add_all(Tier::Quick, Stack::Ml, "ml", cases![doctor_knows_the_tricks]);
    let cases: &[(_, fn())] = cases![
        torch_makes_and_copies_tensors,
        a_tensor_arrives_in_a_tensor_by_gpudirect,
        a_tensor_that_is_sent_too_early_is_a_finding,
        cupy_is_refused_with_the_cause
    ];
    suite.add_all(Tier::Full, Stack::Ml, "ml", cases);
}

fn run(options: &str, command: &str) -> Outcome {
    let script = format!(
        "cd /mnt/programs/ml; exec $SCRIPTS/ml/with_system_libibverbs.sh softefa run --gpus --instance p5en.48xlarge \
         --nodes 2 --check --timeout 300 --report /out/report.json {options} -- {command}"
    );
    sandbox::run(Stack::Ml, &script)
}

fn with_torch(options: &str, command: &str) -> Outcome {
    run(options, &format!("env PYTHONPATH={}/wheels {command}", stack::directory().display()))
}

/// Asserts that the payload went from GPU to GPU by RDMA, and that none of it was staged.
fn went_by_gpudirect(outcome: &Outcome) {
    let report = outcome.report();
    let [source, target] = [0, 1].map(|node| &report["gpu_memory"][node]);
    assert!(
        source["read_by_cards"].as_u64() >= Some(SIZE) && target["written_by_cards"].as_u64() >= Some(SIZE)
    );
    assert!(source["staged"] == 0 && target["staged"] == 0, "{}", outcome.stderr);
}

fn transfer(program: &str, options: &str, ending: &str) -> Outcome {
    let outcome =
        run(options, &format!("python {program} {ending}")).succeeded().printed("the blocks are intact");
    assert_eq!(outcome.bytes("node0", "node1", &["write"]), SIZE);
    assert!(!outcome.stderr.contains("unsupported-cuda"), "{}", outcome.stderr);
    if program.ends_with("gpu") {
        went_by_gpudirect(&outcome);
    }
    outcome
}

fn doctor_knows_the_tricks() {
    let doctor = |prefix| sandbox::run(Stack::Ml, &format!("{prefix} softefa doctor -- pytest")).stdout;
    let (plain, prepared) = (doctor(""), doctor("$SCRIPTS/ml/with_system_libibverbs.sh"));
    let trick = "NIXL's UCX backend will find no card";
    assert!(plain.contains(trick) && !prepared.contains(trick), "{plain}\n{prepared}");
    assert!(prepared.contains("needs --gpus") && !prepared.contains("cannot be loaded"), "{prepared}");
    let site = Stack::Ml.prefix().unwrap() + "/lib/python3.13/site-packages";
    sandbox::run(Stack::Debian13, &format!("PYTHONPATH={site} softefa doctor -- python3"))
        .printed("Mooncake cannot be loaded: libcurl.so.4");
}

fn torch_makes_and_copies_tensors() {
    for is_expandable in ["False", "True"] {
        let allocator = format!("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:{is_expandable}");
        let command = format!("{allocator} pytest -q -W error -p no:cacheprovider test_torch.py");
        with_torch("", &command).succeeded().printed("17 passed");
    }
}

fn a_tensor_arrives_in_a_tensor_by_gpudirect() {
    let outcome = with_torch("--require gpudirect", "python torch_to_torch.py synchronized");
    went_by_gpudirect(&outcome.succeeded().printed("the tensor is intact"));
}

fn a_tensor_that_is_sent_too_early_is_a_finding() {
    with_torch("", "python torch_to_torch.py hasty")
        .exited(125)
        .said("misuse[unfinished-copy]")
        .said("in initiator (torch_to_torch.py:");
}

fn cupy_is_refused_with_the_cause() {
    with_torch("", "python -c 'import cupy; cupy.empty(1)'").exited(1).said("linked statically");
}
