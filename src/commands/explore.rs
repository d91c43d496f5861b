//! `softefa explore`: finds the faults that break a program.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::pair::Pair;
use crate::explore::known::KnownBugs;
use crate::explore::line::{BaseLine, GivenOption};
use crate::explore::{self, Settings};
use crate::options::faults::new_seed;
use crate::options::seconds;
use crate::report::output::OutputFile;

/// A guest keeps about this many cores busy, with its peer.
const CORES_PER_GUEST_TRIAL: usize = 4;

#[derive(Args)]
pub struct Explore {
    /// Run the command as a server and as a client, as `softefa pair` does
    #[arg(long = "pair")]
    is_pair: bool,

    /// Start no new trial after this long
    #[arg(long, value_name = "TIME", default_value = "5min", value_parser = seconds, allow_negative_numbers = true)]
    budget: Duration,

    /// Run so many trials side by side [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    jobs: Option<u8>,

    /// Do not fail on the bugs that this file names, one on each line
    #[arg(long, value_name = "FILE")]
    known: Option<PathBuf>,

    /// Keep the output of each bug's trial under this directory
    #[arg(long, value_name = "DIR", default_value = "softefa-explore")]
    keep: PathBuf,

    #[command(flatten)]
    target: Pair,
}

pub fn run(arguments: &Explore, given: &[GivenOption]) -> Result<u8> {
    let Explore { is_pair, budget, jobs, known, keep, target } = arguments;
    let is_pair = *is_pair || target.client.is_some();
    ensure!(
        given.iter().all(|it| it.name != "fabric"),
        "each trial has a private fabric, so leave --fabric out"
    );
    ensure!(
        is_pair || !target.stop_server && target.node.len() < 2,
        "--stop-server and a second --node need --pair"
    );
    let subcommand = if is_pair {
        "pair"
    } else if target.vm {
        "vm"
    } else {
        "run"
    };
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let usual_jobs = if target.vm { cores.div_ceil(CORES_PER_GUEST_TRIAL) } else { cores };
    explore::run(Settings {
        line: BaseLine::new(subcommand, given, &target.words),
        budget: *budget,
        time_limit: target.common.timeout,
        jobs: jobs.map_or(usual_jobs, Into::into),
        has_guests: target.vm,
        seed: target.common.hub.faults.seed.unwrap_or_else(new_seed),
        known: known.as_deref().map(KnownBugs::load).transpose()?.unwrap_or_default(),
        keep: keep.clone(),
        report: OutputFile::prepare_if_given(&target.common.report, "--report")?,
        junit: OutputFile::prepare_if_given(&target.common.instruments.junit, "--junit")?,
        is_quiet: target.common.quiet,
    })
}
