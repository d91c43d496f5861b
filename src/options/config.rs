//! `softefa.toml`. Users store these files: add keys, and change none.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use softefa_fabric::fault::{BadRule, MAX_RULES, Placement, SecurityGroup};
use softefa_fabric::topology::{MAX_CARDS, MAX_CARDS_PER_NODE, NodeName, NodeSpec};
use softefa_hub::HubConfig;
use softefa_os::spelling::unknown_word;
use toml::Spanned;

use super::faults::new_seed;
use super::toml_file::ParseError;
use super::{HubOptions, instances, toml_file};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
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
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecurityGroupEntry {
    name: Spanned<String>,
    #[serde(default)]
    allow: Vec<Spanned<String>>,
}

impl HubOptions {
    /// The file's plan with the options' seed and equipment. The options' rules are not in it.
    pub fn load(&self) -> Result<HubConfig> {
        let hub_config = self
            .config
            .as_deref()
            .map_or_else(|| Ok(HubConfig { seed: new_seed(), ..HubConfig::default() }), load)?;
        Ok(HubConfig {
            seed: self.faults.seed.unwrap_or(hub_config.seed),
            default_spec: self.spec.get(),
            ..hub_config
        })
    }
}

fn load(path: &Path) -> Result<HubConfig> {
    toml_file::load(path, |text| parse(text, path.parent().unwrap_or(path)))
}

/// The paths of profiles start from `directory`.
fn parse(text: &str, directory: &Path) -> Result<HubConfig, ParseError> {
    let config: Config = toml_file::parse(text)?;
    let mut hub_config = HubConfig { seed: config.seed.unwrap_or_else(new_seed), ..HubConfig::default() };
    if let Some(excess) = config.faults.get(MAX_RULES) {
        return Err(ParseError(excess.span().start, format!("a fabric has room for {MAX_RULES} rules")));
    }
    for text in &config.faults {
        hub_config.rules.push(
            text.get_ref()
                .parse()
                .map_err(|error: BadRule| ParseError(text.span().start, error.to_string()))?,
        );
    }

    let names: Vec<_> = config.security_group.iter().map(|group| &**group.name.get_ref()).collect();
    let group_named = |name: &Spanned<String>| {
        let unknown =
            || ParseError(name.span().start, unknown_word("security group", name.get_ref(), &names));
        names.iter().position(|it| it == name.get_ref()).ok_or_else(unknown)
    };
    let mut groups = Vec::new();
    for (index, SecurityGroupEntry { name, allow }) in config.security_group.iter().enumerate() {
        if index == MAX_CARDS || group_named(name)? != index {
            return Err(ParseError(
                name.span().start,
                format!("security groups need different names, and may be up to {MAX_CARDS}"),
            ));
        }
        let allows = allow.iter().map(|it| group_named(it).map(|_| it.get_ref().clone()));
        groups
            .push(SecurityGroup { name: name.get_ref().clone(), allows: allows.collect::<Result<_, _>>()? });
    }

    for NodeEntry { name, instance, cards, zone, security_group } in config.node {
        if hub_config.nodes.iter().any(|(earlier, _)| earlier == name.get_ref()) {
            return Err(ParseError(name.span().start, format!("there is a node {} already", name.get_ref())));
        }
        if let Some(cards) =
            cards.as_ref().filter(|cards| !(1..=MAX_CARDS_PER_NODE).contains(cards.get_ref()))
        {
            return Err(ParseError(
                cards.span().start,
                format!("a node has 1 to {MAX_CARDS_PER_NODE} cards"),
            ));
        }
        if hub_config.nodes.len() == MAX_CARDS {
            return Err(ParseError(name.span().start, format!("a fabric has room for {MAX_CARDS} cards")));
        }
        let instance = instance.map(|word| {
            instances::find(word.get_ref(), directory)
                .map_err(|error| ParseError(word.span().start, format!("{error:#}")))
        });
        let instance = instance.transpose()?.map(Box::new);
        let zone = zone.map(|zone| zone.trim().to_lowercase());
        let group = security_group.as_ref().map(group_named).transpose()?.map(|index| groups[index].clone());
        hub_config.placements.push((name.get_ref().clone(), Placement { zone, group }));
        hub_config
            .nodes
            .push((name.into_inner(), NodeSpec { instance, cards: cards.map(Spanned::into_inner) }));
    }
    Ok(hub_config)
}
