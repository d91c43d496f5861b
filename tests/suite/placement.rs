//! These cases test that each rank has the name and the card of the node that its launcher chose.

use crate::hosts::WITH_AN_INTERFACE;
use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases};

/// Each row has a command for a run of four nodes, and the number of each rank's node.
type Table = [(&'static str, &'static str)];

const RUN: &str = "softefa run --nodes 4 --timeout 300 --report report.json --";

const OPEN_MPI: &Table = &[
    ("mpirun --oversubscribe -n 5 $WHERE", "01230"),
    ("mpirun --host node0:1,node2:2 $WHERE", "022"),
    ("mpirun --host node3:2 $WHERE", "33"),
    ("mpirun --map-by node --host node0:2 -n 2 $WHERE", "00"),
    ("mpirun --host node0:2,node1:2 -n 2 $WHERE", "00"),
    ("mpirun --host localhost:2 $WHERE", "01"),
    ("mpirun --host node0,node2 -x SOFTEFA_NODE -x SOFTEFA_NODES $WHERE", "02"),
];

const HYDRA: &Table = &[
    ("mpiexec -n 5 $WHERE", "01230"),
    ("mpiexec -n 2 $WHERE -hosts node0", "01"),
    ("mpiexec -hosts node0,node1,node2,node3 -n 4 $WHERE", "0123"),
    ("env mpiexec -hosts node3,node0 -ppn 2 -n 4 $WHERE", "3300"),
    ("mpiexec -hosts node2 -n 3 $WHERE", "222"),
    ("mpiexec -hosts node0 -n 2 $WHERE", "00"),
    ("mpiexec -machinefile hosts -n 2 $WHERE", "00"),
    ("mpiexec -genvnone -hosts node2,node1 -n 2 $WHERE", "21"),
    ("ssh node1 mpiexec -n 2 $WHERE", "11"),
    ("ssh node1 mpiexec -hosts node3,node1,node0 -n 3 $WHERE", "310"),
    ("softefa run --node node2 -- mpiexec -hosts node1,node2 -n 2 $WHERE", "12"),
    ("mpiexec -hosts node1,node2 -n 2 softefa run -q --node node0 -- $WHERE", "00"),
    ("mpiexec -hosts node1,node2 -n 2 env SOFTEFA_NODE=node3 $WHERE", "33"),
    ("mpiexec -hosts node1 -n 1 ssh -n node0 $WHERE", "0"),
];

const HYDRA_WITHOUT_SSH: &Table =
    &[("env mpiexec -launcher fork -hosts node2,node0,node1 -n 3 $WHERE", "201")];

const TORCHRUN: &Table = &[
    ("torchrun --nproc-per-node 3 --no-python $WHERE", "012"),
    ("ssh node2 torchrun --nproc-per-node 2 --no-python $WHERE", "22"),
    ("$SCRIPTS/placement/two_torchruns.sh", "0011"),
    ("$SCRIPTS/placement/two_torchruns.sh node3 node0", "3300"),
];

/// `$MPICH` and `$IMPI` are those MPIs' launchers, and `$HALF` is one of a job's two torchruns.
const SLURM: &Table = &[
    ("srun -N2 --ntasks-per-node 2 -w node2,node3 $WHERE", "2233"),
    ("srun -n3 -w node1 $WHERE", "111"),
    ("ssh node1 srun -N2 -w node0,node3 $WHERE", "03"),
    ("srun -w node2 ssh node1 $WHERE", "1"),
    ("srun -w node2 softefa run -q --node node3 -- $WHERE", "3"),
    ("srun -w node2 env SOFTEFA_NODE=node1 $WHERE", "1"),
    ("srun -w node2 $MPICH -launcher ssh -hosts node1,node2,node3 -n 3 $WHERE", "123"),
    ("salloc -N2 -w node1,node3 $MPICH -n 2 -ppn 1 $WHERE", "13"),
    ("sh -c \"sbatch -QW -o log -N2 -w node1,node3 --wrap '$MPICH -n 2 -ppn 1 $WHERE' && cat log\"", "13"),
    ("sh -c \"sbatch -QW -o log -N2 -w node1,node3 --wrap '$IMPI -n 2 -ppn 1 $WHERE' && cat log\"", "13"),
    ("srun -N2 -w node1,node2 sh -c \"$HALF\"", "1122"),
];

