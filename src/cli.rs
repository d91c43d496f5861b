//! The list of commands. It reads the command line, and says in one line what is wrong with it.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::explore::line::GivenOption;
use anyhow::{Result, bail};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, Parser};

use crate::commands::attach::{Cdi, DockerArgs, Env};
use crate::commands::conformance::Conformance;
use crate::commands::device_plugin::DevicePlugin;
use crate::commands::doctor::Doctor;
use crate::commands::doctor::trial::Subject;
use crate::commands::explore::Explore;
use crate::commands::fault::Fault;
use crate::commands::instances::Instances;
use crate::commands::node::Node;
use crate::commands::pair::Pair;
use crate::commands::run::Run;
use crate::commands::serve::Serve;
use crate::commands::status::Status;
use crate::commands::top::Top;
use crate::commands::vfio_user::VfioUser;
use crate::commands::vm::Vm;
use crate::session::mounts::WithMounts;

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
    /// Run a command again and again under faults, and report those that break it
    ///
    /// It takes the options of `run`, or with --pair or --vm those of `pair` or `vm`. It has no --fabric, --mount,
    /// --slurm or --disk, and --timeout is the limit for one trial.
    Explore(Explore),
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
    /// Add, list or remove the nodes of a running fabric
    #[command(subcommand)]
    Node(Node),
    /// Print the options that give a Docker container the cards of a node
    DockerArgs(DockerArgs),
    /// Print a Container Device Interface spec, for --device softefa.dev/efa=NODE
    Cdi(Cdi),
    /// Give the pods of this Kubernetes host cards, as the resource vpc.amazonaws.com/efa
    DevicePlugin(DevicePlugin),
    /// Print the variables that attach a shell or a process to a node
    Env(Env),
    /// Say whether this machine, or a program, can be served
    Doctor(Doctor),
    /// Record what a real card does, and compare softefa with it
    #[command(subcommand)]
    Conformance(Conformance),
    #[command(hide = true)]
    LaunchGuest { directory: PathBuf },
    #[command(hide = true)]
    TryLibrary { subject: Subject, library: OsString },
    #[command(hide = true)]
    WriteManual { share: PathBuf },
    #[command(hide = true)]
    WithMounts(WithMounts),
    #[command(hide = true)]
    SlurmHelper,
}

pub enum Parsed {
    Command(Box<Command>),
    /// Help or the version was asked for, and printed.
    Printed,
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
            Ok(Parsed::Printed)
        }
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => match std::env::args_os().nth(1) {
            Some(name) => bail!("{0} needs a subcommand; see `softefa {0} --help`", name.display()),
            None => bail!(NO_COMMAND),
        },
        ErrorKind::MissingRequiredArgument if on_one_line(&error).contains("<COMMAND>") => bail!(NO_COMMAND),
        _ => bail!("{}; see `softefa --help`", on_one_line(&error)),
    }
}

/// Returns the options that the subcommand was given on the command line, in their order.
pub fn given_options() -> Vec<GivenOption> {
    let command = Command::command();
    let matches = command.clone().get_matches();
    let Some((name, matches)) = matches.subcommand() else { return Vec::new() };
    let mut given = Vec::new();
    for option in command.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments) {
        let id = option.get_id().as_str();
        if let (Some(name), Some(ValueSource::CommandLine)) = (option.get_long(), matches.value_source(id)) {
            let values = matches
                .get_raw(id)
                .into_iter()
                .flatten()
                .map(|it| option.get_action().takes_values().then(|| it.into()));
            let indices = matches.indices_of(id).into_iter().flatten();
            given.extend(indices.zip(values.map(|value| GivenOption { name: name.into(), value })));
        }
    }
    given.sort_by_key(|&(index, _)| index);
    given.into_iter().map(|(_, option)| option).collect()
}

/// Returns clap's cause and suggestion, without its usage text.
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
