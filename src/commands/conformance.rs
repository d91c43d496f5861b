//! `softefa conformance`: records what a card does, and holds softefa against such a recording.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use softefa_device_model::profile::Instance;
use softefa_fabric::fault::Rule;
use softefa_os::stderr::say;

use super::instances::write_profile;
use crate::conformance::compare::{self, Comparison};
use crate::conformance::questions::{self, Extra};
use crate::conformance::recording::{Machine, Recording};
use crate::conformance::{peer, profile, record};
use crate::options::{instances, links};
use crate::report::output::OutputFile;
use crate::report::text::counted;

/// `compare` exits with this if it finds a difference, as `diff` does.
const DIFFERENT: u8 = 1;

#[derive(Subcommand)]
pub enum Conformance {
    /// Put the questions to this machine's EFA card, and write its answers to a file
    Record(Record),
    /// Put a recording's questions to softefa, and list each difference
    Compare(Box<Compare>),
    /// Print a profile of the machine on which a recording was made
    Profile {
        /// The recording
        file: PathBuf,
    },
    #[command(hide = true)]
    Ask { question: String, peer: Option<String> },
}

#[derive(Args)]
pub struct Record {
    /// Ask these groups of questions too
    #[arg(long, value_name = "GROUP", value_delimiter = ',', ignore_case = true)]
    also: Vec<Extra>,
    /// Also ask the questions that need the machine on which `record --listen` runs
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address)]
    peer: Option<String>,
    /// Be the peer of one recording, and write no file
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address, num_args = 0..=1)]
    #[arg(default_missing_value = "0.0.0.0", conflicts_with_all = ["also", "peer", "file"])]
    listen: Option<String>,
    /// The file to write
    #[arg(required_unless_present = "listen")]
    file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Compare {
    /// The instance type or profile to emulate [default: the recording's]
    #[arg(long, value_name = "TYPE", value_parser = instances::argument)]
    instance: Option<Instance>,
    /// Emulate with this fault rule, such as `block` for a peer that was cut off
    #[arg(long, value_name = "RULE")]
    fault: Vec<Rule>,
    /// The recording
    file: PathBuf,
}

fn address(text: &str) -> Result<String, &'static str> {
    links::address(text).or_else(|_| links::address(&format!("{}:{}", text.trim(), peer::PORT)))
}

pub fn run(command: &Conformance) -> Result<u8> {
    match command {
        Conformance::Record(arguments) => run_record(arguments)?,
        Conformance::Compare(arguments) => return run_compare(arguments),
        Conformance::Profile { file } => {
            write_profile(&mut io::stdout(), &profile::from(&Recording::read(file)?)?)?
        }
        Conformance::Ask { question, peer } => {
            let reply = questions::find(question).context("there is no such question")?.ask(peer.as_deref());
            serde_json::to_writer(io::stdout(), &reply)?;
        }
    }
    Ok(0)
}

fn run_record(Record { also, peer, listen, file }: &Record) -> Result<()> {
    let Some(path) = file else {
        return peer::listen(
            listen.as_ref().expect("clap requires one of the two"),
            &record::describe_machine()?,
        );
    };
    ensure!(peer.is_some() || !also.contains(&Extra::TimeOut), "--also time-out needs --peer");
    let file = OutputFile::prepare(path, "`record`")?;
    let recording = record::record(also, peer.as_deref())?;
    file.write(|out| Ok(out.write_all((serde_json::to_string_pretty(&recording)? + "\n").as_bytes())?))?;
    say(format_args!(
        "wrote {} to {}",
        counted(recording.answers().count() as u64, "answer"),
        path.display()
    ));
    Ok(())
}

fn emulation_of(machine: &Machine, chosen: Option<&Instance>) -> Instance {
    let known = chosen.cloned().or_else(|| machine.known_type());
    if let (None, Some(name)) = (&known, &machine.instance_type) {
        say(format_args!("softefa has no type {}, so it answers as the default card", name.escape_debug()));
    }
    machine.install_on(known.unwrap_or_default().with_cards(Some(1)))
}

fn run_compare(Compare { instance, fault, file }: &Compare) -> Result<u8> {
    let theirs = Recording::read(file)?;
    let own = emulation_of(&theirs.machine, instance.as_ref());
    let peer = theirs.peer.as_ref().map(|machine| emulation_of(machine, None));
    let rules: Vec<_> = fault.iter().map(|rule| rule.text.clone()).collect();
    let ours = compare::record_emulation(&theirs, &own, peer.as_ref(), &rules)?;
    let Comparison { differences, measurements, equal, unpaired } = compare::compare(&theirs, &ours);
    let mut out = io::stdout();
    differences.iter().try_for_each(|line| writeln!(out, "differs   {line}"))?;
    measurements.iter().try_for_each(|line| writeln!(out, "measured  {line}"))?;
    write!(
        out,
        "{}, and {}",
        counted(differences.len() as u64, "difference"),
        counted(equal as u64, "equal answer")
    )?;
    if unpaired > 0 {
        write!(out, "; only one side has {unpaired} more")?;
    }
    writeln!(out)?;
    if let (Some(recorded), Some(here)) = (theirs.machine.rdma_core, ours.machine.rdma_core)
        && recorded != here
    {
        say(format_args!(
            "the recording used rdma-core {recorded} and this machine has {here}, which can change answers"
        ));
    }
    Ok(if differences.is_empty() { 0 } else { DIFFERENT })
}