const SLURM_WITH_OTHER_NAMES: &Table = &[
    ("srun -N2 --ntasks-per-node 2 -w other2,other3 $WHERE", "0011"),
    ("srun -n3 -w other1 $WHERE", "012"),
    ("srun -n2 -w other1 sh -c \"$HALF\"", "0011"),
];

/// These stand for the launchers that only the whole matrix has.
const VARIABLES: &Table = &[
    ("env SLURMD_NODENAME=node2 SLURM_PROCID=0 $WHERE", "2"),
    ("env SLURMD_NODENAME=node2 SLURM_PROCID=0 SOFTEFA_NODE=node3 $WHERE", "3"),
    ("env SLURMD_NODENAME=node2 ssh node1 $WHERE", "1"),
    ("env SLURMD_NODENAME=other SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 SLURM_PROCID=0 $WHERE", "1"),
    ("env RANK=0 GROUP_RANK=3 LOCAL_WORLD_SIZE=2 WORLD_SIZE=8 $WHERE", "3"),
    ("env RANK=0 GROUP_RANK=3 LOCAL_WORLD_SIZE=2 WORLD_SIZE=8 PMI_RANK=1 $WHERE", "1"),
];

pub fn add(suite: &mut Suite) {
    for (tier, stack, name, table) in [
        (Tier::Quick, Stack::Host, "variables", VARIABLES),
        (Tier::Quick, Stack::Host, "open_mpi", OPEN_MPI),
        (Tier::Full, Stack::Debian13, "open_mpi", OPEN_MPI),
        (Tier::Full, Stack::Conda, "open_mpi", OPEN_MPI),
        (Tier::Quick, Stack::Mpich, "hydra", HYDRA),
        (Tier::Full, Stack::Mvapich, "hydra", HYDRA),
        (Tier::Full, Stack::Impi, "hydra", HYDRA),
        (Tier::Quick, Stack::Mpich, "hydra_without_ssh", HYDRA_WITHOUT_SSH),
        (Tier::Full, Stack::Mvapich, "hydra_without_ssh", HYDRA_WITHOUT_SSH),
        (Tier::Full, Stack::Torch, "torchrun", TORCHRUN),
    ] {
        suite.add(tier, stack, &format!("placement::{name}"), move || check_table(stack, "", table));
    }
    for (name, prefix, table) in [("srun", "node", SLURM), ("other_names", "other", SLURM_WITH_OTHER_NAMES)] {
        let slurm = format!("$SCRIPTS/placement/with_slurm.sh {prefix}");
        suite.add(Tier::Full, Stack::Slurm, &format!("placement::{name}"), move || {
            check_table(Stack::Slurm, &slurm, table)
        });
    }
    suite.add_all(Tier::Full, Stack::Slurm, "placement", cases![a_step_around_the_run_chooses_nothing]);
    suite.add_all(Tier::Quick, Stack::Host, "placement", cases![name_and_card_move_together]);
    for (tier, stack) in [(Tier::Quick, Stack::Debian13), (Tier::Full, Stack::Conda)] {
        suite
            .add(tier, stack, "placement::loopback_alone", move || open_mpi_5_is_told_what_is_missing(stack));
    }
    for stack in [Stack::Mpich, Stack::Mvapich, Stack::Impi] {
        suite.add(Tier::quick_if(stack == Stack::Mpich), stack, "placement::traffic", move || {
            traffic_is_between_the_chosen_nodes(stack)
        });
    }
}

/// Runs a line of bash with the variables that the tables use.
fn run(stack: Stack, line: &str) -> Outcome {
    let prefix = |stack: Stack| stack.prefix().unwrap();
    let script = format!(
        "export SHELL=/bin/bash I_MPI_PERHOST=1 WHERE=$SCRIPTS/placement/where.sh
         MPICH={}/bin/mpiexec IMPI={}/bin/mpiexec
         HALF='{}/bin/torchrun --nnodes 2 --node-rank $SLURM_PROCID --nproc-per-node 2 --no-python $WHERE'
         mkdir bin; ln -s /bin/true bin/node; PATH=$PATH:$PWD/bin
         printf 'node0:2\\nnode1:2\\n' >hosts
         {line}",
        prefix(Stack::Mpich),
        prefix(Stack::Impi),
        prefix(Stack::Torch),
    );
    // Open MPI 5 and Slurm do not start on loopback alone.
    let needs_interface = stack == Stack::Slurm || stack::ALL.contains(&stack);
    sandbox::run_with(stack, if needs_interface { &WITH_AN_INTERFACE } else { &[] }, &script)
}

