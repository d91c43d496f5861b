//! The options that set fault rules for a run.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use clap::Args;
use softefa_device_model::profile::Instance;
use softefa_fabric::fault::Rule;
use softefa_fabric::topology::{NodeName, NodeSpec};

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
    /// `nodes` says what the nodes are, and `default` what any other would be.
    pub fn rules(
        &self,
        default: &NodeSpec,
        nodes: impl FnOnce() -> Result<Vec<(NodeName, Instance)>>,
    ) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        if self.chaos {
            rules.push("chaos".parse()?);
        }
        if self.realistic {
            for text in realistic(&default.to_instance(), &nodes()?) {
                rules.push(text.parse()?);
            }
        }
        rules.extend_from_slice(&self.fault);
        Ok(rules)
    }
}

/// Returns one rule for all nodes, unless they have different figures.
fn realistic(default: &Instance, nodes: &[(NodeName, Instance)]) -> Vec<String> {
    let effects = |it: &Instance| format!("delay={}us,rate={}Gbps", it.latency_us, it.card.link_gbps);
    let common = effects(nodes.first().map_or(default, |(_, it)| it));
    if nodes.iter().all(|(_, it)| effects(it) == common) {
        return vec![common];
    }
    nodes.iter().map(|(node, it)| format!("{},from={node}", effects(it))).collect()
}

/// Returns a random seed that is short enough to type again.
pub fn new_seed() -> u64 {
    RandomState::new().hash_one(()) % 1_000_000
}
