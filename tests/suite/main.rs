//! Stock programs, and C programs of our own, run against the built command.
//!
//! `make test` runs at least one case of each kind, and `make test-full` the whole matrix. After
//! `make setup`, `cargo test --release --test suite -- PATTERN` runs the matching cases.

mod command;
mod containers;
mod doctor;
mod faults;
mod findings;
mod gpus;
mod guest;
mod hosts;
mod install;
mod instances;
mod launcher;
mod libfabric;
mod links;
mod mpi;
mod perftest;
mod pyverbs;
mod released;
mod sandbox;
mod scenarios;
mod seeing;
mod serve;
mod stack;
mod survival;
mod tutorial;

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::stack::Stack;

/// Declares a module's `add`, for quick cases on the host's stack.
macro_rules! cases {
    ($group:literal, $(fn $name:ident() $body:block)*) => {
        pub fn add(suite: &mut crate::Suite) {
            $(suite.add(crate::Tier::Quick, Stack::Host, concat!($group, "::", stringify!($name)), || $body);)*
        }
    };
}
use cases;

/// Which runs of the suite have a case.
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

const OPTIONAL: [Stack; 2] = [Stack::Conda, Stack::Docker];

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
}

fn main() -> ExitCode {
    // One case needs a Rust program that resolves a path.
    if let [_, option, path] = &env::args().collect::<Vec<_>>()[..]
        && option == "--canonicalize"
    {
        println!("{}", std::fs::canonicalize(path).unwrap().display());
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
        hosts::add_mpi,
        containers::add,
        scenarios::add,
        pyverbs::add,
        libfabric::add,
        perftest::add,
        mpi::add,
        faults::add,
        faults::add_stock_programs,
        findings::add,
        seeing::add,
        instances::add,
        gpus::add,
        links::add,
        links::add_scenarios,
        survival::add,
        guest::add,
        launcher::add,
        install::add,
        install::add_from_source,
        released::add,
        tutorial::add,
    ] {
        add(&mut suite);
    }
    // Most cases have two or more processes that spin.
    arguments.test_threads.get_or_insert(1);
    for (stack, reason) in OPTIONAL.into_iter().filter_map(|stack| Some((stack, stack.missing()?))) {
        eprintln!("skipping the {stack} cases, which fails under CI=true: {reason}");
    }
    let conclusion = libtest_mimic::run(&arguments, suite.trials);
    sandbox::clean_up();
    conclusion.exit_code()
}
