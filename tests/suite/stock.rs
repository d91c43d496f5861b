//! Stock programs must have no failing finding under `--check`, alone and with `--chaos`.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases, mpi};

/// These make MPICH and MVAPICH use libfabric, even between ranks that they take to be on one host.
const OVER_LIBFABRIC: &str = "env MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1";
/// [`ucx_hides_a_shrinking_heap`] shows why UCX's hooks are off.
const MPIEXEC: &str = "UCX_MEM_EVENTS=no mpiexec";
/// A rank that ends does not wait for its injected messages, so its peer hangs if the last one is lost.
const NO_INJECT: &str = "MPIR_CVAR_CH4_OFI_ENABLE_INJECT=0";

/// Each row has one of OSU's benchmarks, and its number of ranks.
const OSU: [(&str, u32); 8] = [
    ("pt2pt/osu_latency", 2),
    ("pt2pt/osu_bw", 2),
    ("pt2pt/osu_bibw", 2),
    ("collective/osu_allreduce", 3),
    ("collective/osu_alltoall", 3),
    ("collective/osu_bcast", 3),
    ("collective/osu_reduce_scatter", 3),
    ("collective/osu_iallgather", 3),
];
const OSU_LARGEST: u64 = 1 << 20;

/// Each row has the operation, the rest of the program's name, its options, and the size.
const PERFTEST: [(&str, &str, &str, u64); 6] = [
    ("send", "bw", "-Q 1", 4096),
    ("send", "lat", "", 4096),
    ("read", "bw", "", 65536),
    ("read", "lat", "", 8),
    ("write", "bw", "", 65536),
    ("write", "lat", "-I 0", 8),
];
const ITERATIONS: u64 = 200;

/// A case runs without faults, or under `--chaos` with a seed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Network {
    Perfect,
    Chaos(u32),
}

impl Network {
    fn all() -> impl Iterator<Item = Self> {
        [Self::Perfect].into_iter().chain((1..=5).map(Self::Chaos))
    }

    fn options(self) -> String {
        match self {
            Self::Perfect => "--check --timeout 120 --report report.json".into(),
            Self::Chaos(seed) => format!("--check --timeout 120 --report report.json --chaos --seed {seed}"),
        }
    }

    /// Returns the command that starts ranks under MPICH or MVAPICH.
    fn mpiexec(self) -> String {
        format!("{OVER_LIBFABRIC} {} {MPIEXEC}", if self == Self::Perfect { "" } else { NO_INJECT })
    }

    fn case(self, name: &str) -> String {
        match self {
            Self::Perfect => format!("stock::{name}::alone"),
            Self::Chaos(seed) => format!("stock::{name}::chaos::{seed}"),
        }
    }

    fn run(self, stack: Stack, script: &str) -> Outcome {
        let outcome = is_clean(sandbox::run(stack, script));
        assert_eq!(outcome.total("retrans_pkts") > 0, self != Self::Perfect);
        outcome
    }
}

/// Asserts that the run has succeeded, with no misuse and no error that its program did not expect.
pub fn is_clean(outcome: Outcome) -> Outcome {
    let outcome = outcome.succeeded();
    for finding in outcome.report()["findings"].as_array().unwrap() {
        let is_expected = finding["severity"] == "error" && finding["routine"] == true;
        assert!(is_expected || finding["severity"] == "note", "{finding}\n{}", outcome.stderr);
    }
    outcome
}

/// Returns the bytes that went from one node's memory to another's. A large message is read by its receiver.
fn moved(outcome: &Outcome, from: u32, to: u32) -> u64 {
    let (from, to) = (format!("node{from}"), format!("node{to}"));
    outcome.bytes(&from, &to, &["send", "write"]) + outcome.bytes(&to, &from, &["read"])
}

/// Asserts that each node but the first has received that many bytes from the others.
fn each_received(outcome: &Outcome, nodes: u32, bytes: u64) {
    for to in 1..nodes {
        let received: u64 = (0..nodes).filter(|&from| from != to).map(|from| moved(outcome, from, to)).sum();
        assert!(received >= bytes, "node{to} received {received} of {bytes} bytes");
    }
}

