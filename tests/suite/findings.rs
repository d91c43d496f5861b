//! Each kind of finding must come from a program with that bug, and not from its corrected twin. Stock
//! programs must be clean under `--check`.

use serde_json::Value;
use softefa_device_model::error::{FindingKind, Severity};
use strum::VariantNames;

use crate::sandbox::{self, CALLERS, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, mpi};

/// Each row has a kind, the options that it needs, and part of what must be said.
const BUGS: &[(&str, &str, &str)] = &[
    ("buffer-changed", "", "changed while request 1 (wr_id 1) on QP 40960 was sending them"),
    ("unmapped-memory", "", "registered in unmapped_memory (bugs.c:"),
    ("early-deregistration", "", "deregistered in early_deregistration (bugs.c:"),
    ("early-ah-destruction", "", "called in early_ah_destruction (bugs.c:"),
    ("cq-overflow", "", "all 16 entries of the target's CQ were unread (984 times)"),
    ("doorbell-overrun", "", "it announces 1000 requests, and there is room for 256"),
    ("reserved-bits", "", "in the ctrl2 of a WQE on QP 40960"),
    ("out-of-bounds", "", "run 96 bytes past the end of"),
    ("stale-key", "", "deregistered in stale_key (bugs.c:"),
    ("unknown-key", "", "names no MR"),
    ("foreign-key", "", "belongs to another protection domain"),
    ("missing-right", "", "registered in missing_right (bugs.c:"),
    ("invalid-ah", "", "vendor_err 4"),
    ("too-long", "", "8929 bytes are more than the limit of 8928"),
    ("receive-too-short", "", "needs 100 bytes, and the destination's receive has 64"),
    ("bad-receive", "", "vendor_err 8"),
    ("receiver-not-ready", "", "has no receive posted"),
    ("no-such-qp", "", "the destination has no QP 41061"),
    ("wrong-qkey", "", "qkey 0x1234 is not the destination's"),
    ("unknown-peer", "", "has no address handle for the sender"),
    ("unsolicited-mismatch", "", "only one of the two"),
    ("peer-failed", "", "the process that owned the destination is gone"),
    ("peer-unresponsive", "--fault block,after=1 --fault timeout=50ms", "vendor_err 13"),
    ("peer-unreachable", "--fault block --fault timeout=50ms", "vendor_err 15"),
    ("malformed-request", "", "its control bits are 0x00 0x1c"),
    ("flushed", "", ""),
    (
        "injected-fault",
        "--fault status=7,nth=2",
        "request 2 (wr_id 77) on QP 40960, a write of 8 bytes for QP 40961, failed",
    ),
    ("unsupported", "", "create_qp was refused with EOPNOTSUPP: RC is not an EFA transport"),
    ("limit-reached", "", "supply of protection domains is used up (46 times)"),
    ("queue-full", "", ""),
    ("object-in-use", "", "dealloc_pd was refused with EBUSY"),
    ("bad-transition", "", "RTR to RTS lacks IBV_QP_SQ_PSN"),
    ("unknown-destination", "", "create_ah was refused with EINVAL"),
    ("unpinnable-memory", "", "is not mapped writable"),
    ("memlock-limit", "--fault memlock", "reg_mr was refused with ENOMEM"),
    ("invalid-argument", "", "is not a valid CQ depth"),
    ("overlapping-receives", "", "share the byte at"),
    ("overlapping-writes", "--fault delay=200ms", "may land in either order"),
    ("above-memlock", "", "would be locked, and RLIMIT_MEMLOCK is"),
    ("leaked-objects", "", "left at the end: 1 protection domain"),
];
/// The cases of these kinds are among those of guests, GPUs, strictness and survival.
const ELSEWHERE: [&str; 12] = [
    "driver-leak",
    "kernel-report",
    "unfinished-copy",
    "mixed-generations",
    "landed-twice",
    "new-ah",
    "fork-with-huge-pages",
    "out-of-resources",
    "driver-mistake",
    "gpu-memory-access",
    "unsupported-cuda",
    "no-hooks",
];
/// These programs ring their doorbells themselves, and so get a `no-hooks` note even when they are correct.
const WITH_RAW_QUEUES: [&str; 3] = ["doorbell-overrun", "reserved-bits", "malformed-request"];

pub fn bugs_program(stack: Stack) -> String {
    // Small buffers keep two endpoints within the usual RLIMIT_MEMLOCK.
    let options =
        format!("-DRDMA_CORE={} -DBUFFER_SIZE=65536 -fno-optimize-sibling-calls", stack.rdma_core());
    sandbox::build(stack, "bugs", &format!("gcc {options} bugs.c scenarios/endpoint.c -libverbs -lefa"))
}

