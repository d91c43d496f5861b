//! What a run's cards did, in the shape that `--report` writes.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use softefa_device_model::Operation;
use softefa_fabric::{CardInfo, CardTally, NodeName, Volume};
use softefa_verbs::kernel::FileId;

use crate::fault::RuleReport;
use crate::summary::counted;

/// Users store these files and script against them: add fields, and change none.
#[derive(Serialize)]
pub struct Report {
    pub format_version: u32,
    pub exit_status: u8,
    pub cards: Vec<Card>,
    pub traffic: Vec<Traffic>,
    pub faults: Vec<RuleReport>,
}

#[derive(Serialize)]
pub struct Card {
    pub node: NodeName,
    pub device: String,
    pub gid: String,
    pub queue_pairs_created: u64,
    pub counters: BTreeMap<&'static str, u64>,
    pub errors: Vec<ErrorCount>,
}

#[derive(Serialize)]
pub struct ErrorCount {
    pub vendor_err: u8,
    pub meaning: String,
    pub completions: u64,
}

impl fmt::Display for ErrorCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} with vendor_err {} ({})",
            counted(self.completions, "completion"),
            self.vendor_err,
            self.meaning
        )
    }
}

/// The operations of the node `from` that took effect on the node `to`.
#[derive(Serialize)]
pub struct Traffic {
    pub from: NodeName,
    pub to: NodeName,
    pub send: Volume,
    pub read: Volume,
    pub write: Volume,
}

impl Report {
    /// Covers the cards that are `of_interest`, and the traffic to and from them.
    pub fn new(tally: &[CardTally], of_interest: impl Fn(&CardInfo) -> bool) -> Self {
        let first_cards: HashMap<_, _> =
            tally.iter().rev().map(|tally| (&tally.card.node, tally.card.id)).collect();
        let mut traffic = BTreeMap::new();
        for to in tally {
            for (from, volumes) in
                to.served.iter().map(|(from, volumes)| (&tally[from.index()].card, volumes))
            {
                if of_interest(from) || of_interest(&to.card) {
                    let nodes = [from, &to.card].map(|card| first_cards[&card.node]);
                    let pair = traffic.entry(nodes).or_insert_with(|| Traffic::between(from, &to.card));
                    for (total, operation) in [
                        (&mut pair.send, Operation::Send),
                        (&mut pair.read, Operation::Read),
                        (&mut pair.write, Operation::Write),
                    ] {
                        *total += volumes[operation as usize];
                    }
                }
            }
        }
        let cards = tally.iter().filter(|tally| of_interest(&tally.card)).map(Card::new).collect();
        Self {
            format_version: 1,
            exit_status: 0,
            cards,
            traffic: traffic.into_values().collect(),
            faults: Vec::new(),
        }
    }
}

impl Traffic {
    fn between(from: &CardInfo, to: &CardInfo) -> Self {
        let (send, read, write) = Default::default();
        Self { from: from.node.clone(), to: to.node.clone(), send, read, write }
    }
}

impl Card {
    fn new(tally: &CardTally) -> Self {
        let error = |(status, completions): (softefa_device_model::Status, _)| ErrorCount {
            vendor_err: status as u8,
            meaning: status.to_string(),
            completions,
        };
        Self {
            node: tally.card.node.clone(),
            device: tally.card.device_name(),
            gid: tally.card.gid.to_string(),
            queue_pairs_created: tally.queue_pairs,
            counters: tally.port_counters().chain(tally.driver_counters()).collect(),
            errors: tally.errors().map(error).collect(),
        }
    }
}

/// Opened before the run, so that a bad path costs no run. An earlier report stays until there is a
/// new one.
pub struct ReportFile {
    path: PathBuf,
    file: File,
    is_new: bool,
}

impl ReportFile {
    pub fn prepare(path: &Path) -> Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = OpenOptions::new().append(true).create(true).open(path);
        let file = file.map_err(|error| {
            anyhow::anyhow!(
                "cannot write {}: {error}; give --report a file that you can write",
                path.display()
            )
        })?;
        Ok(Self { path: path.into(), file, is_new })
    }

    pub fn write(mut self, report: &Report) -> Result<()> {
        self.is_new = false;
        let text = serde_json::to_string_pretty(report)? + "\n";
        let written = self.discard_earlier_report().and_then(|()| self.file.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// A file that is our stdout or stderr holds the command's output, which must stay.
    fn discard_earlier_report(&self) -> io::Result<()> {
        let file = FileId::of(&self.file);
        let is_output = file == FileId::of(io::stdout()) || file == FileId::of(io::stderr());
        if self.file.metadata()?.is_file() && !is_output { self.file.set_len(0) } else { Ok(()) }
    }
}

impl Drop for ReportFile {
    fn drop(&mut self) {
        if self.is_new {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
