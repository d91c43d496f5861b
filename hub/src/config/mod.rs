//! What a hub starts with.

pub(crate) mod key;

use std::net::TcpListener;

use softefa_fabric::fault::{Location, Rule};
use softefa_fabric::topology::{NodeName, NodeSpec};

use self::key::SharedKey;

/// What a hub starts with.
#[derive(Default)]
pub struct HubConfig {
    pub nodes: Vec<(NodeName, NodeSpec)>,
    /// Nodes that are made on first use get this.
    pub default_spec: NodeSpec,
    pub locations: Vec<(NodeName, Location)>,
    pub rules: Vec<Rule>,
    pub seed: u64,
    pub links: Option<Links>,
}

pub struct Links {
    pub listener: Option<TcpListener>,
    /// Each is `HOST:PORT`, and may be this host's own.
    pub peers: Vec<String>,
    pub key: SharedKey,
    /// The hub does not say when links come and go.
    pub is_quiet: bool,
}
