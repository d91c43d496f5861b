//! The `softefa` command.

mod cli;
mod pair;
mod process_tree;
mod report;
mod run;
mod scratch;
mod session;
mod summary;
mod supervisor;

use std::io::Write;
use std::process::ExitCode;

use crate::cli::{Command, Parsed};

/// Exit statuses of our own, as in `timeout` and `env`.
mod exit {
    pub const TIMED_OUT: u8 = 124;
    pub const FAILED: u8 = 125;
    pub const CANNOT_EXECUTE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
}

/// One line on stderr. Stdout belongs to the command, and a closed stderr is no reason to fail.
fn say(message: impl std::fmt::Display) {
    let mut line = String::from("softefa: ");
    for c in message.to_string().chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    let _ = std::io::stderr().write_all((line + "\n").as_bytes());
}

fn main() -> ExitCode {
    let status = cli::parse().and_then(|parsed| match parsed {
        Parsed::Answered => Ok(0),
        Parsed::Command(Command::Run(arguments)) => run::run(&arguments),
        Parsed::Command(Command::Pair(arguments)) => pair::run(&arguments),
    });
    ExitCode::from(status.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        exit::FAILED
    }))
}
