//! `softefa run`: one command on one node, or a launcher whose ranks are spread over several.

use anyhow::Result;
use clap::Args;
use softefa_fabric::environment::Settings;
use softefa_fabric::topology::NodeName;

use crate::options::{RunOptions, UserCommand};
use crate::session::Session;
use crate::session::program::warn_if_closed_to_the_shim;
use crate::session::variables::NodeChoice;

#[derive(Args)]
pub struct Run {
    /// The node to run on, made on first use [default: node0, or that of an enclosing run]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,

    #[command(flatten)]
    pub common: RunOptions,

    #[command(flatten)]
    pub command: UserCommand,
}

pub fn run(arguments: &Run) -> Result<u8> {
    let (node_choice, node) = match (&arguments.node, arguments.common.hub.node_count) {
        (Some(node), _) => (NodeChoice::On(node), Some(node.clone())),
        (None, Some(nodes)) => (NodeChoice::ByRank(nodes), None),
        (None, None) => (NodeChoice::Inherited, Some(Settings::from_environment()?.node)),
    };
    let mut session = Session::start(&arguments.common, node.as_slice())?;
    warn_if_closed_to_the_shim(&arguments.command.words[0]);
    let status = session.run_to_end(&mut session.command(&arguments.command.words, node_choice));
    session.finish(status)
}
