//! `softefa run`: one command on one node, or a launcher whose ranks are dealt over several.

use anyhow::Result;
use softefa_fabric::environment::Settings;

use crate::cli::Run;
use crate::doctor::warn_if_closed_to_the_shim;
use crate::session::{NodeChoice, Session};

pub fn run(arguments: &Run) -> Result<u8> {
    let (placement, node) = match (&arguments.node, arguments.common.hub_config.count) {
        (Some(node), _) => (NodeChoice::On(node), Some(node.clone())),
        (None, Some(nodes)) => (NodeChoice::Dealt(nodes), None),
        (None, None) => (NodeChoice::Inherited, Some(Settings::from_environment()?.node)),
    };
    let mut session = Session::start(&arguments.common, node.as_slice())?;
    warn_if_closed_to_the_shim(&arguments.command.words[0]);
    let status = session.run_to_end(&mut session.command(&arguments.command.words, placement));
    session.finish(status)
}
