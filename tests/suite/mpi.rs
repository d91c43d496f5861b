//! These cases run an MPI program that checks its data, and the cards' counters must show each phase.

use crate::sandbox::{self, CALLERS, Outcome, Progress, THREAD};
use crate::stack::Stack;
use crate::{Suite, Tier};

/// Open MPI sees one host, so each of its shortcuts within a host is switched off.
pub const LIBFABRIC: &str = "--mca pml cm --mca mtl ofi --mca btl self,ofi --mca osc rdma";
/// Open MPI 4 has a one-sided component that works over any transport.
pub const LIBFABRIC_IN_OPEN_MPI_4: &str = "--mca pml cm --mca mtl ofi --mca btl self --mca osc pt2pt";
pub const UCX: &str = "--mca pml ucx --mca osc ucx --mca btl self \
    --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=srd,self";
/// Debian 13's Open MPI makes no window beside `pml cm`, over any network. This route has all phases.
pub const LIBFABRIC_AS_BTL: &str = "--mca pml ob1 --mca btl self,ofi --mca btl_ofi_mode 2 --mca osc rdma";
pub const TWO_SIDED: &str = "--mca pml cm --mca mtl ofi";
pub const PHASES: [&str; 4] = ["point-to-point", "allreduce", "alltoall", "one-sided"];

pub fn add(suite: &mut Suite) {
    let cases = [
        (Stack::Host, "libfabric", LIBFABRIC_IN_OPEN_MPI_4, &PHASES[..]),
        (Stack::Debian13, "libfabric", LIBFABRIC, &PHASES[..3]),
        (Stack::Debian13, "libfabric_btl", LIBFABRIC_AS_BTL, &PHASES),
        (Stack::Conda, "libfabric", LIBFABRIC, &PHASES),
        (Stack::Conda, "ucx", UCX, &PHASES),
    ];
    for (stack, route, options, phases) in cases {
        for progress in [CALLERS, THREAD] {
            let tier = Tier::quick_if(progress == CALLERS && stack != Stack::Debian13);
            let name = format!("mpi::{route}{}", progress.suffix);
            suite.add(tier, stack, &name, move || {
                each_phase_crosses(stack, "", options, phases, progress);
            });
        }
    }
}

pub fn each_phase_crosses(
    stack: Stack,
    faults: &str,
    options: &str,
    wanted: &[&str],
    progress: Progress,
) -> Outcome {
    let program = sandbox::build(stack, "mpi_phases", "OMPI_CC=gcc mpicc mpi_phases.c");
    let script = format!(
        "{} softefa run {faults} --nodes 4 --require-traffic --report report.json -- \
         mpirun -n 8 --oversubscribe {options} {program} 4 {}",
        progress.script,
        wanted.join(",")
    );
    let outcome = sandbox::run(stack, &script).succeeded();
    each_phase_was_received(&outcome, wanted);
    for from in 0..4 {
        for to in (0..4).filter(|&to| to != from) {
            let (from, to) = (format!("node{from}"), format!("node{to}"));
            assert!(
                outcome.bytes(&from, &to, &["send", "read", "write"]) > 0,
                "nothing went from {from} to {to}"
            );
        }
    }
    outcome
}

/// Asserts that the cards received at least the bytes that each phase needed to move between nodes.
pub fn each_phase_was_received(outcome: &Outcome, wanted: &[&str]) {
    let phases: Vec<Vec<_>> = outcome
        .stdout
        .lines()
        .filter_map(|line| Some(line.strip_prefix("phase ")?.split(' ').collect()))
        .collect();
    assert_eq!(phases.iter().map(|phase| phase[0]).collect::<Vec<_>>(), wanted);
    for phase in &phases {
        let [needed, received] = [1, 2].map(|column| phase[column].parse::<u64>().unwrap());
        assert!(received >= needed, "{}: the cards received {received} of {needed} bytes", phase[0]);
    }
}