fn check_table(stack: Stack, wrapper: &str, table: &Table) {
    for (command, expected) in table {
        assert_eq!(nodes_of_ranks(run(stack, &format!("{wrapper} {RUN} {command}"))), *expected, "{command}");
    }
}

/// Reads the lines of `where.sh`, and checks that each card is that of the node which the line names.
fn nodes_of_ranks(outcome: Outcome) -> String {
    let outcome = outcome.succeeded();
    let report = outcome.report();
    let mut lines: Vec<Vec<_>> = outcome.stdout.lines().map(|line| line.split(' ').collect()).collect();
    lines.sort();
    let node_of = |(rank, line): (usize, &Vec<&str>)| {
        assert_eq!(line[0], rank.to_string(), "{}", outcome.stdout);
        let card = report["cards"].as_array().unwrap().iter().find(|card| card["node"] == line[1]).unwrap();
        let gids =
            [card["gid"].as_str().unwrap(), line[2]].map(|it| it.parse::<std::net::Ipv6Addr>().unwrap());
        assert_eq!(gids[0], gids[1], "rank {rank} has the name {} and another node's card", line[1]);
        line[1].trim_start_matches("node").to_owned()
    };
    lines.iter().enumerate().map(node_of).collect()
}

/// The cluster on which softefa itself runs may have hosts with the same names as its nodes.
fn a_step_around_the_run_chooses_nothing() {
    let slurm = "$SCRIPTS/placement/with_slurm.sh node srun -w node3";
    let outcome = run(Stack::Slurm, &format!("{slurm} {RUN} $MPICH -launcher fork -n 3 $WHERE"));
    assert_eq!(nodes_of_ranks(outcome), "012");
}

fn name_and_card_move_together() {
    let program = sandbox::build(Stack::Host, "moves", "gcc moves.c -libverbs");
    assert_eq!(nodes_of_ranks(run(Stack::Host, &format!("{RUN} {program}"))), "12203");
}

fn open_mpi_5_is_told_what_is_missing(stack: Stack) {
    const MISSING: &str = "this machine has no other interface";
    let command = format!("{RUN} sh -c 'mpirun --host node0,node1 true'");
    let alone = sandbox::run(stack, &format!("SHELL=/bin/bash {command}")).said(MISSING);
    assert_ne!(alone.status, 0);
    let without_hosts = sandbox::run(stack, &format!("{RUN} mpirun --oversubscribe -n 2 true"));
    for outcome in [run(stack, &command), without_hosts] {
        assert!(!outcome.succeeded().stderr.contains(MISSING));
    }
}

fn traffic_is_between_the_chosen_nodes(stack: Stack) {
    // Intel's package has no headers, but it has MPICH's ABI.
    let headers = if stack == Stack::Impi { Stack::Mpich } else { stack }.prefix().unwrap();
    let program = sandbox::build(stack, "mpi_hosts", &format!("gcc -I{headers}/include mpi_hosts.c -lmpi"));
    let settings = "MPIR_CVAR_CH4_NETMOD=ofi MVP_CH4_NETMOD=ofi FI_PROVIDER=efa";
    let command = format!("{settings} {RUN} mpiexec -hosts node3,node1 -ppn 2 -n 4 {program} | sort");
    let outcome = run(stack, &command).succeeded();
    assert_eq!(
        outcome.stdout,
        "0 on node3: 1 of 6\n1 on node3: 1 of 6\n2 on node1: 5 of 6\n3 on node1: 5 of 6\n"
    );
    assert!(outcome.bytes("node3", "node1", &["send"]) > 0 && outcome.bytes("node1", "node3", &["send"]) > 0);
}
