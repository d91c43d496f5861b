//! What an exploration has found and covered: as text, as JSON, and for a CI system.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use softefa_fabric::topology::NodeName;
use softefa_os::stderr::printable;
use strum::IntoEnumIterator;

use super::bug::Bug;
use super::fault::{Trial, TrialKind};
use super::known::KnownBugs;
use super::line::BaseLine;
use super::plan::Planned;
use super::symptom::{Symptom, SymptomKind, Verdict};
use crate::exit;
use crate::report::ci::{self, Case, Outcome};
use crate::report::output::OutputFile;
use crate::report::survey::{Action, Point, Survey};
use crate::report::symbols::{SourceLocation, chain};
use crate::report::text::{counted, seconds};

const FOUND_BUGS: u8 = 1;
/// The text lists so many of the sites that were not struck, and of the trials that did not end.
const MAX_LISTED: usize = 5;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Complete,
    Budget,
    Interrupted,
    Error,
}

#[derive(Clone, Copy, Serialize)]
struct Coverage {
    kind: TrialKind,
    planned: usize,
    /// This includes those in which a rule never matched.
    tried: usize,
    missed: usize,
}

pub struct Results {
    pub ending: Ending,
    survey: Survey,
    known: KnownBugs,
    seed: u64,
    bugs: Vec<Bug>,
    coverage: BTreeMap<TrialKind, Coverage>,
    struck_sites: HashSet<(Action, u64)>,
    /// These trials ran out of time, but not for a reason that is surely a bug.
    unfinished: Vec<(Trial, Duration)>,
}

/// Users store this and script against it: add fields, and change none.
#[derive(Serialize)]
struct Report<'a> {
    format_version: u32,
    exit_status: u8,
    ending: Ending,
    seed: u64,
    bugs: &'a [BugReport<'a>],
    coverage: Vec<Coverage>,
    untried_sites: &'a [String],
    unfinished: &'a [String],
}

#[derive(Serialize)]
struct BugReport<'a> {
    name: &'a str,
    kind: SymptomKind,
    known: bool,
    description: &'a [String],
    frames: &'a [SourceLocation],
    rules: Vec<String>,
    /// This says what the rules strike, if it is one command or request.
    struck: Option<String>,
    line: String,
    trials: usize,
    runs: usize,
    repeats: usize,
    directory: String,
}

fn noun(action: Action) -> String {
    match action {
        Action::Command(opcode) => opcode.to_string().to_lowercase(),
        Action::Request { operation, .. } => operation.to_string(),
        Action::Serving(operation) => format!("incoming {operation}"),
        Action::PostingReceives => "post of receives".into(),
    }
}

/// Says what the first run did.
pub fn describe(survey: &Survey, duration: Duration) -> Vec<String> {
    let nodes =
        survey.nodes.iter().filter(|node| survey.points.iter().any(|it| it.node == node.name)).count();
    let rails: usize = survey.nodes.iter().map(|it| it.rails.len()).sum();
    let mut lines = vec![format!(
        "it passed in {:.2} s, on {} with traffic on {}",
        duration.as_secs_f64(),
        counted(nodes as u64, "node"),
        counted(rails as u64, "rail")
    )];
    for (title, is_command) in [("commands", true), ("requests", false)] {
        let is_listed = |it: &&Point| {
            matches!((it.action, is_command), (Action::Command(_), true) | (Action::Request { .. }, false))
        };
        let (mut counts, mut sites) = (BTreeMap::<_, u64>::new(), HashSet::new());
        for point in survey.points.iter().filter(is_listed) {
            *counts.entry(noun(point.action)).or_default() += point.count;
            sites.extend((point.site != 0).then_some(point.site));
        }
        let counts: Vec<_> = counts.iter().map(|(noun, count)| format!("{count} {noun}")).collect();
        let sites = if sites.is_empty() {
            String::new()
        } else {
            format!(" from {}", counted(sites.len() as u64, "call site"))
        };
        lines.push(format!(
            "  {title}{sites}: {}",
            if counts.is_empty() { "none".into() } else { counts.join(", ") }
        ));
    }
    if survey.dropped_events > 0 {
        lines.push("  that is only its start, since a trace has no room for the rest".into());
    }
    lines
}