fn add_ping_pong(suite: &mut Suite, network: Network) {
    for (stack, name, endpoint, size) in [
        (Stack::Host, "efa", "", 65536),
        (Stack::Debian13, "efa", "-f efa", 65536),
        (Stack::Debian13, "efa-direct", "-f efa-direct", 4096),
        (Stack::Conda, "efa-direct", "-f efa-direct", 4096),
    ] {
        let tier = Tier::quick_if(network == Network::Chaos(1));
        suite.add(tier, stack, &network.case(&format!("fi_pingpong::{name}")), move || {
            let libraries = stack.prefix().map_or(String::new(), |it| format!("LD_LIBRARY_PATH={it}/lib"));
            let script = format!(
                "{libraries} softefa pair {} -- \
                 fi_pingpong -p efa -e rdm {endpoint} -c -S {size} -I {ITERATIONS}",
                network.options()
            );
            each_received(&network.run(stack, &script), 2, size * ITERATIONS);
        });
    }
}

fn add_perftest(suite: &mut Suite, network: Network) {
    for (operation, kind, options, size) in PERFTEST {
        // Debian 12's perftest can only send.
        let stacks: &[_] =
            if operation == "send" { &[Stack::Host, Stack::Debian13] } else { &[Stack::Debian13] };
        for &stack in stacks {
            let program = format!("ib_{operation}_{kind}");
            let tier = Tier::quick_if(network == Network::Chaos(1) && stack == Stack::Debian13);
            suite.add(tier, stack, &network.case(&program), move || {
                let script = format!(
                    "softefa pair {} -- {program} -c SRD -x 0 -F -s {size} -n {ITERATIONS} {options}",
                    network.options()
                );
                assert_eq!(
                    network.run(stack, &script).bytes("node1", "node0", &[operation]),
                    size * ITERATIONS
                );
            });
        }
    }
}

/// Returns a script that runs one of OSU's benchmarks on the stack's MPI, with a node for each rank.
fn osu(stack: Stack, network: Network, benchmark: &str, ranks: u32, arguments: &str) -> String {
    let benchmarks = stack::directory().join("mvapich/libexec/osu-micro-benchmarks/mpi");
    format!(
        "$SCRIPTS/stock/osu.sh {} {} softefa run --nodes {ranks} {} -- \
         {} -n {ranks} ./osu {arguments}",
        stack.prefix().unwrap(),
        benchmarks.join(benchmark).display(),
        network.options(),
        network.mpiexec()
    )
}

fn add_osu(suite: &mut Suite, stack: Stack, network: Network) {
    for (benchmark, ranks) in OSU {
        let name = benchmark.split_once('/').unwrap().1;
        let quick = if stack == Stack::Mpich { "osu_allreduce" } else { "osu_bibw" };
        suite.add(
            Tier::quick_if(name == quick && network == Network::Chaos(1)),
            stack,
            &network.case(name),
            move || {
                let window = if name.ends_with("bw") { "-W 4" } else { "" };
                let arguments = format!("-c -u 1 -m 4:{OSU_LARGEST}:4 -i 2 -x 1 {window}");
                let outcome = network.run(stack, &osu(stack, network, benchmark, ranks, &arguments));
                let largest =
                    outcome.stdout.lines().find(|line| line.starts_with(&format!("{OSU_LARGEST} ")));
                assert!(largest.is_some_and(|line| line.ends_with("Pass")), "{}", outcome.stdout);
                assert!(!outcome.stdout.contains("Fail"), "{}", outcome.stdout);
                each_received(&outcome, ranks, OSU_LARGEST);
            },
        );
    }
}

fn build_mpi(stack: Stack, name: &str) -> String {
    sandbox::build(stack, name, &format!("OMPI_CC=gcc MPICH_CC=gcc mpicc {name}.c"))
}

fn add_phases(suite: &mut Suite, network: Network) {
    const NODES: u32 = 2;
    let open_mpi = |options| format!("mpirun --oversubscribe {options}");
    for (stack, route, launcher, phases) in [
        (Stack::Host, "libfabric", open_mpi(mpi::LIBFABRIC_IN_OPEN_MPI_4), &mpi::PHASES[..]),
        (Stack::Debian13, "libfabric", open_mpi(mpi::LIBFABRIC), &mpi::PHASES[..3]),
        (Stack::Debian13, "libfabric_btl", open_mpi(mpi::LIBFABRIC_AS_BTL), &mpi::PHASES),
        (Stack::Conda, "libfabric", open_mpi(mpi::LIBFABRIC), &mpi::PHASES),
        (Stack::Conda, "ucx", open_mpi(mpi::UCX), &mpi::PHASES),
        (Stack::Mpich, "libfabric", network.mpiexec(), &mpi::PHASES),
        (Stack::Mvapich, "libfabric", network.mpiexec(), &mpi::PHASES),
    ] {
        suite.add(Tier::Full, stack, &network.case(&format!("mpi_phases::{route}")), move || {
            let script = format!(
                "softefa run --nodes {NODES} {} -- {launcher} -n {NODES} {} {NODES} {}",
                network.options(),
                build_mpi(stack, "mpi_phases"),
                phases.join(",")
            );
            let outcome = network.run(stack, &script);
            mpi::each_phase_was_received(&outcome, phases);
            each_received(&outcome, NODES, 16 << 20);
        });
    }
}

