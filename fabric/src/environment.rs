//! The environment variables that tell a process where it is.

use std::env;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::placement::{self, Choice};
use crate::ring::RingSlots;
use crate::topology::{FabricDir, NodeName, RunId};

pub const FABRIC: &str = "SOFTEFA_FABRIC";
pub const NODE: &str = "SOFTEFA_NODE";
/// Gives the number of nodes over which a launcher's ranks are spread.
pub const NODES: &str = "SOFTEFA_NODES";
/// Names the directory with the stand-in for ssh. It is set only if nodes look like hosts.
pub const HOSTS: &str = "SOFTEFA_HOSTS";
/// Lists the ids of the runs that a process belongs to, with commas between them.
pub const RUNS: &str = "SOFTEFA_RUNS";
const PROGRESS: &str = "SOFTEFA_PROGRESS";
const RING_SLOTS: &str = "SOFTEFA_RING_SLOTS";
const LOG: &str = "SOFTEFA_LOG";

/// Chooses which threads move packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Progress {
    /// The threads that post or poll do, and the background thread takes over when they stop.
    #[default]
    Callers,
    /// Only the background thread does.
    Thread,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub fabric: Option<FabricDir>,
    pub node: NodeName,
    pub progress: Progress,
    pub ring_slots: RingSlots,
}

#[derive(Debug, thiserror::Error)]
#[error("{name} is {value:?}; set it to {expected}, or unset it")]
pub struct BadVariable {
    name: &'static str,
    value: String,
    expected: &'static str,
}

fn variable<T: std::str::FromStr>(
    name: &'static str,
    expected: &'static str,
) -> Result<Option<T>, BadVariable> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let value = value.to_string_lossy();
    value.parse().map(Some).map_err(|_| BadVariable { name, value: value.into_owned(), expected })
}

/// Reads [`NODE`] and [`NODES`].
pub fn choice() -> Result<Choice, BadVariable> {
    Ok(Choice { node: variable(NODE, "a node's name")?, nodes: variable(NODES, "a number of nodes")? })
}

impl Settings {
    pub fn from_environment() -> Result<Self, BadVariable> {
        Self::with_defaults(None, NodeName::numbered(0))
    }

    pub fn with_defaults(fabric: Option<FabricDir>, node: NodeName) -> Result<Self, BadVariable> {
        let fabric = env::var_os(FABRIC).filter(|path| !path.is_empty()).map(FabricDir::new).or(fabric);
        let exists = |node: &NodeName| fabric.as_ref().is_some_and(|it| it.address_of(node).is_some());
        let node = placement::node(choice()?, exists).unwrap_or(node);
        Ok(Self {
            fabric,
            node,
            progress: variable(PROGRESS, "`callers` or `thread`")?.unwrap_or_default(),
            ring_slots: variable(RING_SLOTS, "a power of two from 1 to 64")?.unwrap_or_default(),
        })
    }
}

/// Returns the runs that this process belongs to.
pub fn runs() -> Vec<RunId> {
    env::var(RUNS).unwrap_or_default().split(',').filter_map(|id| id.parse().ok().map(RunId)).collect()
}

/// Sends `tracing` output to stderr if `SOFTEFA_LOG` asks for it.
pub fn start_logging() -> Result<(), BadVariable> {
    if let Some(filter) = variable::<Targets>(LOG, "a level such as `info` or `debug`")? {
        // Fails only if logging has started already, as it has in a forked child.
        let _ = tracing_subscriber::registry().with(log_layer(std::io::stderr)).with(filter).try_init();
    }
    Ok(())
}

/// Formats events as plain text. Another crate in the build can turn colour on by default.
fn log_layer(writer: impl for<'a> MakeWriter<'a> + 'static) -> impl Layer<Registry> {
    tracing_subscriber::fmt::layer().with_ansi(false).with_writer(writer)
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::Arc;

    use super::*;

    #[test]
    fn the_log_has_no_colour_codes() {
        let (reader, writer) = io::pipe().unwrap();
        let subscriber = tracing_subscriber::registry().with(log_layer(Arc::new(writer)));
        tracing::subscriber::with_default(subscriber, || tracing::info!(card = 1, "attached"));
        let log = io::read_to_string(reader).unwrap();
        assert!(log.contains("attached card=1") && !log.contains('\x1b'), "{log:?}");
    }
}
