//! Decides whether a trial has shown a bug, and at which place the program has ended.

use std::collections::HashSet;

use nix::libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use serde::Serialize;
use softefa_device_model::error::FindingKind;

use super::fault::Trial;
use super::sanitizer;
use crate::report::crashes::signal_name;
use crate::report::observation::Observation;
use crate::report::symbols::{SourceLocation, chain};

const CRASH_SIGNALS: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];
/// So many of the innermost frames say where a program has ended.
const FRAMES_OF_PLACE: usize = 2;
/// A guest's launcher tells of a panic with these words.
const PANIC: &str = "the guest's kernel panicked: ";
const LONGEST_PLACE: usize = 120;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SymptomKind {
    Sanitizer,
    Kernel,
    Crash,
    Misuse,
    Hang,
    /// The program has failed under faults that it should have survived.
    Failure,
}

#[derive(Clone)]
pub struct Symptom {
    pub kind: SymptomKind,
    /// This has no line numbers, so that it outlasts edits in a list of known bugs.
    pub name: String,
    /// Trials with the same kind and place have met the same bug.
    place: String,
    pub lines: Vec<String>,
    pub frames: Vec<SourceLocation>,
}

pub enum Verdict {
    /// The program has passed, or has failed cleanly where it may.
    Clean,
    /// A rule never matched, so the trial has shown nothing.
    Missed,
    /// Data was still moving when the time was up.
    Unfinished,
    Bug(Symptom),
}

/// The lines that the program prints when all is well, without their numbers.
#[derive(Default)]
pub struct UsualOutput(HashSet<String>);

impl UsualOutput {
    pub fn new(output: &str) -> Self {
        Self(output.lines().map(without_numbers).collect())
    }

    fn first_other_line<'a>(&self, output: &'a str) -> Option<&'a str> {
        let is_programs = |line: &&str| !line.starts_with("softefa: ") && line.contains(char::is_alphabetic);
        output.lines().filter(is_programs).find(|line| !self.0.contains(&without_numbers(line)))
    }
}

/// Puts `N` for each word with a digit in it, since those differ from run to run.
fn without_numbers(line: &str) -> String {
    let line = line
        .split(|c: char| c.is_whitespace() || c.is_control())
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    let pieces = line.split_inclusive(|c: char| !c.is_alphanumeric()).flat_map(|piece| {
        let (word, separator) = piece.split_at(piece.trim_end_matches(|c: char| !c.is_alphanumeric()).len());
        [if word.contains(|c: char| c.is_ascii_digit()) { "N" } else { word }, separator]
    });
    pieces.flat_map(str::chars).take(LONGEST_PLACE).collect::<String>().trim_end().into()
}

fn without_parameters(function: &str) -> String {
    function
        .split_once('(')
        .filter(|(name, _)| !name.is_empty() && !name.ends_with(':'))
        .map_or(function, |it| it.0)
        .into()
}

impl Symptom {
    /// `otherwise` names the place if there are no frames.
    fn new(kind: SymptomKind, lines: Vec<String>, frames: Vec<SourceLocation>, otherwise: String) -> Self {
        let innermost = &frames[..frames.len().min(FRAMES_OF_PLACE)];
        let functions: Vec<_> = innermost
            .iter()
            .map(|it| it.function.as_deref().map_or_else(|| it.to_string(), without_parameters))
            .collect();
        let (name, place) = if frames.is_empty() {
            (format!("{kind}: {otherwise}"), otherwise)
        } else {
            (format!("{kind} in {}", functions.join(" < ")), chain(innermost))
        };
        Self { kind, name, place, lines, frames }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (self.kind, &self.place) == (other.kind, &other.place)
    }
}

pub fn judge(trial: &Trial, observation: &Observation, output: &str, usual: &UsualOutput) -> Verdict {
    use SymptomKind::*;
    let bug = |kind, lines, frames, otherwise| Verdict::Bug(Symptom::new(kind, lines, frames, otherwise));
    let Observation { exit_status, matched, crash, misuse, time_out, .. } = observation;
    let last_words = usual.first_other_line(output);
    let with_last_words = |mut lines: Vec<String>| {
        lines.extend(last_words.map(|line| format!("  its first unusual line of output: {}", line.trim())));
        lines
    };
    let otherwise =
        || last_words.map_or_else(|| format!("status {exit_status} without a word"), without_numbers);
    let mut own_lines = output.lines().filter(|line| line.starts_with("softefa: "));
    let panic = own_lines.find_map(|line| line.split_once(PANIC));
    let fatal_signal = Some(i32::from(*exit_status) - 128).filter(|it| CRASH_SIGNALS.contains(it));

    if let Some((headline, frames)) = sanitizer::report(output) {
        let lines = [headline.into()]
            .into_iter()
            .chain((!frames.is_empty()).then(|| format!("  in {}", chain(&frames))));
        bug(Sanitizer, lines.collect(), frames, without_numbers(headline))
    } else if let Some(report) = misuse.as_ref().filter(|it| it.kind == FindingKind::KernelReport) {
        let message = report.lines[0].split_once(": ").map_or(&*report.lines[0], |it| it.1);
        bug(Kernel, report.lines.clone(), report.frames.clone(), without_numbers(message))
    } else if let Some((_, reason)) = panic {
        bug(Kernel, vec![format!("{PANIC}{reason}")], Vec::new(), without_numbers(reason))
    } else if let Some(crash) = crash {
        bug(Crash, with_last_words(crash.lines()), crash.frames.clone(), otherwise())
    } else if let Some(signal) = fatal_signal {
        bug(
            Crash,
            with_last_words(vec![format!("the command died of {}", signal_name(signal))]),
            Vec::new(),
            otherwise(),
        )
    } else if let Some(misuse) = misuse {
        bug(Misuse, misuse.lines.clone(), misuse.frames.clone(), misuse.kind.to_string())
    } else if let Some(time_out) = time_out {
        if time_out.is_data_moving {
            return Verdict::Unfinished;
        }
        let cause = time_out.lines.first().and_then(|line| line.split_once(": "));
        // If the cause is a finding, its kind says enough.
        let cause = cause.and_then(|(_, cause)| cause.split_inclusive(']').next());
        let otherwise = last_words.or(cause).map_or_else(otherwise, without_numbers);
        bug(Hang, with_last_words(time_out.lines.clone()), time_out.frames.clone(), otherwise)
    } else if *exit_status != 0 && trial.is_survivable() {
        let headline =
            format!("the run ended with status {exit_status}, although a correct program survives this");
        bug(Failure, with_last_words(vec![headline]), Vec::new(), otherwise())
    } else if trial.rules().iter().all(|rule| matched.contains(rule)) {
        Verdict::Clean
    } else {
        Verdict::Missed
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_and_spacing_do_not_tell_lines_apart() {
        assert_eq!(super::without_numbers(" a.c:12:  got 0x7fé, not\t3\r"), "a.c:N: got N, not N");
    }
}
