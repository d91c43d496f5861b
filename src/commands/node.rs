//! `softefa node`: changes the nodes of a running fabric.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use serde::Serialize;
use softefa_fabric::topology::{NodeInfo, NodeName};
use softefa_os::spelling::unknown_word;
use softefa_os::stderr::printable;

use crate::options::{FabricOption, NodeSpecOptions};
use crate::report::text::counted;
use crate::session::fabric_dir;

/// A message about an unknown node lists no more than this many.
const MAX_LISTED: usize = 16;

#[derive(Subcommand)]
pub enum Node {
    /// Make nodes, which stay until they are removed
    Add {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<NodeName>,
        #[command(flatten)]
        node_spec: Box<NodeSpecOptions>,
        #[command(flatten)]
        fabric: FabricOption,
    },
    /// List the nodes of all hosts
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        fabric: FabricOption,
    },
    /// Remove nodes, as if their instances had been terminated
    Remove {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<NodeName>,
        #[command(flatten)]
        fabric: FabricOption,
    },
}

/// Users script against this: add fields, and change none.
#[derive(Serialize)]
struct NodeReport {
    name: NodeName,
    instance: Option<String>,
    cards: usize,
    host: Option<String>,
    processes: usize,
    reclaimable: bool,
}

impl From<NodeInfo> for NodeReport {
    fn from(NodeInfo { name, instance, cards, host, processes, is_reclaimable }: NodeInfo) -> Self {
        Self { name, instance, cards, host, processes, reclaimable: is_reclaimable }
    }
}

impl NodeReport {
    fn line(&self) -> String {
        let parts = [
            Some(self.name.to_string()),
            self.instance.clone(),
            Some(counted(self.cards as u64, "card")),
            self.host.as_ref().map(|host| format!("on {host}")),
            (self.processes > 0).then(|| format!("in use by {}", self.processes)),
            self.reclaimable.then(|| "reclaimable".into()),
        ];
        printable(&parts.into_iter().flatten().collect::<Vec<_>>().join("  "))
    }
}

pub fn run(command: &Node) -> Result<u8> {
    let (Node::Add { fabric, .. } | Node::List { fabric, .. } | Node::Remove { fabric, .. }) = command;
    let is_adding = matches!(command, Node::Add { .. });
    let patience = if is_adding { fabric_dir::START_UP } else { Duration::ZERO };
    let (_, mut client) = fabric_dir::connect(&fabric.path(), patience)?;
    match command {
        Node::Add { names, node_spec, .. } => {
            for name in names {
                client.add_node(name, node_spec.to_spec()).with_context(|| format!("cannot make {name}"))?;
            }
        }
        Node::List { json, .. } => {
            client.ask_hosts()?;
            let nodes: Vec<NodeReport> = client.nodes()?.into_iter().map(Into::into).collect();
            if *json {
                writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&nodes)?)?;
            } else {
                nodes.iter().try_for_each(|node| writeln!(io::stdout(), "{}", node.line()))?;
            }
        }
        Node::Remove { names, .. } => {
            // A slip in one name removes none.
            let nodes = client.nodes()?;
            let known: Vec<_> = nodes.iter().map(|node| node.name.as_str()).collect();
            match names.iter().find(|name| !known.contains(&name.as_str())) {
                Some(name) if known.len() > MAX_LISTED => {
                    bail!("unknown node `{name}`; `softefa node list` gives the names")
                }
                Some(name) => bail!(unknown_word("node", name.as_str(), &known)),
                None => {}
            }
            for NodeInfo { name, .. } in nodes.iter().filter(|node| names.contains(&node.name)) {
                client.remove_node(name).with_context(|| format!("cannot remove {name}"))?;
            }
        }
    }
    Ok(0)
}
