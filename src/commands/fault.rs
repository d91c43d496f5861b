//! `softefa fault`: changes the rules of a running fabric.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Subcommand;
use softefa_fabric::fault::Rule;

use crate::options::FabricOption;
use crate::options::faults::new_seed;
use crate::report::RuleReport;
use crate::session::fabric_dir;

#[derive(Subcommand)]
pub enum Fault {
    /// Put rules in force, and print their ids
    Add {
        /// As for --fault
        #[arg(required = true)]
        rule: Vec<Rule>,
        /// Repeat earlier random choices [default: a new one]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
        #[command(flatten)]
        fabric: FabricOption,
    },
    /// List the rules, and how often each has matched
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        fabric: FabricOption,
    },
    /// Remove the rules with these ids, or all
    Clear {
        id: Vec<u64>,
        #[command(flatten)]
        fabric: FabricOption,
    },
}

pub fn run(command: &Fault) -> Result<u8> {
    let (Fault::Add { fabric, .. } | Fault::List { fabric, .. } | Fault::Clear { fabric, .. }) = command;
    let (_, mut client) = fabric_dir::connect(&fabric.path(), Duration::ZERO)?;
    let mut out = io::stdout();
    match command {
        Fault::Add { rule, seed, .. } => {
            let seed = seed.unwrap_or_else(new_seed);
            let mut ids = Vec::new();
            if let Err(error) =
                rule.iter().try_for_each(|it| client.add_rule(it.clone(), seed).map(|id| ids.push(id)))
            {
                let _ = client.remove_rules(ids);
                return Err(error.into());
            }
            ids.iter().try_for_each(|id| writeln!(out, "{id}"))?;
        }
        Fault::List { json, .. } => {
            let rules: Vec<RuleReport> = client.rules()?.into_iter().map(Into::into).collect();
            if *json {
                writeln!(out, "{}", serde_json::to_string_pretty(&rules)?)?;
                return Ok(0);
            }
            for RuleReport { id, rule, seed, matches } in rules {
                let seed = seed.map_or(String::new(), |seed| format!("  seed {seed}"));
                writeln!(out, "{id}  {}  matches {matches}{seed}", rule.escape_debug())?;
            }
        }
        Fault::Clear { id, .. } => {
            let all: Vec<_> = client.rules()?.iter().map(|rule| rule.id).collect();
            if let Some(unknown) = id.iter().find(|id| !all.contains(id)) {
                bail!("there is no rule {unknown}; `softefa fault list` gives the ids");
            }
            client.remove_rules(if id.is_empty() { all } else { id.clone() })?;
        }
    }
    Ok(0)
}
