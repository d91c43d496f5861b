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
