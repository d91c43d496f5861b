//! The end of a run: why it hung, what it did, and whether that makes it fail.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use softefa_fabric::telemetry::{CardSnapshot, StatsSnapshot};
use softefa_fabric::topology::NodeName;
use softefa_os::stderr::say;

use super::Session;
use crate::exit;
use crate::options::demands::DemandOptions;
use crate::report::crashes::Crash;
use crate::report::demands::RunTraffic;
use crate::report::findings::FindingReport;
use crate::report::observation::{Observation, TimeOut};
use crate::report::survey::Survey;
use crate::report::symbols::Symbols;
use crate::report::waits::{Scope, USUAL_MIN_AGE, Waits};
use crate::report::{Report, findings, summary};

/// The terminal's interrupt reaches the run's processes when it reaches us, so they may be gone this long.
const INTERRUPT_DELAY: Duration = Duration::from_millis(500);

/// The summary names this many programs and libraries that have lost the shim.
const MAX_BYPASSES: usize = 3;

/// What the hub has counted since the run began.
struct Counts {
    fabric: StatsSnapshot,
    /// These are the counts of the run's own processes.
    own: Vec<CardSnapshot>,
    /// The run was given these nodes, or has had a process on them.
    nodes: Vec<NodeName>,
}

pub(super) struct Verdict {
    pub report: Report,
    /// These are the counts of the run's own processes.
    pub own: Vec<CardSnapshot>,
    /// Each says why the run fails although its commands have succeeded.
    pub failures: Vec<String>,
    /// This says that the cards were hardly used.
    warning: Option<String>,
}

