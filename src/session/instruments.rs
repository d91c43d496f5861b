//! `--check` and `--capture`, for a run or for a lasting fabric.

use anyhow::Result;
use softefa_device_model::abi::Counter;
use softefa_device_model::error::Severity;
use softefa_fabric::control::Client;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_os::stderr::say;

use crate::options::instruments::InstrumentOptions;
use crate::report::capture::Capture;
use crate::report::findings::FindingReport;
use crate::report::text::counted;

pub struct Instruments<'a> {
    options: &'a InstrumentOptions,
    capture: Option<Capture>,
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
        Ok(Self { options, capture })
    }

    pub fn mark_allowed(&self, findings: &mut [FindingReport]) {
        for finding in findings {
            finding.allowed = self.options.allow.contains(&finding.kind);
        }
    }

    /// Returns the line to print if `--check` fails the run.
    pub fn reason_to_fail(&self, findings: &[FindingReport]) -> Option<String> {
        let failing =
            findings.iter().filter(|it| self.options.check && it.severity == Severity::Misuse && !it.allowed);
        let mut kinds: Vec<_> = failing.map(|it| it.kind).collect();
        kinds.sort_unstable();
        kinds.dedup();
        let kinds: Vec<_> = kinds.iter().map(ToString::to_string).collect();
        if kinds.is_empty() {
            return None;
        }
        Some(format!("--check fails the run; `--allow {}` would let it pass", kinds.join(",")))
    }

    /// `stats` are the counts of the processes that were captured.
    pub fn write_capture(&mut self, stats: &[CardSnapshot]) -> Result<()> {
        let Some(capture) = self.capture.take() else { return Ok(()) };
        let sent = stats.iter().map(|card| card.counter(Counter::TxPkts)).fold(0, u64::saturating_add);
        let kept = capture.finish(sent)?;
        if kept < sent {
            say(format_args!("the capture lacks {} of {}", sent - kept, counted(sent, "packet")));
        }
        Ok(())
    }
}
