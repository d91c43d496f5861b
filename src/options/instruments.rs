//! `--check`, `--allow` and `--capture`.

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
}

fn finding_kind(text: &str) -> Result<FindingKind, String> {
    text.trim().parse().map_err(|_| unknown_word("kind of finding", text, FindingKind::VARIANTS))
}
