//! `softefa fault`, and the options that set rules for a run.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use serde::Serialize;
use softefa_device_model::Instance;
use softefa_fabric::fault::{ListedRule, Rule};
use softefa_fabric::{HubConfig, NodeSpec};

use crate::cli::FabricOption;
use crate::place;

#[derive(Args, Clone, Default)]
pub struct FaultOptions {
    /// Misbehave, as in loss=5%, reorder=50%, delay=20us or block,from=node0,to=node1
    #[arg(long, value_name = "RULE")]
    fault: Vec<Rule>,

    /// Do all that correct EFA software must survive
    #[arg(long)]
    chaos: bool,

    /// Give the cards the delay and the rate of their instance type
    #[arg(long)]
    realistic: bool,
    /// Repeat an earlier run's random choices [default: a new one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl FaultOptions {
    pub fn rules(&self, hub_config: &HubConfig) -> Result<Vec<Rule>> {
        let presets = self
            .chaos
            .then(|| "chaos".into())
            .into_iter()
            .chain(self.realistic.then(|| realistic(hub_config)).into_iter().flatten());
        presets.map(|text| Ok(text.parse()?)).chain(self.fault.iter().cloned().map(Ok)).collect()
    }
}

/// One rule for all, unless the config file gives its nodes different figures.
fn realistic(hub_config: &HubConfig) -> Vec<String> {
    let effects = |spec: &NodeSpec| {
        let instance = spec.instance.as_deref().or(hub_config.default_spec.instance.as_deref());
        let Instance { latency_us, card, .. } = instance.cloned().unwrap_or_default();
        format!("delay={latency_us}us,rate={}Gbps", card.link_gbps)
    };
    let common = effects(hub_config.nodes.first().map_or(&hub_config.default_spec, |(_, it)| it));
    if hub_config.nodes.iter().all(|(_, it)| effects(it) == common) {
        return vec![common];
    }
    hub_config.nodes.iter().map(|(node, it)| format!("{},from={node}", effects(it))).collect()
}

/// Short enough to type again.
pub fn new_seed() -> u64 {
    RandomState::new().hash_one(()) % 1_000_000
}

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

/// In `--report` and `fault list --json`: add fields, and change none.
#[derive(Serialize)]
pub struct RuleReport {
    id: u64,
    pub rule: String,
    /// `None` if the rule makes no random choice.
    pub seed: Option<u64>,
    pub matches: u64,
}

impl From<ListedRule> for RuleReport {
    fn from(ListedRule { id, rule, seed, matches }: ListedRule) -> Self {
        Self { id, seed: rule.is_random().then_some(seed), rule: rule.text, matches }
    }
}

pub fn run(command: &Fault) -> Result<u8> {
    let (Fault::Add { fabric, .. } | Fault::List { fabric, .. } | Fault::Clear { fabric, .. }) = command;
    let ((_, mut client), mut out) = (place::connect(&fabric.path(), Duration::ZERO)?, io::stdout());
    match command {
        Fault::Add { rule, seed, .. } => {
            let seed = seed.unwrap_or_else(new_seed);
            for rule in rule {
                writeln!(out, "{}", client.add_rule(rule.clone(), seed)?)?;
            }
        }
        Fault::List { json, .. } => {
            let rules: Vec<RuleReport> = client.rules()?.into_iter().map(Into::into).collect();
            if *json {
                return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&rules)?).map(|()| 0)?);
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
