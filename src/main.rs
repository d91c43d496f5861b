//! The `softefa` command.

mod cli;
mod commands;
mod conformance;
mod containers;
mod exit;
mod explore;
mod exporter;
mod kubelet;
mod options;
mod rdma;
mod report;
mod scratch;
mod session;
mod stand_ins;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use softefa_os::panic;
use softefa_os::stderr::say;
use softefa_qemu::init;

use crate::cli::{Command, Parsed};
use crate::commands::{
    attach, device_plugin, doctor, fault, instances, manual, node, pair, run, serve, status, top, vfio_user,
    vm,
};
use crate::report::capture;
use crate::session::{mounts, panics, slurm, variables};
use crate::stand_ins::{nvidia_smi, ssh};

fn dispatch() -> Result<u8> {
    if init::is_this_process() {
        return init::run().map(|()| 0);
    }
    let own_path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    match own_path.file_name() {
        Some(name) if name == slurm::prolog::NAME => return slurm::prolog::run(&own_path),
        Some(name) if name == ssh::NAME => return Ok(ssh::run()),
        Some(name) if name == nvidia_smi::NAME => return nvidia_smi::run(),
        _ => {}
    }
    let Parsed::Command(command) = cli::parse()? else { return Ok(0) };
    match *command {
        Command::Status(_) | Command::Fault(_) if vm::is_call_from_guest() => {
            init::calls::call(&std::env::args().skip(1).collect::<Vec<_>>())
        }
        Command::Run(arguments) => run::run(&arguments),
        Command::Pair(arguments) => pair::run(&arguments),
        Command::Vm(arguments) => vm::run(&arguments),
        Command::Explore(arguments) => commands::explore::run(&arguments, &cli::given_options()),
        Command::VfioUser(arguments) => vfio_user::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Instances(arguments) => instances::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Dissector => Ok(std::io::stdout().write_all(capture::DISSECTOR.as_bytes()).map(|()| 0)?),
        Command::Fault(command) => fault::run(&command),
        Command::Node(command) => node::run(&command),
        Command::DockerArgs(arguments) => attach::docker_args(&arguments),
        Command::Cdi(arguments) => attach::cdi(&arguments),
        Command::DevicePlugin(arguments) => device_plugin::run(arguments),
        Command::Env(arguments) => attach::env(&arguments),
        Command::Conformance(command) => commands::conformance::run(&command),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::TryLibrary { subject, library } => Ok(doctor::trial::run(subject, &library)),
        Command::WriteManual { share } => manual::write(&Command::command(), &share),
        Command::WithMounts(arguments) => mounts::run(arguments),
        Command::SlurmHelper => slurm::helper::run(),
        Command::LaunchGuest { directory } => vm::launch_guest(&directory),
    }
}

fn main() -> ExitCode {
    panic::install_hook();
    panic::set_cleanup(|| {
        attach::stop_docker_if_waiting();
        panics::clean_up();
    });
    if let Some(scratch) = variables::enclosing_run() {
        panics::set_enclosing_run(scratch);
    }
    let result = dispatch();
    panic::halt_if_ending();
    ExitCode::from(result.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        attach::stop_docker_if_waiting();
        exit::FAILED
    }))
}