impl Results {
    pub fn new(survey: Survey, plan: &[Planned], known: KnownBugs, seed: u64) -> Self {
        let planned = |kind| plan.iter().filter(|it| it.kind == kind).count();
        let coverage = TrialKind::iter()
            .map(|kind| (kind, Coverage { kind, planned: planned(kind), tried: 0, missed: 0 }));
        let (bugs, struck_sites, unfinished) = Default::default();
        Self {
            ending: Ending::Complete,
            survey,
            known,
            seed,
            bugs,
            coverage: coverage.collect(),
            struck_sites,
            unfinished,
        }
    }

    /// Returns up to `count` nodes that post requests.
    pub fn senders(&self, count: usize) -> Vec<NodeName> {
        let senders = self.survey.nodes.iter().filter(|node| node.rails.values().any(|&posted| posted > 0));
        senders.take(count).map(|it| it.name.clone()).collect()
    }

    pub fn count(&mut self, planned: &Planned, verdict: &Verdict, time_limit: Duration) {
        let is_missed = matches!(verdict, Verdict::Missed);
        self.coverage
            .entry(planned.kind)
            .and_modify(|it| (it.tried, it.missed) = (it.tried + 1, it.missed + usize::from(is_missed)));
        let point = planned.point.filter(|_| !is_missed).map(|index| &self.survey.points[index]);
        self.struck_sites.extend(point.map(|it| (it.action, it.site)));
        if matches!(verdict, Verdict::Unfinished) {
            self.note_unfinished(planned, time_limit);
        }
    }

    pub fn note_unfinished(&mut self, planned: &Planned, time_limit: Duration) {
        self.unfinished.push((planned.trial.clone(), time_limit));
    }

    /// Counts a trial for the bug that ends at the same place, and says whether there is one.
    pub fn add_to_its_bug(&mut self, symptom: &Symptom) -> bool {
        self.bugs.iter_mut().find(|it| it.symptom.is_like(symptom)).map(|bug| bug.trials += 1).is_some()
    }

    pub fn add_bug(&mut self, bug: Bug) -> &mut Bug {
        self.bugs.push(bug);
        self.bugs.last_mut().expect("one was just added")
    }

    pub fn progress(&self) -> String {
        let total = |of: fn(&Coverage) -> usize| self.coverage.values().map(of).sum::<usize>();
        format!(
            "{} of {} trials, {}",
            total(|it| it.tried),
            total(|it| it.planned),
            counted(self.bugs.len() as u64, "bug")
        )
    }

    fn describe_point(&self, point: &Point) -> String {
        let frames = self.survey.sites.get(&point.site).filter(|it| !it.is_empty());
        format!(
            "{} on {}{}",
            noun(point.action),
            point.node,
            frames.map_or(String::new(), |it| format!(", in {}", chain(it)))
        )
    }