/// libfabric gives a buffer back when the peer says that it has the message, which is before a lost ACK is
/// repeated.
fn a_buffer_is_reused(stack: Stack, check: &str, argument: &str) {
    let script = format!(
        "softefa run --nodes 2 {check} --fault loss=10%,from=node1 --seed 1 --report report.json -- \
         {OVER_LIBFABRIC} {NO_INJECT} {MPIEXEC} -n 2 {} {argument}",
        build_mpi(stack, "mpi_reuse")
    );
    let outcome = is_clean(sandbox::run(stack, &script));
    assert_eq!(outcome.stdout, "0 bytes were wrong\n");
    assert!(outcome.total("retrans_pkts") > 0);
    each_received(&outcome, 2, 200 * 65536);
}

/// libfabric's direct data path seldom writes the consumer index.
fn the_cq_wraps(stack: Stack) {
    let network = Network::Perfect;
    let script = osu(stack, network, "pt2pt/osu_latency", 2, "-m 8:8 -i 20000");
    assert!(network.run(stack, &script).total("recv_wrs") > 2 * 20000);
}

/// MPICH loads UCX even when it runs over libfabric, and libfabric's cache of MRs then misses a `brk`.
fn ucx_hides_a_shrinking_heap() {
    let program = build_mpi(Stack::Mpich, "mpi_reuse");
    let script = format!("softefa run --nodes 2 --check -- {OVER_LIBFABRIC} mpiexec -n 2 {program} free");
    sandbox::run(Stack::Mpich, &script).exited(125).said("misuse[unmapped-memory]");
}

/// A guest's kernel pins pages as on EC2, so there the stale MR sends an earlier message.
fn the_stale_mr_sends_wrong_bytes_in_a_guest() {
    let (program, prefix) = (build_mpi(Stack::Mpich, "mpi_reuse"), Stack::Mpich.prefix().unwrap());
    let script = format!(
        "softefa vm --require-traffic --share /mnt/built --share {prefix} --share $SCRIPTS -- \
         {OVER_LIBFABRIC} $SCRIPTS/stock/with_and_without_ucx_hooks.sh \
         {prefix}/bin/mpiexec -n 2 /mnt/built/{program} free"
    );
    let outcome = sandbox::run(Stack::Mpich, &script).succeeded();
    let wrong = outcome.stdout.lines().filter_map(|line| line.strip_suffix(" bytes were wrong"));
    assert_eq!(wrong.map(|bytes| bytes != "0").collect::<Vec<_>>(), [true, false], "{}", outcome.stdout);
}

pub fn add(suite: &mut Suite) {
    for network in Network::all() {
        add_ping_pong(suite, network);
        add_perftest(suite, network);
        add_phases(suite, network);
        add_osu(suite, Stack::Mpich, network);
        add_osu(suite, Stack::Mvapich, network);
    }
    for stack in [Stack::Mpich, Stack::Mvapich] {
        for (check, suffix) in [("--check", ""), ("", "::unchecked")] {
            for argument in ["change", "unmap", "free"] {
                let name = format!("stock::mpi_reuse::{argument}{suffix}");
                suite.add(Tier::quick_if(stack == Stack::Mpich), stack, &name, move || {
                    a_buffer_is_reused(stack, check, argument)
                });
            }
        }
        let tier = Tier::quick_if(stack == Stack::Mvapich);
        suite.add(tier, stack, "stock::osu_latency::wraps_the_cq", move || the_cq_wraps(stack));
    }
    suite.add_all(Tier::Quick, Stack::Mpich, "stock", cases![ucx_hides_a_shrinking_heap]);
    suite.add_all(Tier::Full, Stack::Mpich, "stock", cases![the_stale_mr_sends_wrong_bytes_in_a_guest]);
}
