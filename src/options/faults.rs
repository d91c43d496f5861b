//! The options that set fault rules for a run.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use clap::Args;
use softefa_device_model::profile::Instance;
use softefa_fabric::fault::Rule;
use softefa_fabric::topology::NodeSpec;
use softefa_hub::HubConfig;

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
    pub fn rules(&self, config: &HubConfig) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        if self.chaos {
            rules.push("chaos".parse()?);
        }
        if self.realistic {
            for text in realistic(config) {
                rules.push(text.parse()?);
            }
        }
        rules.extend_from_slice(&self.fault);
        Ok(rules)
    }
}

/// Returns one rule for all nodes, unless the config file gives its nodes different figures.
fn realistic(config: &HubConfig) -> Vec<String> {
    let effects = |spec: &NodeSpec| {
        let instance = spec.instance.as_deref().or(config.default_spec.instance.as_deref());
        let Instance { latency_us, card, .. } = instance.cloned().unwrap_or_default();
        format!("delay={latency_us}us,rate={}Gbps", card.link_gbps)
    };
    let common = effects(config.nodes.first().map_or(&config.default_spec, |(_, it)| it));
    if config.nodes.iter().all(|(_, it)| effects(it) == common) {
        return vec![common];
    }
    config.nodes.iter().map(|(node, it)| format!("{},from={node}", effects(it))).collect()
}

/// Returns a random seed that is short enough to type again.
pub fn new_seed() -> u64 {
    RandomState::new().hash_one(()) % 1_000_000
}