    fn report_of<'a>(&self, bug: &'a Bug, line: &BaseLine) -> BugReport<'a> {
        let Bug { symptom: Symptom { kind, name, lines, frames, .. }, trial, trials, runs, repeats, .. } =
            bug;
        BugReport {
            name,
            kind: *kind,
            known: self.known.0.contains(name),
            description: lines,
            frames,
            rules: trial.rules(),
            struck: bug.point.map(|index| self.describe_point(&self.survey.points[index])),
            line: line.text(trial, bug.time_limit),
            trials: *trials,
            runs: *runs,
            repeats: *repeats,
            directory: bug.kept_in.display().to_string(),
        }
    }

    /// Prints the results, writes the files, and returns softefa's exit status.
    pub fn deliver(
        &self,
        line: &BaseLine,
        duration: Duration,
        report: Option<OutputFile>,
        junit: Option<OutputFile>,
    ) -> Result<u8> {
        let bugs: Vec<_> = self.bugs.iter().map(|bug| self.report_of(bug, line)).collect();
        let exit_status = match self.ending {
            Ending::Error => exit::FAILED,
            _ if bugs.iter().all(|it| it.known) => 0,
            _ => FOUND_BUGS,
        };
        let mut seen = self.struck_sites.clone();
        let untried = self.survey.points.iter().filter(|it| seen.insert((it.action, it.site)));
        let untried_sites: Vec<_> = untried.map(|point| self.describe_point(point)).collect();
        let unfinished: Vec<_> =
            self.unfinished.iter().map(|(trial, limit)| line.text(trial, *limit)).collect();
        let coverage = self.coverage.values().copied().collect();
        let whole = Report {
            format_version: 1,
            exit_status,
            ending: self.ending,
            seed: self.seed,
            bugs: &bugs,
            coverage,
            untried_sites: &untried_sites,
            unfinished: &unfinished,
        };

        let mut cases: Vec<_> = bugs.iter().map(BugReport::case).collect();
        let mut lines = Vec::new();
        for (bug, case) in bugs.iter().zip(&cases) {
            lines.push(format!("{}: {}", if bug.known { "known bug" } else { "bug" }, bug.name));
            lines.extend(case.lines.iter().map(|line| format!("  {line}")).chain([String::new()]));
        }
        lines.extend(self.coverage_lines(&whole, duration));
        let _ = lines.iter().try_for_each(|line| writeln!(io::stdout(), "{}", printable(line)));
        ci::annotate(&cases);
        cases.extend(
            whole
                .coverage
                .iter()
                .filter(|it| self.bugs.iter().all(|bug| bug.kind != it.kind))
                .map(Coverage::case),
        );
        let junit = junit.map_or(Ok(()), |file| ci::write_junit(file, "softefa explore", &cases));
        let report = report.map_or(Ok(()), |file| {
            file.write(|out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(&whole)?)?))
        });
        junit.and(report).map(|()| exit_status)
    }

    fn coverage_lines(&self, report: &Report, duration: Duration) -> Vec<String> {
        let (planned, others): (Vec<&Coverage>, _) = report.coverage.iter().partition(|it| it.planned > 0);
        let mut lines: Vec<_> =
            planned.iter().map(|it| format!("{:<15}{}", it.kind.to_string(), it.summary())).collect();
        if !others.is_empty() {
            let names: Vec<_> = others.iter().map(|it| it.kind.to_string()).collect();
            lines.push(format!("the program gives no occasion for: {}", names.join(", ")));
        }
        let unmet: Vec<_> = self
            .known
            .0
            .iter()
            .filter(|&name| report.bugs.iter().all(|it| it.name != name))
            .cloned()
            .collect();
        for (title, list) in [
            ("no fault struck these", report.untried_sites),
            ("these ran out of time without a verdict", report.unfinished),
            ("these known bugs did not show", &unmet),
        ] {
            lines.extend((!list.is_empty()).then(|| format!("{title}:")));
            lines.extend(list.iter().take(MAX_LISTED).map(|item| format!("  {item}")));
            lines
                .extend((list.len() > MAX_LISTED).then(|| format!("  and {} more", list.len() - MAX_LISTED)));
        }
        let ending = match self.ending {
            Ending::Complete => "all was tried",
            Ending::Budget => "the budget ran out",
            Ending::Interrupted => "interrupted",
            Ending::Error => "softefa could not go on",
        };
        let known = report.bugs.iter().filter(|it| it.known).count();
        let known = if known > 0 { format!(" ({known} known)") } else { String::new() };
        lines.push(format!(
            "{ending} after {}, with --seed {}: {}{known}",
            seconds(duration),
            self.seed,
            self.progress()
        ));
        lines
    }
}

impl Coverage {
    fn summary(&self) -> String {
        let missed = if self.missed > 0 {
            format!(", but in {} a rule never matched", self.missed)
        } else {
            String::new()
        };
        format!("{} of {} tried{missed}", self.tried, self.planned)
    }

    fn case(&self) -> Case {
        let outcome = if self.tried > self.missed { Outcome::Passed } else { Outcome::Skipped };
        Case { name: self.kind.to_string(), outcome, lines: vec![self.summary()], frames: Vec::new() }
    }
}

impl BugReport<'_> {
    fn case(&self) -> Case {
        let mut lines = self.description.to_vec();
        lines.extend(self.struck.iter().map(|point| format!("the fault struck: {point}")));
        let repeats = match self.runs {
            0 => "it was not run again".into(),
            runs => format!("this line repeated it in {} of {runs} runs", self.repeats),
        };
        lines.push(format!("{} ended here, and {repeats}:", counted(self.trials as u64, "trial")));
        lines.extend([format!("  {}", self.line), format!("its output is in {}", self.directory)]);
        let outcome = if self.known { Outcome::Skipped } else { Outcome::Failed };
        Case { name: self.name.into(), outcome, lines, frames: self.frames.to_vec() }
    }
}
