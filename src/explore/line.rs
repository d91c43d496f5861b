//! The command line of a trial, which is also the one that repeats it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use super::fault::Trial;
use crate::session::variables::quoted;

/// `explore` takes these options for itself, or gives each trial its own.
const OWN: [&str; 11] =
    ["pair", "budget", "jobs", "known", "keep", "timeout", "seed", "report", "junit", "quiet", "check"];
const OF_FIRST_RUN: [&str; 2] = ["trace", "capture"];

#[derive(Clone)]
pub struct GivenOption {
    pub name: String,
    pub value: Option<OsString>,
}

impl GivenOption {
    pub fn new(name: &str, value: impl Into<OsString>) -> Self {
        Self { name: name.into(), value: Some(value.into()) }
    }

    pub fn flag(name: &str) -> Self {
        Self { name: name.into(), value: None }
    }

    fn words(&self) -> Vec<OsString> {
        let option = OsString::from(format!("--{}", self.name));
        match &self.value {
            Some(value) if value.as_bytes().starts_with(b"-") => {
                vec![[&*option, value].join(OsStr::new("="))]
            }
            value => [option].into_iter().chain(value.clone()).collect(),
        }
    }
}

/// What all trials have in common.
pub struct BaseLine {
    subcommand: &'static str,
    options: Vec<GivenOption>,
    pub options_of_first_run: Vec<GivenOption>,
    command: Vec<OsString>,
}

impl BaseLine {
    pub fn new(subcommand: &'static str, given: &[GivenOption], command: &[OsString]) -> Self {
        let passed_on = given.iter().filter(|it| !OWN.contains(&&*it.name) && it.name != subcommand).cloned();
        let (options_of_first_run, mut options): (_, Vec<_>) =
            passed_on.partition(|it| OF_FIRST_RUN.contains(&&*it.name));
        options.push(GivenOption::flag("check"));
        Self { subcommand, options, options_of_first_run, command: command.into() }
    }

    /// Returns softefa's arguments.
    pub fn words(&self, trial: &Trial, time_limit: Duration, more: &[GivenOption]) -> Vec<OsString> {
        let mut options = self.options.clone();
        options.extend(trial.faults.iter().map(|fault| GivenOption::new("fault", fault.to_string())));
        if trial.is_random()
            || self.options.iter().any(|it| ["fault", "chaos", "config"].contains(&&*it.name))
        {
            options.push(GivenOption::new("seed", trial.seed.to_string()));
        }
        options.push(GivenOption::new("timeout", time_limit.as_secs_f64().to_string()));
        let options = options.iter().chain(more).flat_map(GivenOption::words);
        let separator = (!self.command.is_empty()).then(|| "--".into());
        [self.subcommand.into()]
            .into_iter()
            .chain(options)
            .chain(separator)
            .chain(self.command.clone())
            .collect()
    }

    /// Returns the line to paste into a shell.
    pub fn text(&self, trial: &Trial, time_limit: Duration) -> String {
        let quote = |word: OsString| match word.to_str().filter(|text| !text.contains(char::is_control)) {
            Some(text) => quoted(text),
            None => format!("$'{}'", word.as_bytes().escape_ascii()),
        };
        let words = self.words(trial, time_limit, &[]).into_iter().map(quote);
        ["softefa".into()].into_iter().chain(words).collect::<Vec<_>>().join(" ")
    }
}
