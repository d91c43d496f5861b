//! A case is a program to measure, and the place where it prints its figure.

use crate::is_rehearsal;
use crate::sandbox;
use crate::stack::{Stack, conda_prefix};

#[derive(Clone)]
pub struct Case {
    stack: Stack,
    script: String,
    /// At least this many bytes must cross the cards. A peer's case has no cards.
    bytes: u64,
    /// The figure is in this column of the last line that starts with a digit.
    column: usize,
    convert: fn(f64) -> f64,
}

const ON_CARDS: &str = "--quiet --report report.json";

fn iterations(full: u64) -> u64 {
    if is_rehearsal() { full.min(20) } else { full }
}

impl Case {
    /// perftest prints `inf` when it cannot calibrate its clock, as happens under TCG.
    pub fn measure(&self) -> f64 {
        let figure = (0..5).map(|_| self.run()).find(|figure| figure.is_finite());
        figure.unwrap_or_else(|| panic!("no finite figure from {}", self.script))
    }

    fn run(&self) -> f64 {
        let outcome = sandbox::run(self.stack, &self.script).succeeded();
        if self.bytes > 0 {
            let report = outcome.report();
            let pairs = report["traffic"].as_array().unwrap().iter();
            let crossed: u64 = pairs
                .flat_map(|pair| ["send", "read", "write"].map(|it| pair[it]["bytes"].as_u64().unwrap()))
                .sum();
            assert!(
                crossed >= self.bytes,
                "{crossed} of {} bytes crossed the cards: {}",
                self.bytes,
                self.script
            );
        }
        let line =
            outcome.stdout.lines().rfind(|line| line.trim_start().starts_with(|c: char| c.is_ascii_digit()));
        let figure = line.and_then(|line| line.split_whitespace().nth(self.column)?.parse().ok());
        (self.convert)(
            figure.unwrap_or_else(|| panic!("no figure from {}:\n{}", self.script, outcome.stdout)),
        )
    }

    fn new(stack: Stack, script: String, bytes: u64, column: usize) -> Self {
        Self { stack, script, bytes, column, convert: |figure| figure }
    }

    pub fn column(self, column: usize) -> Self {
        Self { column, ..self }
    }

    /// Converts the figure, which must be the microseconds that 1 MiB takes.
    pub fn in_gigabytes_per_second(self) -> Self {
        Self { convert: |microseconds| 1048.576 / microseconds, ..self }
    }

    pub fn thread_only(self) -> Self {
        Self { script: format!("export SOFTEFA_PROGRESS=thread; {}", self.script), ..self }
    }

    /// Runs the same case with the `softefa` that is in this directory of the sandbox.
    pub fn with_command_from(&self, directory: &str) -> Self {
        Self { script: format!("PATH={directory}:$PATH; {}", self.script), ..self.clone() }
    }

    /// Measures the microseconds of one way. `route` is a fabric of the efa provider, or another provider.
    pub fn fi_pingpong(stack: Stack, route: &str, size: u64, count: u64) -> Self {
        let count = iterations(count);
        let options = format!("-e rdm -S {size} -I {count}");
        // conda-forge has the library, and not the program.
        let library = if stack == Stack::Conda {
            format!("export LD_LIBRARY_PATH={}/lib;", conda_prefix())
        } else {
            String::new()
        };
        if route.starts_with("efa") {
            return Self::new(
                stack,
                format!("{library} softefa pair {ON_CARDS} -- fi_pingpong -p efa -f {route} {options}"),
                2 * size * count,
                6,
            );
        }
        Self::new(stack, format!("{library} $SCRIPTS/bench/ping_pong.sh -p {route} {options}"), 0, 6)
    }

    /// Measures what [`Case::fi_pingpong`] does, between two hosts.
    /// `route` is `tcp`, `io_uring` or `fallback`.
    pub fn between_hosts(route: &str, size: u64, count: u64) -> Self {
        let (stack, count) = (Stack::Debian13, iterations(count));
        let filter = sandbox::build(stack, "without_io_uring", "gcc without_io_uring.c");
        let (under, is_ours) = (if route == "fallback" { &filter } else { "" }, route != "tcp");
        let provider = if is_ours { "efa" } else { "tcp" };
        let script = format!(
            "UNDER={under} $SCRIPTS/links/three_hosts.sh \
             $SCRIPTS/bench/between_hosts.sh {provider} -e rdm -S {size} -I {count}"
        );
        Self::new(stack, script, u64::from(is_ours) * 2 * size * count, 6)
    }

