//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
use softefa_device_model::Instance;
use softefa_fabric::{MAX_CARDS, MAX_CARDS_PER_NODE, NodeName, NodeSpec, environment};
use softefa_qemu::server::AdminApi;

use crate::doctor::trial::Subject;
use crate::fault::{Fault, FaultOptions};
use crate::guest::{self, GuestOptions};
use crate::instances;
use crate::links::LinkOptions;
use crate::observer::InstrumentOptions;

/// Runs unmodified EFA software on emulated cards, without hardware, kernel modules or root.
#[derive(Parser)]
#[command(name = "softefa", version)]
pub enum Command {
    /// Run a command that sees the cards of one node, as do its children
    Run(Run),
    /// Run a command as the server on node0 and, once it listens, as the client on node1
    ///
    /// The client gets the server's address as its last argument.
    Pair(Pair),
    /// Run a command in a QEMU guest, on the kernel's own efa driver
    Vm(Vm),
    /// Serve a card to your own QEMU, and print the options that attach it
    VfioUser(VfioUser),
    /// Keep a fabric for containers, guests, other runs and other hosts, until interrupted
    Serve(Serve),
    /// List a fabric's nodes, cards, processes, counters and findings
    Status(Status),
    /// Watch a fabric's traffic and findings
    Top(Top),
    /// List the instance types, or print the profile of one
    Instances(Instances),
    /// Print the Wireshark dissector for --capture
    Dissector,
    /// Add, list or clear the fault rules of a running fabric
    #[command(subcommand)]
    Fault(Fault),
    /// Print the options that give a Docker container the cards of a node
    DockerArgs(DockerArgs),
    /// Print a Container Device Interface spec, for --device softefa.dev/efa=NODE
    Cdi(Cdi),
    /// Print the variables that attach a shell or a process to a node
    Env(Env),
    /// Say whether this machine, or a program, can be served
    Doctor(Doctor),
    #[command(hide = true)]
    MonitorGuest { directory: PathBuf },
    #[command(hide = true)]
    TryLibrary { subject: Subject, library: OsString },
    #[command(hide = true)]
    WriteManual { share: PathBuf },
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub fabric: FabricOption,

    #[command(flatten)]
    pub hub_config: HubOptions,
    #[command(flatten)]
    pub instruments: InstrumentOptions,
    #[command(flatten)]
    pub links: LinkOptions,
}

#[derive(Args)]
pub struct Instances {
    /// A type, or the file of a profile
    #[arg(value_name = "TYPE", value_parser = instances::argument)]
    pub instance: Option<Instance>,
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub fabric: FabricOption,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub fabric: FabricOption,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Wait this long for the hub to start, and to link with each --peer
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub wait: Option<Duration>,
}

#[derive(Args)]
pub struct DockerArgs {
    #[command(flatten)]
    pub fabric: FabricOption,

    /// The node, made on first use
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,

    #[command(flatten)]
    pub spec: NodeSpecOptions,
}

#[derive(Args)]
pub struct Cdi {
    /// A node to list, made on first use [default: all, or else node0 and node1]
    #[arg(long, value_name = "NAME")]
    pub node: Vec<NodeName>,

    #[command(flatten)]
    pub spec: NodeSpecOptions,

    #[command(flatten)]
    pub fabric: FabricOption,
}

#[derive(Args)]
pub struct Env {
    /// Print a JSON object in place of shell commands
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub target: DockerArgs,
}

#[derive(Args)]
pub struct Doctor {
    /// A program to look at; it is not run
    #[arg(trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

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
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_CARDS_PER_NODE as i64))]
    pub cards: Option<u8>,
}

impl NodeSpecOptions {
    pub fn get(&self) -> NodeSpec {
        NodeSpec { instance: self.instance.clone().map(Box::new), cards: self.cards.map(Into::into) }
    }
}

#[derive(Args, Clone, Default)]
pub struct HubOptions {
    /// Make node0 to node<N-1>; a run makes them look like hosts, and deals a launcher's ranks over them
    #[arg(long = "nodes", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_CARDS as i64))]
    pub count: Option<u32>,

    /// Take nodes, security groups and faults from this file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    #[command(flatten)]
    pub spec: NodeSpecOptions,

    #[command(flatten)]
    pub faults: FaultOptions,
}

impl HubOptions {
    pub fn numbered(&self) -> impl Iterator<Item = NodeName> {
        (0..self.count.unwrap_or(0)).map(NodeName::numbered)
    }
}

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

#[derive(Args)]
#[command(mut_args(|it| if it.get_help_heading() == Some(guest::HEADING) { it.requires("vm") } else { it }))]
pub struct Pair {
    /// The server's node, and if given again the client's [default: node0, node1]
    #[arg(long, value_name = "NAME")]
    pub node: Vec<NodeName>,

    /// A shell command for the server, in place of COMMAND
    #[arg(long, value_name = "CMD", requires = "client", conflicts_with = "words")]
    pub server: Option<String>,

    /// A shell command for the client, in which {server} stands for the server's address
    #[arg(long, value_name = "CMD", requires = "server")]
    pub client: Option<String>,

    /// End the server when the client has ended
    #[arg(long)]
    pub stop_server: bool,

    /// Run each side in a QEMU guest
    #[arg(long)]
    pub vm: bool,

    #[command(flatten)]
    pub common: RunOptions,

    /// The program and its arguments
    #[arg(value_name = "COMMAND", required_unless_present_any = ["server", "client"], trailing_var_arg = true)]
    pub words: Vec<OsString>,

    #[command(flatten)]
    pub guest: GuestOptions,
}

#[derive(Args)]
pub struct Vm {
    /// The guest's node, which it has to itself
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,

    #[command(flatten)]
    pub common: RunOptions,

    #[command(flatten)]
    pub command: UserCommand,

    #[command(flatten)]
    pub guest: GuestOptions,
}

#[derive(Args)]
pub struct VfioUser {
    /// Where to listen; give it once for each card
    #[arg(long, value_name = "PATH", required = true)]
    pub socket: Vec<PathBuf>,

    /// The guest's node, which it has to itself
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,

    #[command(flatten)]
    pub api: AdminApiOption,

    #[command(flatten)]
    pub common: RunOptions,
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
    pub hub_config: HubOptions,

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

    /// Fail unless a card carried data
    #[arg(long)]
    pub require_traffic: bool,

    /// End everything after this long, with exit status 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// Write the counters and findings to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Print no summary
    #[arg(long, short)]
    pub quiet: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let seconds = text.parse().ok().filter(|&seconds| seconds > 0.0 && seconds <= YEAR);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a positive number of seconds, such as 30 or 0.5, up to a year")
}