fn run_bug(options: &str, arguments: &str) -> Outcome {
    let program = bugs_program(Stack::Conda);
    sandbox::run(
        Stack::Conda,
        &format!("softefa run {options} --report report.json -- {program} {}", arguments.replace('-', "_")),
    )
}

fn findings(outcome: &Outcome) -> Vec<Value> {
    outcome.report()["findings"].as_array().unwrap().clone()
}

fn bug_and_twin(kind: &str, options: &str, explanation: &str) {
    let fails = kind.parse::<FindingKind>().unwrap().severity() == Severity::Misuse;
    let buggy =
        run_bug(&format!("--check {options}"), kind).exited(if fails { 125 } else { 0 }).said(explanation);
    assert!(findings(&buggy).iter().any(|it| it["kind"] == kind), "{}", buggy.stderr);
    // Those without an explanation here are routine.
    assert_eq!(
        buggy.stderr.contains(&format!("[{kind}] node0 (bugs-conda ")),
        !explanation.is_empty(),
        "{}",
        buggy.stderr
    );
    let twin = run_bug("--check", &format!("{kind} fixed")).succeeded();
    let is_expected = |it: &Value| {
        it["kind"] == "unsupported" && it["routine"] == true
            || it["kind"] == "no-hooks" && WITH_RAW_QUEUES.contains(&kind)
    };
    assert!(findings(&twin).iter().all(is_expected), "{:?}", findings(&twin));
}

fn has_no_grave_finding(outcome: Outcome) {
    let outcome = outcome.succeeded();
    assert!(
        findings(&outcome).iter().all(|it| it["severity"] == "note" || it["routine"] == true),
        "{}",
        outcome.stderr
    );
}

pub fn add(suite: &mut Suite) {
    for (kind, options, explanation) in BUGS {
        suite.add(Tier::Quick, Stack::Conda, &format!("findings::{kind}"), || {
            bug_and_twin(kind, options, explanation)
        });
    }
    suite.add(Tier::Quick, Stack::Host, "findings::every_kind_has_a_case_and_a_description", || {
        for kind in FindingKind::VARIANTS {
            assert!(BUGS.iter().any(|(it, ..)| it == kind) || ELSEWHERE.contains(kind), "{kind} has no case");
            assert!(
                include_str!("../../docs/findings.md").contains(&format!("| `{kind}` |")),
                "{kind} is not described"
            );
        }
    });
    suite.add(Tier::Quick, Stack::Conda, "findings::a_kind_can_be_allowed", || {
        let allowed = run_bug("--check --allow Buffer-Changed,cq-overflow", "buffer-changed").succeeded();
        assert!(!allowed.stderr.contains("misuse") && findings(&allowed)[0]["allowed"] == true);
        assert!(!run_bug("", "buffer-changed").succeeded().stderr.contains("misuse"));
        run_bug("--allow buffer-change", "").exited(125).said("did you mean `buffer-changed`?");
    });
    suite.add(Tier::Quick, Stack::Conda, "findings::a_stale_key_has_its_age", || {
        run_bug("", "stale-key")
            .succeeded()
            .said("at the target, key 0xb40002 was deregistered ")
            .said("s earlier");
    });
    for stack in [Stack::Host, Stack::Debian13] {
        for (name, program) in [
            ("fi_pingpong", "fi_pingpong -p efa -e rdm -c -I 50"),
            ("perftest", "ib_send_bw -c SRD -x 0 -F -s 4096"),
            ("perftest_latency", "ib_send_lat -c SRD -x 0 -F -s 4096"),
        ] {
            suite.add(
                Tier::quick_if(stack == Stack::Debian13),
                stack,
                &format!("findings::{name}_is_clean"),
                move || {
                    has_no_grave_finding(sandbox::run(
                        stack,
                        &format!("softefa pair --check --require-traffic --report report.json -- {program}"),
                    ));
                },
            );
        }
    }
    for (name, options) in [("libfabric", mpi::LIBFABRIC), ("ucx", mpi::UCX)] {
        suite.add(Tier::Quick, Stack::Conda, &format!("findings::mpi_over_{name}_is_clean"), move || {
            has_no_grave_finding(mpi::each_phase_crosses(
                Stack::Conda,
                "--check",
                options,
                &mpi::PHASES,
                CALLERS,
            ));
        });
    }
}