    /// Measures the median microseconds of a test of latency.
    pub fn perftest(program: &str, count: u64) -> Self {
        let count = iterations(count);
        Self::new(
            Stack::Debian13,
            format!("softefa pair {ON_CARDS} -- {program} -c SRD -x 0 -F -s 8 -n {count}"),
            8 * count,
            4,
        )
    }

    /// Runs both ends in one guest, over the card or over Soft-RoCE.
    pub fn in_guest(program: &str, size: u64, count: u64, is_ours: bool) -> Self {
        let count = iterations(count);
        let (device, options) = if is_ours { ("efa", "-c SRD -x 0") } else { ("rxe", "-d rxe0 -x 1") };
        let script = format!(
            "softefa vm {ON_CARDS} --share $SCRIPTS -- \
             $SCRIPTS/bench/in_guest.sh {device} {program} {options} -F -s {size} -n {count}"
        );
        Self::new(Stack::Host, script, u64::from(is_ours) * size * count, 4)
    }

    /// Measures the microseconds of each operation. The next column is softefa's own MiB.
    pub fn mpi(operation: &str, ranks: u64, size: u64, count: u64, is_ours: bool) -> Self {
        let (count, program) =
            (iterations(count), sandbox::build(Stack::Conda, "mpi_bench", "OMPI_CC=gcc mpicc mpi_bench.c"));
        let (launcher, route) = if is_ours {
            (
                format!("softefa run {ON_CARDS} --nodes {ranks} --"),
                "--mca pml cm --mca mtl ofi --mca btl self",
            )
        } else {
            (String::new(), "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo")
        };
        let script = format!(
            "{launcher} mpirun -n {ranks} --oversubscribe {route} --mca coll ^han,sm,xhc \
             {program} {operation} {size} {count}"
        );
        Self::new(Stack::Conda, script, u64::from(is_ours) * size * count, 0)
    }

    /// Runs `crowd.c` beside that many idle queue pairs, cards and regions.
    pub fn crowd([qps, cards, regions]: [u64; 3], count: u64) -> Self {
        let program = sandbox::build(
            Stack::Debian13,
            "crowd",
            "gcc -DRDMA_CORE=56 crowd.c scenarios/endpoint.c -libverbs -lefa",
        );
        let count = iterations(count);
        let script =
            format!("softefa run {ON_CARDS} --cards {cards} -- {program} {qps} {cards} {regions} {count}");
        Self::new(Stack::Debian13, script, 16 * count.max(1), 0)
    }

    /// Runs a case of `tests/programs/scale`, in which at least `bytes` cross the cards.
    pub fn scale(options: &str, case: &str, bytes: u64) -> Self {
        let program = sandbox::scale_program(Stack::Conda);
        let script = format!("ulimit -n 1024; softefa run {ON_CARDS} {options} -- {program} {case}");
        Self::new(Stack::Conda, script, bytes, 0)
    }

    /// Runs a case of `tests/programs/scale/costs.c`, with that many peers, QPs, cards or threads.
    pub fn writes(options: &str, case: &str, number: u64, count: u64) -> Self {
        let count = iterations(count);
        Self::scale(
            options,
            &format!("{case} {number} {count}"),
            if case == "full_queue" { 8 } else { 8 * count },
        )
    }

    /// Counts the instructions of an 8-byte write and its completion.
    pub fn instructions(options: &str) -> Self {
        let (program, count) = (sandbox::scale_program(Stack::Conda), iterations(50_000));
        let script = format!("$SCRIPTS/bench/instructions.sh {count} {program} {options}");
        Self::new(Stack::Conda, script, 8 * count, 0)
    }

    /// Measures the mean milliseconds of a command that runs under `launcher`.
    pub fn timed(launcher: &str, command: &str, count: u64) -> Self {
        let count = if is_rehearsal() { 1 } else { count };
        let script = format!("{launcher} $SCRIPTS/bench/timed.sh {count} {command}");
        Self { convert: |microseconds| microseconds / 1000.0, ..Self::new(Stack::Host, script, 0, 0) }
    }
}
