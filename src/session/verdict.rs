//! The end of a run: why it hung, what it did, and whether that makes it fail.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use softefa_fabric::telemetry::{CardSnapshot, Finding, StatsSnapshot};
use softefa_fabric::topology::NodeName;
use softefa_os::stderr::say;

use super::Session;
use crate::exit;
use crate::report::demands::RunTraffic;
use crate::report::findings::FindingReport;
use crate::report::symbols::Symbols;
use crate::report::waits::{Scope, USUAL_MIN_AGE, Waits};
use crate::report::{Report, findings, summary};

/// The terminal's interrupt reaches the run's processes when it reaches us, so they may be gone this long.
const INTERRUPT_DELAY: Duration = Duration::from_millis(500);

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
    /// This covers the whole fabric.
    pub stats: StatsSnapshot,
    /// Each says why the run fails although its commands have succeeded.
    failures: Vec<String>,
    /// This says that the cards were hardly used.
    warning: Option<String>,
}

impl Session<'_> {
    /// Says that the time is up, and why. Call it while the run's processes are still there.
    pub(super) fn time_out(&mut self) -> u8 {
        let timeout = self.options.timeout.unwrap_or_default();
        let event = format!("timed out after {} s", timeout.as_secs_f64());
        let lines = self.explain_hang(&event, USUAL_MIN_AGE.min(timeout / 2), false).unwrap_or(vec![event]);
        lines.into_iter().take(if self.options.quiet { 1 } else { usize::MAX }).for_each(say);
        exit::TIMED_OUT
    }

    /// Says what the run was waiting for when it was interrupted, if for anything.
    pub(super) fn on_interrupt(&mut self) {
        if !std::mem::replace(&mut self.interrupted, true)
            && let Ok(lines) = self.explain_hang("interrupted", USUAL_MIN_AGE, true)
            && self.waits.as_ref().is_some_and(|waits| !waits.is_empty())
            && !self.options.quiet
        {
            lines.into_iter().for_each(say);
        }
    }

    fn explain_hang(&mut self, event: &str, min_age: Duration, is_interrupt: bool) -> Result<Vec<String>> {
        self.waits = Some(Vec::new());
        let counts = self.counts()?;
        let is_host = self.hub.is_some();
        let scope = Scope {
            min_age,
            is_ours: &|node| is_host || counts.nodes.contains(node),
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
        Ok(lines)
    }

    fn counts(&mut self) -> Result<Counts> {
        let id = self.id;
        let own = self.client().run_snapshot(id)?;
        let mut fabric = self.client().snapshot()?;
        for (now, then) in fabric.iter_mut().zip(&self.stats_at_start) {
            now.subtract(then);
        }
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
        self.hub.is_some() || counts.nodes.contains(node)
    }

    fn findings(&mut self, counts: &Counts, has_failed: bool) -> Result<Vec<FindingReport>> {
        let mut findings = self.client().findings()?;
        findings::subtract(&mut findings, &self.findings_at_start);
        let is_ours = |it: &Finding| self.is_ours(counts, &it.node);
        let mut findings = findings::reports(&findings, &counts.fabric, &mut Symbols::default(), is_ours);
        self.instruments.mark_allowed(&mut findings);
        if has_failed {
            findings::put_cause_first(&mut findings);
        }
        Ok(findings)
    }

    /// Judges a run whose commands have ended with `status`. It prints nothing.
    pub(super) fn verdict(&mut self, status: u8) -> Result<Verdict> {
        let counts = self.counts().context("cannot read the counters")?;
        let mut rules = self.client().rules()?;
        rules.retain(|rule| self.hub.is_some() || self.rule_ids.contains(&rule.id));
        let mut report = Report {
            exit_status: status,
            faults: rules.into_iter().map(Into::into).collect(),
            findings: self.findings(&counts, status != 0)?,
            waits: self.waits.clone().unwrap_or_default(),
            ..Report::new(&counts.fabric, |card| card.host.is_none() && self.is_ours(&counts, &card.node))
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
        let may_be_hollow = report.exit_status == 0 && self.options.hub.node_count.is_some();
        let warning = match self.waits {
            // The run has not ended by itself, and what it was waiting for has been said.
            Some(_) => None,
            None => summary::no_traffic_line(&report).or_else(|| traffic.warning().filter(|_| may_be_hollow)),
        };
        Ok(Verdict { report, stats: counts.fabric, failures, warning })
    }

    /// `status` is the one that the verdict was given.
    pub(super) fn print(&self, Verdict { report, failures, warning, .. }: &Verdict, status: u8) {
        if !self.options.quiet {
            summary::lines(report, status != 0).iter().chain(warning).for_each(say);
        }
        failures.iter().for_each(say);
        if report.exit_status != 0
            && let Some(line) = summary::seed_line(report)
        {
            say(line);
        }
    }

    pub(super) fn write_report(&mut self, report: &Report) -> Result<()> {
        let Some(file) = self.report_file.take() else { return Ok(()) };
        file.write(|out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(report)?)?))
    }
}
