//! Each case beside its peer, in turns. `make bench` runs it; a word after `--` picks rows, and
//! `plot` draws `docs/performance.svg`. As a test it runs each case once, briefly, and judges nothing.

mod cases;
mod plot;
mod rows;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../tests/suite/sandbox.rs"]
mod sandbox;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../tests/suite/stack.rs"]
mod stack;

use std::fmt;

use crate::cases::Case;
use crate::rows::{Row, Target};

const ROUNDS: usize = 5;

fn is_rehearsal() -> bool {
    !std::env::args().any(|argument| argument == "--bench")
}

/// Sorted.
struct Samples(Vec<f64>);

impl Samples {
    fn interleaved(cases: &[&Case]) -> Vec<Self> {
        let mut all: Vec<_> = cases.iter().map(|_| Self(Vec::new())).collect();
        for _ in 0..if is_rehearsal() { 1 } else { ROUNDS } {
            cases.iter().zip(&mut all).for_each(|(case, samples)| samples.0.push(case.measure()));
        }
        all.iter_mut().for_each(|samples| samples.0.sort_by(f64::total_cmp));
        all
    }

    fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = (2.0 - self.median().log10().floor()).clamp(0.0, 2.0) as usize;
        write!(f, "{:.digits$} ({:.digits$}–{:.digits$})", self.median(), self.0[0], self.0[self.0.len() - 1])
    }
}

fn judge(Row { name, unit, ours, peer, target }: &Row) -> String {
    let samples = Samples::interleaved(
        &[ours].into_iter().chain(peer.as_ref().map(|(_, case)| case)).collect::<Vec<_>>(),
    );
    let figure = samples[0].median() / samples.get(1).map_or(1.0, Samples::median);
    let (times, peer) =
        peer.as_ref().map_or(("", String::new()), |(name, _)| ("x", format!("{name} {}", samples[1])));
    let (is_met, target) = match *target {
        Target::AtMost(bound) => (figure <= bound, format!("≤ {bound}{times}")),
        Target::AtLeast(bound) => (figure >= bound, format!("≥ {bound}{times}")),
        Target::None => return format!("| {name} | {unit} | {} | {peer} | | {figure:.2}x |", samples[0]),
    };
    let verdict = if is_rehearsal() {
        ""
    } else if is_met {
        "met"
    } else {
        "**not met**"
    };
    let ratio = if peer.is_empty() { String::new() } else { format!("{figure:.2}x, ") };
    format!("| {name} | {unit} | {} | {peer} | {target} | {ratio}{verdict} |", samples[0])
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    if let Some(reason) = stack::Stack::Conda.missing() {
        assert!(is_rehearsal() && std::env::var("CI").as_deref() != Ok("true"), "{reason}");
        return eprintln!("skipping the benchmarks, which fails under CI=true: {reason}");
    }
    println!("| Case | Unit | softefa | Peer | Target | Result |\n|---|---|---|---|---|---|");
    rows::all().iter().filter(|row| is_chosen(&row.name)).for_each(|row| println!("{}", judge(row)));
    if is_chosen("plot") {
        let picture = plot::by_size().unwrap();
        if words.iter().any(|word| word == "plot") {
            std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.svg"), picture).unwrap();
        }
    }
    sandbox::clean_up();
}
