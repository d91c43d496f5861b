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
    /// `client` holds the hub.
    pub fn start(options: &'a InstrumentOptions, client: &mut Client) -> Result<Self> {
        let capture = options.capture.as_deref().map(Capture::prepare).transpose()?;
        capture.iter().try_for_each(|capture| client.capture(capture.spool()))?;
        if options.check {
            client.check()?;
        }
        Ok(Self { options, capture })
    }

    pub fn mark_allowed(&self, findings: &mut [FindingReport]) {
        findings.iter_mut().for_each(|finding| finding.allowed = self.options.allow.contains(&finding.kind));
    }

    /// Says so, if the findings fail the run.
    pub fn passes(&self, findings: &[FindingReport]) -> bool {
        let failing =
            findings.iter().filter(|it| self.options.check && it.severity == Severity::Misuse && !it.allowed);
        let mut kinds: Vec<_> = failing.map(|it| it.kind.to_string()).collect();
        kinds.dedup();
        if !kinds.is_empty() {
            say(format_args!("--check fails the run; `--allow {}` would let it pass", kinds.join(",")));
        }
        kinds.is_empty()
    }

    /// `snapshot` covers the whole fabric, since the start.
    pub fn write_capture(&mut self, snapshot: &[CardSnapshot]) -> Result<()> {
        let Some(capture) = self.capture.take() else { return Ok(()) };
        let sent = snapshot.iter().map(|card| card.counter(Counter::TxPkts)).fold(0, u64::saturating_add);
        let kept = capture.finish(sent)?;
        if kept < sent {
            say(format_args!("the capture lacks {} of {}", sent - kept, counted(sent, "packet")));
        }
        Ok(())
    }
}
