//! The node that this process is on, as its environment says.

use std::path::PathBuf;
use std::sync::OnceLock;

use softefa_fabric::environment::{self, Progress, Settings};
use softefa_fabric::{CardInfo, Client, FabricDir, say};

pub struct Node {
    pub(crate) fabric: FabricDir,
    pub(crate) settings: Settings,
    /// Holds the node's `sys` and `dev`.
    pub root: PathBuf,
    pub cards: Vec<CardInfo>,
}

impl Node {
    /// Asks the hub on first use. `None` outside a fabric, and after saying why it cannot be reached.
    pub fn current() -> Option<&'static Self> {
        static NODE: OnceLock<Option<Node>> = OnceLock::new();
        let find = || {
            let fabric = FabricDir::new(std::env::var_os(environment::FABRIC)?);
            Self::look_up(fabric)
                .inspect_err(|error| say(format_args!("this process has no EFA card: {error}")))
                .ok()
        };
        NODE.get_or_init(find).as_ref()
    }

    fn look_up(fabric: FabricDir) -> Result<Self, Box<dyn std::error::Error>> {
        environment::start_logging()?;
        let settings = Settings::from_environment()?;
        let cards = Client::connect(&fabric)?.describe(&settings.node)?;
        Ok(Self { root: fabric.node_root(&settings.node), fabric, settings, cards })
    }

    /// Whether the threads that post and poll should move packets too.
    pub fn callers_make_progress(&self) -> bool {
        self.settings.progress == Progress::Callers
    }

    pub fn refresh_counters(&self) {
        let refreshed =
            Client::connect(&self.fabric).and_then(|mut hub| hub.refresh_counters(&self.settings.node));
        if let Err(error) = refreshed {
            say(format_args!("hw_counters are out of date: {error}"));
        }
    }
}
