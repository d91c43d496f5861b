//! The suite runs stock programs, and C programs of our own, against the built command.
//!
//! `make test` runs at least one case of each kind, and `make test-full` the whole matrix. After
//! `make setup`, `cargo test --release --test suite -- PATTERN` runs the matching cases.
//!
//! A case's assertions are here, with its commands if they fit on a line or two. Anything longer is a
//! file in `tests/scripts`, where shellcheck reads it.

mod alarms;
mod arm64;
mod command;
mod conformance;
mod containers;
mod demands;
mod doctor;
mod driver;
mod explanations;
mod explore;
mod faults;
mod findings;
mod gpus;
mod guest;
mod hangs;
mod hooks;
mod hosts;
mod install;
mod instances;
mod kubernetes;
mod launcher;
mod libfabric;
mod lifetimes;
mod links;
mod metrics;
mod ml;
mod mounts;
mod mpi;
mod panics;
mod perftest;
mod placement;
mod python;
mod pyverbs;
mod released;
mod sandbox;
mod scale;
mod scenarios;
mod seeing;
mod serve;
mod slurm;
mod stack;
mod stock;
mod strictness;
mod survival;
mod systems;
mod transparency;
mod tutorial;

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::stack::Stack;

/// Pairs each function with its name, for [`Suite::add_all`].
macro_rules! cases {
    ($($case:ident),* $(,)?) => { &[$((stringify!($case), $case)),*] };
}
use cases;

/// A quick case is in every run of the suite, and a full one only in the whole matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tier {
    Quick,
    Full,
}

impl Tier {
    fn quick_if(condition: bool) -> Self {
        if condition { Self::Quick } else { Self::Full }
    }
}

/// A machine may lack these stacks, except under `CI=true`.
const OPTIONAL: [Stack; 5] = [Stack::Conda, Stack::Mpich, Stack::Mvapich, Stack::Ml, Stack::Docker];

struct Suite {
    tier: Tier,
    trials: Vec<Trial>,
}

impl Suite {
    fn add(&mut self, tier: Tier, stack: Stack, name: &str, case: impl FnOnce() + Send + 'static) {
        if tier == Tier::Full && self.tier == Tier::Quick {
            return;
        }
        let missing = stack.missing();
        let may_skip = OPTIONAL.contains(&stack) && env::var("CI").as_deref() != Ok("true");
        let trial = Trial::test(format!("{stack}::{name}"), move || match missing {
            Some(reason) => Err(reason.into()),
            None => {
                case();
                Ok(())
            }
        });
        self.trials.push(trial.with_ignored_flag(missing.is_some() && may_skip));
    }

    fn add_all(&mut self, tier: Tier, stack: Stack, group: &str, cases: &[(&str, fn())]) {
        for &(name, case) in cases {
            self.add(tier, stack, &format!("{group}::{name}"), case);
        }
    }
}

fn main() -> ExitCode {
    // One case needs a Rust program that resolves a path.
    if let [_, option, path] = &env::args().collect::<Vec<_>>()[..]
        && option == "--canonicalize"
    {
        println!("{}", std::fs::canonicalize(path).unwrap().display());
        return ExitCode::SUCCESS;
    }
    if stack::are_left_out() {
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    let whole_matrix = arguments.filter.is_some() || env::var("SOFTEFA_TEST_MATRIX").as_deref() == Ok("full");
    let mut suite = Suite { tier: if whole_matrix { Tier::Full } else { Tier::Quick }, trials: Vec::new() };
    for add in [
        command::add,
        serve::add,
        doctor::add,
        hosts::add,
        containers::add,
        scenarios::add,
        pyverbs::add,
        libfabric::add,
        perftest::add,
        mpi::add,
        faults::add,
        explore::add,
        findings::add,
        alarms::add,
        stock::add,
        placement::add,
        explanations::add,
        hangs::add,
        demands::add,
        seeing::add,
        instances::add,
        strictness::add,
        systems::add,
        conformance::add,
        gpus::add,
        ml::add,
        links::add,
        metrics::add,
        mounts::add,
        slurm::add,
        kubernetes::add,
        survival::add,
        scale::add,
        transparency::add,
        lifetimes::add,
        panics::add,
        hooks::add,
        guest::add,
        launcher::add,
        driver::add,
        install::add,
        python::add,
        arm64::add,
        released::add,
        tutorial::add,
    ] {
        add(&mut suite);
    }
    // Most cases have two or more processes that spin.
    let threads = std::env::var("RUST_TEST_THREADS").map_or(Ok(1), |it| it.parse());
    arguments.test_threads.get_or_insert(threads.expect("RUST_TEST_THREADS must be a number"));
    for (stack, reason) in OPTIONAL.into_iter().filter_map(|stack| Some((stack, stack.missing()?))) {
        eprintln!("skipping the {stack} cases, which fails under CI=true: {reason}");
    }
    let conclusion = libtest_mimic::run(&arguments, suite.trials);
    sandbox::clean_up();
    conclusion.exit_code()
}
