//! The `softefa` command.

mod cli;
mod guest;
mod pair;
mod report;
mod run;
mod scratch;
mod session;
mod summary;
mod supervisor;
mod vfio_user;

use std::process::ExitCode;

use anyhow::Result;
use softefa_fabric::say;
use softefa_qemu::init;

use crate::cli::{Command, Parsed};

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
    let Parsed::Command(command) = cli::parse()? else { return Ok(0) };
    match *command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Pair(arguments) => pair::run(&arguments),
        Command::Vm(arguments) => guest::run(&arguments),
        Command::VfioUser(arguments) => vfio_user::run(&arguments),
        Command::MonitorGuest { directory } => guest::monitor(&directory),
    }
}

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        exit::FAILED
    }))
}
