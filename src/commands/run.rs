//! `softefa run`: one command on one node, or a launcher whose ranks are spread over several.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use softefa_fabric::environment::Settings;
use softefa_fabric::topology::{NodeName, host_list};

use crate::options::{RunOptions, UserCommand};
use crate::session::program::{Program, find_on_path, warn_if_closed_to_the_shim};
use crate::session::variables::NodeChoice;
use crate::session::{self, slurm};

#[derive(Args)]
pub struct Run {
    /// The node to run on, made on first use [default: node0, or that of an enclosing run]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,

    /// Mount the node's files too, so that static, Go and musl programs can read them [default: if the command is one]
    #[arg(long, conflicts_with = "slurm")]
    pub mount: bool,

    /// Give each host of this Slurm allocation a node, and each task the cards of its host
    #[arg(long, conflicts_with_all = ["node", "node_count", "config", "fabric"])]
    pub slurm: bool,

    #[command(flatten)]
    pub common: RunOptions,

    #[command(flatten)]
    pub command: UserCommand,
}

pub fn run(arguments: &Run) -> Result<u8> {
    let first = NodeName::numbered(0);
    let host = if arguments.slurm { slurm::this_host()? } else { first.clone() };
    let options = RunOptions { spans_allocation: arguments.slurm, ..arguments.common.clone() };
    let program = &arguments.command.words[0];
    let needs_mounts =
        Program::inspect(program).is_some_and(|it| it.loader.is_err_and(|it| it.yields_to_mounts()));
    let is_mounted = arguments.mount || needs_mounts;
    let (node_choice, node) = match (&arguments.node, arguments.common.hub.node_count) {
        _ if arguments.slurm => (NodeChoice::On(&host), Some(host.clone())),
        (Some(node), _) => (NodeChoice::On(node), Some(node.clone())),
        // Ranks that the launcher keeps on its own node would look like those for which it chose none.
        (None, Some(_)) if gives_mpi_its_nodes(&arguments.command.words) => (NodeChoice::On(&first), None),
        (None, Some(nodes)) => (NodeChoice::ByRank(nodes), None),
        (None, None) => (NodeChoice::Inherited, Some(Settings::from_environment()?.node)),
    };
    session::conduct(&options, node.as_slice(), |session| {
        warn_if_closed_to_the_shim(program, is_mounted);
        let mut command = session.command(&arguments.command.words, node_choice);
        if is_mounted {
            command = session.with_mounts(&command, node.as_ref().unwrap_or(&first), !arguments.mount)?;
        }
        Ok(session.run_to_end(&mut command))
    })
}

/// Says whether the command is an MPI launcher with a list or a file of hosts that has `node0` in it.
fn gives_mpi_its_nodes(words: &[OsString]) -> bool {
    let name = Path::new(&words[0]).file_stem().unwrap_or_default();
    if !["mpirun", "mpiexec", "orterun", "prterun"].iter().any(|launcher| name == *launcher) {
        return false;
    }
    // In `--map-by node`, the second word is not Node.js.
    let takes_a_unit = |option: &OsString| option.as_encoded_bytes().ends_with(b"-by");
    // The options after the program's name are its own.
    let count =
        words.windows(2).take_while(|it| takes_a_unit(&it[0]) || find_on_path(&it[1]).is_none()).count();
    host_list::named_by(&words[1..][..count]).contains(&NodeName::numbered(0))
}
