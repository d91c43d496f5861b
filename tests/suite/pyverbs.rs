//! These cases run rdma-core's own Python suite, as Debian ships it.

use std::collections::BTreeSet;
use std::fs;

use crate::sandbox::{self, CALLERS, Progress, THREAD};
use crate::stack::{self, Stack};
use crate::{Suite, Tier};

pub fn add(suite: &mut Suite) {
    for stack in [Stack::Host, Stack::Debian13] {
        for progress in [CALLERS, THREAD] {
            let name = format!("pyverbs{}", progress.suffix);
            suite.add(Tier::quick_if(progress == CALLERS && stack == Stack::Host), stack, &name, move || {
                passes(stack, progress)
            });
        }
    }
}

pub fn pinned(version: u32) -> Option<BTreeSet<String>> {
    let list =
        fs::read_to_string(format!("{}/tests/pinned/pyverbs-{version}.txt", env!("CARGO_MANIFEST_DIR")));
    Some(list.ok()?.lines().map(Into::into).collect())
}

pub fn listed_in(output: &str) -> BTreeSet<String> {
    output.lines().filter_map(|line| line.strip_prefix("passed ")).map(String::from).collect()
}

fn passes(stack: Stack, progress: Progress) {
    let package = if stack == Stack::Host { stack::directory().join("host-pyverbs") } else { "/".into() };
    let script = format!("{} $SCRIPTS/pyverbs/run.sh {}", progress.script, package.display());
    let outcome = sandbox::run(stack, &script).succeeded();
    let passed = listed_in(&outcome.stdout);
    match pinned(stack.rdma_core()) {
        Some(pinned) => {
            let differing: Vec<_> = passed.symmetric_difference(&pinned).collect();
            assert!(differing.is_empty(), "passed or pinned, but not both: {differing:#?}");
        }
        // Another distribution's version: it must pass what both of Debian's do.
        None => {
            let missing = &(&pinned(44).unwrap() & &pinned(56).unwrap()) - &passed;
            assert!(missing.is_empty(), "these did not pass: {missing:#?}");
        }
    }
}
