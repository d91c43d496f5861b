//! The `softefa` command.

mod attach;
mod capture;
mod cli;
mod config;
mod doctor;
mod fault;
mod findings;
mod gpus;
mod guest;
mod hub_files;
mod instances;
mod links;
mod manual;
mod observer;
mod output;
mod pair;
mod place;
mod report;
mod run;
mod scratch;
mod serve;
mod session;
mod ssh;
mod status;
mod summary;
mod supervisor;
mod symbols;
mod toml_file;
mod top;
mod usage;
mod variables;
mod vfio_user;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use softefa_fabric::say;
use softefa_qemu::init;

use crate::cli::Command;
use crate::usage::Parsed;

/// Exit statuses of our own, as in `timeout` and `env`.
mod exit {
    pub const TIMED_OUT: u8 = 124;
    pub const FAILED: u8 = 125;
    pub const CANNOT_EXECUTE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
}

fn dispatch() -> Result<u8> {
    if init::is_this_process() {
        return init::run().map(|()| 0);
    }
    match std::env::args_os().next().as_deref().map(Path::new).and_then(Path::file_name) {
        Some(name) if name == ssh::NAME => return Ok(ssh::run()),
        Some(name) if name == gpus::SMI => return gpus::run_smi(),
        _ => {}
    }
    let Parsed::Command(command) = usage::parse()? else { return Ok(0) };
    match *command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Pair(arguments) => pair::run(&arguments),
        Command::Vm(arguments) => guest::run(&arguments),
        Command::VfioUser(arguments) => vfio_user::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Instances(arguments) => instances::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Dissector => Ok(std::io::stdout().write_all(capture::DISSECTOR.as_bytes()).map(|()| 0)?),
        Command::Fault(command) => fault::run(&command),
        Command::DockerArgs(arguments) => attach::docker_args(&arguments),
        Command::Cdi(arguments) => attach::cdi(&arguments),
        Command::Env(arguments) => attach::env(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::TryLibrary { subject, library } => Ok(doctor::trial::run(subject, &library)),
        Command::WriteManual { share } => manual::write(&share),
        Command::MonitorGuest { directory } => guest::monitor(&directory),
    }
}

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        attach::stop_docker_if_waiting();
        exit::FAILED
    }))
}