impl Session<'_> {
    /// Says that the time is up, and why. Call it while the run's processes are still there.
    pub(super) fn time_out(&mut self) -> u8 {
        let timeout = self.options.timeout.unwrap_or_default();
        let event = format!("timed out after {} s", timeout.as_secs_f64());
        let (lines, is_data_moving) =
            self.explain_hang(&event, USUAL_MIN_AGE.min(timeout / 2), false).unwrap_or((vec![event], false));
        lines.iter().take(if self.options.quiet { 1 } else { usize::MAX }).for_each(say);
        let frames = self.waits.iter().flatten().map(|it| it.frames.clone()).find(|it| !it.is_empty());
        self.timed_out = Some(TimeOut { is_data_moving, lines, frames: frames.unwrap_or_default() });
        exit::TIMED_OUT
    }

    /// Says what the run was waiting for when it was interrupted, if for anything.
    pub(super) fn on_interrupt(&mut self) {
        if !std::mem::replace(&mut self.interrupted, true)
            && let Ok((lines, _)) = self.explain_hang("interrupted", USUAL_MIN_AGE, true)
            && self.waits.as_ref().is_some_and(|waits| !waits.is_empty())
            && !self.options.quiet
        {
            lines.into_iter().for_each(say);
        }
    }

    /// Returns the lines to print, and whether data was still moving.
    fn explain_hang(
        &mut self,
        event: &str,
        min_age: Duration,
        is_interrupt: bool,
    ) -> Result<(Vec<String>, bool)> {
        self.waits = Some(Vec::new());
        let counts = self.counts()?;
        let scope = Scope {
            min_age,
            is_ours: &|node| counts.nodes.contains(node),
            run: Some(self.id),
            overdue_run: (!is_interrupt).then(|| self.started.elapsed()),
            interrupted_within: if is_interrupt { INTERRUPT_DELAY } else { Duration::ZERO },
        };
        let waits = Waits::find(self.client(), &mut Symbols::default(), &scope)?;
        let earlier_error = if waits.has_definite_cause() {
            None
        } else {
            findings::likeliest_error(&self.findings(&counts, true)?)
        };
        let lines = waits.verdict(event, earlier_error);
        self.waits = Some(waits.list);
        Ok((lines, waits.is_data_moving))
    }

    fn counts(&mut self) -> Result<Counts> {
        let id = self.id;
        self.client().ask_hosts()?;
        let own = self.client().run_snapshot(id)?;
        let mut fabric = self.client().snapshot()?;
        CardSnapshot::subtract_all(&mut fabric, &self.stats_at_start);
        let mut nodes = self.nodes.clone();
        for card in &own {
            if !nodes.contains(&card.card.node) {
                nodes.push(card.card.node.clone());
            }
        }
        Ok(Counts { fabric, own, nodes })
    }

    /// A run on someone else's fabric reports only on its own nodes.
    fn is_ours(&self, counts: &Counts, node: &NodeName) -> bool {
        self.membership.is_host() || counts.nodes.contains(node)
    }

    fn findings(&mut self, counts: &Counts, has_failed: bool) -> Result<Vec<FindingReport>> {
        let id = self.id;
        let (own, mut all) = (self.client().run_findings(id)?, self.client().findings()?);
        all.retain(|it| it.last_at >= self.started_at);
        let mut findings = findings::reports(&own, &all, &counts.fabric, &mut Symbols::default());
        self.instruments.mark_allowed(&mut findings);
        if has_failed {
            findings::put_cause_first(&mut findings);
        }
        Ok(findings)
    }

    /// Judges a run whose commands have ended with `status`. It prints nothing.
    pub(super) fn verdict(&mut self, status: u8) -> Result<Verdict> {
        match self.verdict_from_hub(status) {
            Err(_) if self.client().check_connection().is_err() => Ok(self.verdict_without_hub(status)),
            verdict => verdict,
        }
    }

    /// What cannot be confirmed does not pass.
    fn verdict_without_hub(&self, status: u8) -> Verdict {
        let DemandOptions { require_traffic, require } = &self.options.demands;
        let has_demands = self.is_checked() || *require_traffic || !require.is_empty();
        let failure = (status == 0 && has_demands)
            .then(|| "without them, the run cannot show that it meets --check or its demands".into());
        let exit_status = if failure.is_some() { exit::FAILED } else { status };
        let lost = "the hub ended before the run did, so the counters and findings are lost".into();
        Verdict {
            report: Report { exit_status, hub_lost: true, ..Report::new(&[], |_| true) },
            own: Vec::new(),
            failures: [lost].into_iter().chain(failure).collect(),
            warning: None,
        }
    }

    fn verdict_from_hub(&mut self, status: u8) -> Result<Verdict> {
        let counts = self.counts().context("cannot read the counters")?;
        let mut rules = self.client().rules()?;
        rules.retain(|rule| self.membership.is_host() || self.rule_ids.contains(&rule.id));
        let mut report = Report {
            exit_status: status,
            faults: rules.into_iter().map(Into::into).collect(),
            findings: self.findings(&counts, status != 0)?,
            waits: self.waits.clone().unwrap_or_default(),
            ..Report::new(&counts.fabric, |card| self.is_ours(&counts, &card.node))
        };
        let traffic = RunTraffic::new(&counts.fabric, &counts.own, &counts.nodes);
        let mut failures = Vec::new();
        if status == 0 {
            failures.extend(self.instruments.reason_to_fail(&report.findings));
            failures.extend(traffic.unmet(&self.options.demands));
        }
        if !failures.is_empty() {
            report.exit_status = exit::FAILED;
        }
        let may_be_hollow = report.exit_status == 0
            && (self.options.hub.node_count.is_some() || self.options.spans_allocation);
        let warning = match self.waits {
            // The run has not ended by itself, and what it was waiting for has been said.
            Some(_) => None,
            None => summary::no_traffic_line(&report).or_else(|| traffic.warning().filter(|_| may_be_hollow)),
        };
        Ok(Verdict { report, own: counts.own, failures, warning })
    }

    /// `status` is the one that the verdict was given.
    pub(super) fn print(&self, Verdict { report, failures, warning, .. }: &Verdict, status: u8) {
        if !self.options.quiet {
            summary::lines(report, status != 0).iter().chain(warning).for_each(say);
            if status != 0 || report.traffic.is_empty() {
                let bypasses = self.bypasses.take();
                bypasses.lines().collect::<BTreeSet<_>>().into_iter().take(MAX_BYPASSES).for_each(say);
            }
        }
        failures.iter().for_each(say);
        if report.exit_status != 0
            && let Some(line) = summary::seed_line(report)
        {
            say(line);
        }
    }

    /// Only a trace records crashes. Those after `ended_at` come of the signals with which softefa ends a run.
    pub(super) fn first_crash(&self, ended_at: u64) -> Option<Crash> {
        let crashes = Crash::all(&self.instruments.events().0, &mut Symbols::default());
        let first = crashes.into_iter().next().filter(|it| it.time < ended_at);
        first.iter().flat_map(Crash::lines).filter(|_| !self.options.quiet).for_each(say);
        first
    }

    pub(super) fn write_observation(&self, report: &Report, crash: Option<Crash>) -> Result<()> {
        let Some(path) = &self.options.instruments.observation else { return Ok(()) };
        let survey = self.options.instruments.survey.then(|| {
            let (events, dropped) = self.instruments.events();
            Survey::new(&events, dropped, &mut Symbols::default())
        });
        let observation = Observation::new(report, crash, self.timed_out.clone(), survey);
        Ok(std::fs::write(path, serde_json::to_vec(&observation)?)?)
    }

    pub(super) fn write_report(&mut self, report: &Report) -> Result<()> {
        let Some(file) = self.report_file.take() else { return Ok(()) };
        file.write(|out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(report)?)?))
    }
}
