//! Reads the command line, and says in one line what is wrong with it.

use anyhow::{Result, bail};
use clap::Parser;
use clap::error::ErrorKind;

use crate::cli::Command;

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
