//! The options that watch a run: `--check`, `--capture`, `--trace` and `--junit`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use softefa_device_model::error::FindingKind;
use softefa_os::spelling::unknown_word;
use strum::VariantNames;

#[derive(Args, Clone, Default)]
pub struct InstrumentOptions {
    /// Fail on misuse that real hardware punishes silently, and on a guest kernel's report of a bug
    #[arg(long)]
    pub check: bool,
    /// Neither show nor fail on findings of these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = finding_kind)]
    pub allow: Vec<FindingKind>,
    /// Write the packets to this file, as pcapng
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    /// Write a timeline of the requests to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Write the verdict and the findings to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,

    /// `explore` gets an [`Observation`](crate::report::observation::Observation) of its trial in this file.
    #[arg(long, hide = true)]
    pub observation: Option<PathBuf>,
    /// The observation includes a [`Survey`](crate::report::survey::Survey).
    #[arg(long, hide = true)]
    pub survey: bool,
}

fn finding_kind(text: &str) -> Result<FindingKind, String> {
    text.trim().parse().map_err(|_| unknown_word("kind of finding", text, FindingKind::VARIANTS))
}
