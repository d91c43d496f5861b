//! The benchmark measures each case and its peer in turns, and prints a table of the figures.
//!
//! `make bench` runs it. Words after `--` pick rows, and the word `plot` draws `docs/performance.svg`.
//! As a test it is a rehearsal, which runs each case once and briefly. It reads two variables:
//!
//! - `SOFTEFA_BENCH_ROUNDS` is the number of turns that each case gets, by default 5.
//! - `SOFTEFA_BENCH_BASELINE` is the path of another build of `softefa`. Each row's peer is then the same
//!   case on that build, so the ratios show what a change has done.

mod cases;
mod plot;
mod rows;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../tests/suite/sandbox.rs"]
mod sandbox;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../tests/suite/stack.rs"]
mod stack;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fmt, fs};

use crate::cases::Case;
use crate::rows::Row;

static ROUNDS: LazyLock<usize> = LazyLock::new(|| match env::var("SOFTEFA_BENCH_ROUNDS") {
    Ok(text) => match text.parse() {
        Ok(rounds @ 1..) => rounds,
        _ => panic!("SOFTEFA_BENCH_ROUNDS is `{text}`; give a whole number from 1"),
    },
    Err(_) if is_rehearsal() => 1,
    Err(_) => 5,
});

fn is_rehearsal() -> bool {
    !env::args().any(|argument| argument == "--bench")
}

/// These are one case's figures, from the least to the greatest.
struct Samples(Vec<f64>);

impl Samples {
    /// Measures the cases in turns, so that a drift of the machine touches them all alike.
    fn interleaved<const N: usize>(cases: [&Case; N]) -> [Self; N] {
        let mut all = cases.map(|_| Vec::new());
        for _ in 0..*ROUNDS {
            for (case, figures) in cases.iter().zip(&mut all) {
                figures.push(case.measure());
            }
        }
        all.map(|mut figures| {
            figures.sort_by(f64::total_cmp);
            Self(figures)
        })
    }

    fn median(&self) -> f64 {
        let count = self.0.len();
        f64::midpoint(self.0[(count - 1) / 2], self.0[count / 2])
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = match self.median() {
            100.0.. => 0,
            10.0.. => 1,
            _ => 2,
        };
        write!(f, "{:.digits$} ({:.digits$}–{:.digits$})", self.median(), self.0[0], self.0[self.0.len() - 1])
    }
}

/// Measures a row, and returns its line of the table. The ratio is softefa's median over the peer's.
fn measure(Row { name, unit, ours, peer }: &Row) -> String {
    let Some((peer_name, peer)) = peer else {
        let [ours] = Samples::interleaved([ours]);
        return format!("| {name} | {unit} | {ours} | | |");
    };
    let [ours, peer] = Samples::interleaved([ours, peer]);
    let ratio = ours.median() / peer.median();
    format!("| {name} | {unit} | {ours} | {peer_name} {peer} | {ratio:.2}x |")
}

/// Stages the build that `SOFTEFA_BENCH_BASELINE` names, and returns its directory in the sandbox.
fn baseline() -> Option<&'static str> {
    let variable = env::var_os("SOFTEFA_BENCH_BASELINE")?;
    let program = Path::new(&variable);
    assert!(program.is_file(), "SOFTEFA_BENCH_BASELINE is {program:?}; give the path of a built softefa");
    Some(sandbox::stage_baseline(program))
}

fn main() {
    if is_rehearsal() && stack::are_left_out() {
        return;
    }
    if let Some(reason) = stack::Stack::Conda.missing() {
        assert!(is_rehearsal() && env::var("CI").as_deref() != Ok("true"), "{reason}");
        eprintln!("skipping the benchmarks, which fails under CI=true: {reason}");
        return;
    }
    // A bad value is refused before anything is staged.
    LazyLock::force(&ROUNDS);
    let baseline = baseline();
    let words: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));

    println!("| Case | Unit | softefa | Peer | Ratio |\n|---|---|---|---|---|");
    for mut row in rows::all().into_iter().filter(|row| is_chosen(&row.name)) {
        if let Some(directory) = baseline {
            row.peer = Some(("baseline", row.ours.with_command_from(directory)));
        }
        println!("{}", measure(&row));
    }
    if is_rehearsal() {
        if is_chosen("plot") {
            plot::by_size().unwrap();
        }
    } else if words.iter().any(|word| word == "plot") {
        let picture = plot::by_size().unwrap();
        fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.svg"), picture).unwrap();
    }
    sandbox::clean_up();
}
