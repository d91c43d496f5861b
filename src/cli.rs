//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use clap::{Args, Parser};
use softefa_fabric::{MAX_CARDS, MAX_CARDS_PER_NODE, NodeName, environment};
use softefa_qemu::server::AdminApi;

use crate::guest::{self, GuestOptions};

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
    #[command(hide = true)]
    MonitorGuest { directory: PathBuf },
}

#[derive(Args)]
pub struct Run {
    /// The node to run on, made on first use [default: node0, or that of an enclosing run]
    #[arg(long, value_name = "NAME")]
    pub node: Option<NodeName>,

    #[command(flatten)]
    pub common: Common,

    #[command(flatten)]
    pub command: UserCommand,
}

#[derive(Args)]
#[command(mut_args(|it| if it.get_help_heading() == Some(guest::HEADING) { it.requires("vm") } else { it }))]
pub struct Pair {
    /// The server's node, and if given again the client's [default: node0, node1]
    #[arg(long, value_name = "NAME")]
    pub node: Vec<NodeName>,

    /// Run each side in a QEMU guest
    #[arg(long)]
    pub vm: bool,

    #[command(flatten)]
    pub common: Common,

    #[command(flatten)]
    pub command: UserCommand,

    #[command(flatten)]
    pub guest: GuestOptions,
}

#[derive(Args)]
pub struct Vm {
    /// The guest's node, which it has to itself
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,

    #[command(flatten)]
    pub common: Common,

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
    pub common: Common,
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

#[derive(Args, Clone)]
pub struct Common {
    /// Make node0 to node<N-1>; `run` deals a launcher's ranks over them in turn
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_CARDS as i64))]
    pub nodes: Option<u32>,

    /// Give each node this many cards [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_CARDS_PER_NODE as i64))]
    pub cards: Option<u8>,

    /// Join the fabric in this directory, or host one there [default: a private one]
    #[arg(long, value_name = "DIR", env = environment::FABRIC, hide_env_values = true)]
    pub fabric: Option<OsString>,

    /// Fail unless a card carried data
    #[arg(long)]
    pub require_traffic: bool,

    /// End everything after this long, with exit status 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// Write the counters to this file, as JSON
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

pub enum Parsed {
    Command(Box<Command>),
    /// Help or the version was asked for, and printed.
    Answered,
}

pub fn parse() -> Result<Parsed> {
    const NO_COMMAND: &str = "no command to run; try `softefa run -- ibv_devinfo`, or see `softefa --help`";
    let error = match Command::try_parse() {
        Ok(command) => return Ok(Parsed::Command(Box::new(command))),
        Err(error) => error,
    };
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            let _ = error.print();
            Ok(Parsed::Answered)
        }
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => bail!(NO_COMMAND),
        ErrorKind::MissingRequiredArgument if on_one_line(&error).contains("<COMMAND>") => bail!(NO_COMMAND),
        _ => bail!("{}; see `softefa --help`", on_one_line(&error)),
    }
}

/// clap's cause and suggestion, without its usage text.
fn on_one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let parts = lines.filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"));
    parts
        .map(|line| line.trim_start_matches("error: ").trim_start_matches("tip: "))
        .collect::<Vec<_>>()
        .join("; ")
        .replace(":; ", ": ")
}
