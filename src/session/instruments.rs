//! `--check`, `--capture`, `--trace` and `--junit`, for a run or for a lasting fabric.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use softefa_device_model::abi::Counter;
use softefa_fabric::control::Client;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_fabric::telemetry::trace::{Detail, Event, Trace};
use softefa_os::stderr::say;

use crate::options::instruments::InstrumentOptions;
use crate::report::capture::Capture;
use crate::report::ci::{self, Case, Outcome};
use crate::report::findings::FindingReport;
use crate::report::output::OutputFile;
use crate::report::text::counted;
use crate::report::timeline;

pub struct Instruments<'a> {
    options: &'a InstrumentOptions,
    capture: Option<Capture>,
    trace: Option<Trace>,
    timeline: Option<OutputFile>,
    junit: Option<OutputFile>,
}

impl<'a> Instruments<'a> {
    /// Turns the instruments on. `client` must be one that keeps the hub alive.
    pub fn start(options: &'a InstrumentOptions, client: &mut Client) -> Result<Self> {
        let capture = options.capture.as_deref().map(Capture::prepare).transpose()?;
        if let Some(capture) = &capture {
            client.capture(capture.spool())?;
        }
        if options.check {
            client.check()?;
        }
        let timeline = OutputFile::prepare_if_given(&options.trace, "--trace")?;
        let junit = OutputFile::prepare_if_given(&options.junit, "--junit")?;
        let wanted = [
            (options.survey, Detail::Sites),
            (timeline.is_some(), Detail::Events),
            (options.observation.is_some(), Detail::Crashes),
        ];
        let mut trace = None;
        if let Some(detail) = wanted.into_iter().find_map(|(is_wanted, detail)| is_wanted.then_some(detail)) {
            let (made, fd) = Trace::create(detail).context("cannot make room for a trace")?;
            client.trace(fd.as_fd())?;
            trace = Some(made);
        }
        Ok(Self { options, capture, trace, timeline, junit })
    }

    pub fn mark_allowed(&self, findings: &mut [FindingReport]) {
        for finding in findings {
            finding.allowed = self.options.allow.contains(&finding.kind);
        }
    }

    /// Returns the line to print if `--check` fails the run.
    pub fn reason_to_fail(&self, findings: &[FindingReport]) -> Option<String> {
        let failing = findings.iter().filter(|it| self.options.check && it.fails_check());
        let mut kinds: Vec<_> = failing.map(|it| it.kind).collect();
        kinds.sort_unstable();
        kinds.dedup();
        let kinds: Vec<_> = kinds.iter().map(ToString::to_string).collect();
        if kinds.is_empty() {
            return None;
        }
        Some(format!("--check fails the run; `--allow {}` would let it pass", kinds.join(",")))
    }

    /// Returns the events of the trace so far, and how many did not fit.
    pub fn events(&self) -> (Vec<Event<'static>>, u64) {
        self.trace.as_ref().map_or((Vec::new(), 0), |trace| (trace.events(), trace.dropped()))
    }

    /// Writes the files that were asked for. `stats` are the counts of the processes that were watched, and
    /// `reasons` say why the `status` is not zero.
    pub fn finish(
        &mut self,
        stats: &[CardSnapshot],
        findings: &[FindingReport],
        status: u8,
        reasons: Vec<String>,
    ) -> Result<()> {
        let mut cases = Case::of_findings(findings, status != 0, self.options.check);
        // `explore` makes its own annotations.
        if self.options.observation.is_none() {
            ci::annotate(&cases);
        }
        let outcome = if status == 0 { Outcome::Passed } else { Outcome::Failed };
        let lines = reasons.into_iter().chain([format!("the exit status is {status}")]).collect();
        cases.insert(0, Case { name: "the run".into(), outcome, lines, frames: Vec::new() });
        let junit = self.junit.take().map_or(Ok(()), |file| ci::write_junit(file, "softefa", &cases));
        junit.and(self.write_timeline(findings)).and(self.write_capture(stats))
    }

    fn write_timeline(&mut self, findings: &[FindingReport]) -> Result<()> {
        let Some(file) = self.timeline.take() else { return Ok(()) };
        let (events, dropped) = self.events();
        if dropped > 0 {
            say(format_args!("the trace is full, and lacks {}", counted(dropped, "later event")));
        }
        file.write(|out| Ok(timeline::write(out, &events, findings, dropped)?))
    }

    fn write_capture(&mut self, stats: &[CardSnapshot]) -> Result<()> {
        let Some(capture) = self.capture.take() else { return Ok(()) };
        let sent = stats.iter().map(|card| card.counter(Counter::TxPkts)).fold(0, u64::saturating_add);
        let kept = capture.finish(sent)?;
        if kept < sent {
            say(format_args!("the capture lacks {} of {}", sent - kept, counted(sent, "packet")));
        }
        Ok(())
    }
}
