//! `softefa.toml`. Users store these files: add keys, and change none.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use softefa_device_model::profile::System;
use softefa_fabric::fault::{BadRule, Location, MAX_RULES, SecurityGroup};
use softefa_fabric::topology::{MAX_CARDS, MAX_CARDS_PER_NODE, NodeName, NodeSpec};
use softefa_hub::HubConfig;
use softefa_os::spelling::unknown_word;
use toml::Spanned;

use super::faults::new_seed;
use super::toml_file::ParseError;
use super::{HubOptions, instances, toml_file};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    #[serde(default)]
    node: Vec<NodeEntry>,
    #[serde(default)]
    security_group: Vec<SecurityGroupEntry>,
    #[serde(default)]
    faults: Vec<Spanned<String>>,
    seed: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeEntry {
    name: Spanned<NodeName>,
    instance: Option<Spanned<String>>,
    cards: Option<Spanned<usize>>,
    zone: Option<String>,
    security_group: Option<Spanned<String>>,
    #[serde(default)]
    system: System,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecurityGroupEntry {
    name: Spanned<String>,
    #[serde(default)]
    allow: Vec<Spanned<String>>,
}

impl HubOptions {
    /// Returns the file's configuration, with the options' seed and node type but without their rules.
    pub fn load(&self) -> Result<HubConfig> {
        let mut config = match &self.config {
            Some(path) => load(path)?,
            None => HubConfig { seed: new_seed(), ..HubConfig::default() },
        };
        config.seed = self.faults.seed.unwrap_or(config.seed);
        config.default_spec = self.node_spec.to_spec();
        let cards = self.cards_in_all(&config);
        ensure!(cards <= MAX_CARDS, "these nodes have {cards} cards, and a fabric has room for {MAX_CARDS}");
        Ok(config)
    }

    fn cards_in_all(&self, HubConfig { nodes, default_spec, .. }: &HubConfig) -> usize {
        let cards = |spec: &NodeSpec| spec.or(default_spec).to_instance().cards().count();
        let configured: HashSet<_> = nodes.iter().map(|(node, _)| node).collect();
        let numbered = self.numbered_nodes().filter(|node| !configured.contains(node));
        nodes.iter().map(|(_, spec)| cards(spec)).sum::<usize>() + numbered.count() * cards(default_spec)
    }
}

fn load(path: &Path) -> Result<HubConfig> {
    toml_file::load(path, |text| parse(text, path.parent().unwrap_or(path)))
}

/// The paths of profiles start from `directory`.
fn parse(text: &str, directory: &Path) -> Result<HubConfig, ParseError> {
    let file: ConfigFile = toml_file::parse(text)?;
    let mut config = HubConfig { seed: file.seed.unwrap_or_else(new_seed), ..HubConfig::default() };
    if let Some(excess) = file.faults.get(MAX_RULES) {
        return Err(ParseError::at(excess, format!("a fabric has room for {MAX_RULES} rules")));
    }
    for text in &file.faults {
        config
            .rules
            .push(text.get_ref().parse().map_err(|error: BadRule| ParseError::at(text, error.to_string()))?);
    }

    let names: Vec<_> = file.security_group.iter().map(|group| &**group.name.get_ref()).collect();
    let group_named = |name: &Spanned<String>| {
        let unknown = || ParseError::at(name, unknown_word("security group", name.get_ref(), &names));
        names.iter().position(|it| it == name.get_ref()).ok_or_else(unknown)
    };
    let mut groups = Vec::new();
    for (index, SecurityGroupEntry { name, allow }) in file.security_group.iter().enumerate() {
        if index == MAX_CARDS || group_named(name)? != index {
            return Err(ParseError::at(
                name,
                format!("security groups need different names, and may be up to {MAX_CARDS}"),
            ));
        }
        let allows = allow.iter().map(|it| group_named(it).map(|_| it.get_ref().clone()));
        groups
            .push(SecurityGroup { name: name.get_ref().clone(), allows: allows.collect::<Result<_, _>>()? });
    }

    for NodeEntry { name, instance, cards, zone, security_group, system } in file.node {
        if config.nodes.iter().any(|(earlier, _)| earlier == name.get_ref()) {
            return Err(ParseError::at(&name, format!("there is a node {} already", name.get_ref())));
        }
        if let Some(cards) =
            cards.as_ref().filter(|cards| !(1..=MAX_CARDS_PER_NODE).contains(cards.get_ref()))
        {
            return Err(ParseError::at(cards, format!("a node has 1 to {MAX_CARDS_PER_NODE} cards")));
        }
        if config.nodes.len() == MAX_CARDS {
            return Err(ParseError::at(&name, format!("a fabric has room for {MAX_CARDS} cards")));
        }
        let instance = instance.map(|word| {
            instances::find(word.get_ref(), directory)
                .map_err(|error| ParseError::at(&word, format!("{error:#}")))
        });
        let instance = instance.transpose()?.map(Box::new);
        let zone = zone.map(|zone| zone.trim().to_lowercase());
        let group = security_group.as_ref().map(group_named).transpose()?.map(|index| groups[index].clone());
        config.locations.push((name.get_ref().clone(), Location { zone, group }));
        config
            .nodes
            .push((name.into_inner(), NodeSpec { instance, cards: cards.map(Spanned::into_inner), system }));
    }
    Ok(config)
}
