//! These cases run `softefa run --slurm` in jobs of a real Slurm.

use crate::hosts::WITH_AN_INTERFACE;
use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases, findings};

/// Each host has its own TMPDIR, and so its own hub.
const APART: &str = "OWN_SHM=1";
/// Each task prints its host and its card's GID, with no variable but Slurm's.
const WHERE: &str = "/bin/sh -c 'echo $SLURMD_NODENAME $(/bin/cat /sys/class/infiniband/*/ports/1/gids/0)'";

pub fn add(suite: &mut Suite) {
    let cases: &[(_, fn())] = cases![
        an_mpi_job_spans_the_allocation,
        each_task_gets_the_cards_of_its_host,
        check_covers_a_task_on_another_host,
        it_works_from_a_login_host,
    ];
    suite.add_all(Tier::Full, Stack::Slurm, "allocation", cases);
    suite.add(Tier::Quick, Stack::Host, "slurm::it_needs_an_allocation", || {
        sandbox::run(Stack::Host, "softefa run --slurm -- true")
            .exited(125)
            .said("--slurm needs an allocation");
    });
}

fn with_slurm(settings: &str, command: &str) -> Outcome {
    let line = format!("{settings} $SCRIPTS/placement/with_slurm.sh host {command}");
    let outcome = sandbox::run_with(Stack::Slurm, &WITH_AN_INTERFACE, &line);
    assert!(!outcome.stdout.contains("left behind"), "{}", outcome.stdout);
    outcome
}

fn batch(settings: &str, words: &str) -> Outcome {
    with_slurm(settings, &format!("$SCRIPTS/slurm/batch.sh {words}"))
}

fn an_mpi_job_spans_the_allocation() {
    let program = sandbox::build(Stack::Mpich, "mpi_until", "gcc mpi_until.c -lmpi");
    let mpiexec = Stack::Mpich.prefix().unwrap() + "/bin/mpiexec";
    let settings = format!("touch stop; {APART} MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=efa UCX_MEM_EVENTS=no");
    let words = format!(
        "--check --require every-node -- {mpiexec} -localhost 127.0.0.1 -ppn 1 -n 3 /mnt/built/{program}"
    );
    let outcome = batch(&settings, &words).succeeded().printed("round 0");
    for (from, to) in [("host1", "host2"), ("host2", "host3"), ("host3", "host2")] {
        assert!(outcome.bytes(from, to, &["send", "read", "write"]) >= 1 << 20, "from {from} to {to}");
    }
}

/// Returns how many hubs the tasks' cards were on.
fn count_hubs(outcome: Outcome, tasks: usize) -> usize {
    let outcome = outcome.succeeded();
    let (report, mut hubs) = (outcome.report(), Vec::new());
    for (host, gid) in outcome.stdout.lines().map(|line| line.split_once(' ').unwrap()) {
        let card = report["cards"].as_array().unwrap().iter().find(|it| it["node"] == host).unwrap();
        let gids = [card["gid"].as_str().unwrap(), gid].map(|it| it.parse::<std::net::Ipv6Addr>().unwrap());
        assert_eq!(gids[0], gids[1], "a task on {host} has another node's card");
        hubs.push(gids[0].to_bits() >> 16);
    }
    assert_eq!(hubs.len(), tasks, "{}", outcome.stderr);
    hubs.sort();
    hubs.dedup();
    hubs.len()
}

fn each_task_gets_the_cards_of_its_host() {
    for (settings, export, hubs) in [(APART, "ALL", 3), (APART, "NONE", 3), ("", "NONE", 1)] {
        let outcome = batch(settings, &format!("-- srun --export={export} --ntasks-per-node 2 -n6 {WHERE}"));
        assert_eq!(count_hubs(outcome, 6), hubs);
    }
}

fn check_covers_a_task_on_another_host() {
    let (libraries, bugs) = (Stack::Conda.prefix().unwrap(), findings::bugs_program(Stack::Conda));
    let task = format!("/usr/bin/env LD_LIBRARY_PATH={libraries}/lib /mnt/built/{bugs} unmapped_memory");
    batch(APART, &format!("--check -- srun --export=NONE -N1 -n1 -w host3 {task}"))
        .exited(125)
        .said("misuse[unmapped-memory] host3");
}

fn it_works_from_a_login_host() {
    let run =
        format!("salloc -Q -N2 env TMPDIR=/dev/shm softefa run --slurm --report report.json -- srun {WHERE}");
    assert_eq!(count_hubs(with_slurm(APART, &run), 2), 2);
}
