//! The groups of options that several commands share, and the files that they name.

mod config;
pub mod demands;
pub mod faults;
pub mod instances;
pub mod instruments;
pub mod links;
mod system;
pub mod toml_file;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use softefa_device_model::profile::Instance;
use softefa_fabric::environment;
use softefa_fabric::topology::{MAX_CARDS, MAX_CARDS_PER_NODE, NodeName, NodeSpec};
use softefa_os::quantity;
use softefa_qemu::server::AdminApi;

use self::demands::DemandOptions;
use self::faults::FaultOptions;
use self::instruments::InstrumentOptions;
use self::system::SystemOptions;

#[derive(Args)]
pub struct FabricOption {
    /// The fabric's directory [default: ./softefa-fabric]
    #[arg(long, value_name = "DIR", env = environment::FABRIC, hide_env_values = true)]
    fabric: Option<OsString>,
}

impl FabricOption {
    pub fn path(&self) -> PathBuf {
        self.fabric.clone().filter(|path| !path.is_empty()).unwrap_or("softefa-fabric".into()).into()
    }
}

#[derive(Args, Clone, Default)]
pub struct NodeSpecOptions {
    /// The EC2 instance type of new nodes, or the file of a profile [default: one recent card]
    #[arg(long, value_name = "TYPE", value_parser = instances::argument)]
    pub instance: Option<Instance>,

    /// The number of cards of new nodes [default: that of the instance type]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_CARDS_PER_NODE as i64))]
    pub cards: Option<u8>,
    #[command(flatten)]
    pub system: SystemOptions,
}

impl NodeSpecOptions {
    pub fn to_spec(&self) -> NodeSpec {
        NodeSpec {
            instance: self.instance.clone().map(Box::new),
            cards: self.cards.map(Into::into),
            system: self.system.to_system(),
        }
    }
}

#[derive(Args, Clone, Default)]
pub struct HubOptions {
    /// Make node0 to node<N-1>; a run makes them look like hosts, and deals a launcher's ranks over them
    #[arg(long = "nodes", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_CARDS as i64))]
    pub node_count: Option<u32>,

    /// Take nodes, security groups and faults from this file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    #[command(flatten)]
    pub node_spec: NodeSpecOptions,

    #[command(flatten)]
    pub faults: FaultOptions,
}

impl HubOptions {
    /// Returns the nodes that `--nodes` asks for.
    pub fn numbered_nodes(&self) -> impl Iterator<Item = NodeName> {
        (0..self.node_count.unwrap_or(0)).map(NodeName::numbered)
    }
}

#[derive(Args)]
pub struct AdminApiOption {
    /// The newest format of admin queue that the card offers: 0.1, 0.2 or 0.3
    #[arg(long, value_name = "VERSION", default_value_t)]
    #[arg(value_parser = |text: &str| text.parse::<AdminApi>().or(Err("give 0.1, 0.2 or 0.3")))]
    pub admin_api: AdminApi,
}

#[derive(Args)]
pub struct UserCommand {
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    pub words: Vec<OsString>,
}

#[derive(Args, Clone, Default)]
pub struct RunOptions {
    #[command(flatten)]
    pub hub: HubOptions,

    #[command(flatten)]
    pub instruments: InstrumentOptions,
    /// Give programs the memory of the instance type's GPUs, in place of any real ones
    #[arg(long)]
    pub gpus: bool,
    /// Make libfabric use the cards within a node too, and not shared memory
    #[arg(long)]
    pub no_shm: bool,

    /// Join the fabric in this directory, or host one there [default: a private one]
    #[arg(long, value_name = "DIR", env = environment::FABRIC, hide_env_values = true)]
    pub fabric: Option<OsString>,

    #[command(flatten)]
    pub demands: DemandOptions,

    /// End everything after this long, with exit status 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// Write the counters and findings to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Print no summary
    #[arg(long, short)]
    pub quiet: bool,

    /// Only `run` has the option for this.
    #[arg(skip)]
    pub spans_allocation: bool,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    quantity::seconds(text)
        .filter(|time| !time.is_zero() && *time <= YEAR)
        .ok_or("give a positive number of seconds, or a time such as 500ms or 10m, up to a year")
}
