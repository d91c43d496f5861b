//! A process's counters, findings, objects, captures and traces. Using them needs no lock on its port.

pub mod capture;
mod card;
mod causes;
mod count;
mod counters;
mod findings;
mod log;
mod recorder;
mod resources;
mod served;
mod snapshot;
pub mod trace;
pub mod waits;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softefa_device_model::abi::{Gid, Operation};
use softefa_device_model::error::AdminError;
use softefa_device_model::platform::{Ack, Header, TxPacket};
use softefa_device_model::profile::Resource;
use softefa_os::shm::Shared;
use softefa_os::sync::locked;

use self::capture::CaptureWriter;
pub use self::card::{CardObserver, CardOwner, QpMaker};
use self::causes::Blockage;
pub use self::causes::Shortage;
pub use self::counters::{CardStats, ProcessStats};
pub use self::findings::{
    Aftermath, CallKind, CallSite, Finding, FindingDetail, FindingKey, Frame, Relevance, SourceFrame,
    fingerprint,
};
pub use self::recorder::MAX_OBJECTS_OF_SITE;
use self::recorder::{Flow, Recorder};
pub use self::resources::{ResEntry, ResRow};
use self::served::ServedIndex;
pub use self::snapshot::{CardSnapshot, DriverCounter, GpuCounter, StatsSnapshot, Volume};
use self::trace::{Detail, Tracer};
use crate::fault::SharedRules;
use crate::topology::{CardInfo, HostId, PortIndex, RouteTable};

/// What the ports of a process have in common.
pub(crate) struct ProcessTelemetry {
    stats: Shared<ProcessStats>,
    rules: Arc<SharedRules>,
    recorder: Mutex<Recorder>,
    /// This is set while the recorder must hear of requests that succeed.
    has_stalled_flows: AtomicBool,
    /// This is the hub's reason for the refusal that is on its way to the program.
    shortage: Mutex<Option<Box<Shortage>>>,
    /// These are the node's cards.
    cards: Vec<CardInfo>,
    capture_writer: Option<CaptureWriter>,
    tracer: Option<Arc<Tracer>>,
    /// This says that the tracer wants more than crashes.
    traces_events: bool,
}

impl ProcessTelemetry {
    pub fn new(
        stats: Shared<ProcessStats>,
        rules: Arc<SharedRules>,
        cards: Vec<CardInfo>,
        capture_writer: Option<CaptureWriter>,
        tracer: Option<Arc<Tracer>>,
    ) -> Self {
        let traces_events = tracer.as_ref().is_some_and(|it| it.detail >= Detail::Events);
        stats.finding_log.open();
        let (recorder, shortage) = Default::default();
        Self {
            stats,
            rules,
            recorder,
            has_stalled_flows: false.into(),
            shortage,
            cards,
            capture_writer,
            tracer,
            traces_events,
        }
    }

    pub fn credit(&self, card: usize, resource: Resource) -> &AtomicU64 {
        self.stats.credit(card, resource)
    }

    pub fn note_shortage(&self, shortage: Option<Box<Shortage>>) {
        *locked(&self.shortage) = shortage;
    }
}

/// A process's telemetry, as one of its ports writes it. Each port has counters of its own.
pub struct Telemetry {
    process: Arc<ProcessTelemetry>,
    routes: Arc<Shared<RouteTable>>,
    port: PortIndex,
    served: ServedIndex,
}

impl Telemetry {
    pub(crate) fn new(
        process: Arc<ProcessTelemetry>,
        routes: Arc<Shared<RouteTable>>,
        port: PortIndex,
    ) -> Self {
        process.stats.open_port(port);
        Self { process, routes, port, served: ServedIndex::default() }
    }

    pub fn card_info(&self, card: usize) -> &CardInfo {
        &self.process.cards[card]
    }

    #[inline]
    pub fn card(&self, card: usize) -> &CardStats {
        self.process.stats.card(self.port, card)
    }

    #[inline(always)]
    fn count_served(&self, card: usize, requester: Gid, operation: Operation, length: u32) {
        if let Some(requester) = self.routes.card(requester) {
            self.served.count(&self.process.stats.served, card, requester, operation, length);
        }
    }

    /// Counts a finding. It calls `describe` only for the first with that key.
    #[cold]
    pub fn record(&self, key: FindingKey<&'static str>, describe: impl FnOnce() -> FindingDetail) {
        locked(&self.process.recorder).record(&self.process.stats.finding_log, &key, describe);
    }

    #[cold]
    fn record_stall(
        &self,
        key: FindingKey<&'static str>,
        flow: Flow,
        describe: impl FnOnce() -> FindingDetail,
    ) {
        locked(&self.process.recorder).record_stall(&self.process.stats.finding_log, &key, flow, describe);
        self.process.has_stalled_flows.store(true, Relaxed);
    }

    #[inline]
    fn count_success(&self, flow: Flow) {
        self.process.stats.finding_log.count_request(self.port);
        if self.process.has_stalled_flows.load(Relaxed) {
            self.recover(flow);
        }
    }

    #[cold]
    fn recover(&self, flow: Flow) {
        let any_left = locked(&self.process.recorder).recover(&self.process.stats.finding_log, flow);
        self.process.has_stalled_flows.store(any_left, Relaxed);
    }

    /// Notes that the process has made an object, and so has got past its earlier refusals.
    pub fn count_object(&self) {
        self.process.stats.finding_log.count_object();
    }

    /// Returns the fix for a command that the card has just refused.
    pub fn fix_for_refusal(&self, card: usize, error: &AdminError) -> Option<String> {
        let CardInfo { profile, instance, .. } = &self.process.cards[card];
        match locked(&self.process.shortage).take() {
            Some(shortage) if *error == AdminError::Exhausted(shortage.resource) => {
                Some(shortage.to_string())
            }
            _ => error.fix(profile, instance.as_deref()),
        }
    }

    /// Looks at once, because rules end and links heal before a run does.
    fn blockage(&self, card: usize, peer: Gid, operation: Option<Operation>) -> Option<Blockage> {
        let (_, table) = self.process.rules.published.read().unwrap_or_default();
        let own = &self.process.cards[card];
        let is_remote = HostId::of(peer) != HostId::of(own.gid);
        Blockage::find(
            &table,
            &self.process.rules.rule_stats,
            operation,
            own,
            card,
            self.routes.card(peer)?,
            is_remote,
        )
    }

    /// Lists an object for `rdma resource`. `index` must be one of the lowest that are free, or the object's
    /// own.
    pub fn list(&self, index: usize, card: usize, item: ResEntry) {
        self.process.stats.restrack.set(index, Some((card, item)));
    }

    pub fn unlist(&self, index: usize) {
        self.process.stats.restrack.set(index, None);
    }

    #[inline]
    fn capture(&self, card: usize, packet: &TxPacket) {
        if let Some(writer) = &self.process.capture_writer {
            writer.push(self.process.cards[card].gid, packet);
        }
    }

    #[inline]
    fn capture_ack(&self, card: usize, header: &Header, ack: Ack) {
        if let Some(writer) = &self.process.capture_writer {
            writer.push_ack(self.process.cards[card].gid, header, ack);
        }
    }

    pub fn tracer(&self) -> Option<&Arc<Tracer>> {
        self.process.tracer.as_ref()
    }

    /// Returns how long the rules hold up a call that posts receives to the card.
    pub fn receive_delay(&self, card: usize) -> Duration {
        self.process.rules.receive_delay((&self.card_info(card).node, card))
    }

    /// Records the status with which the process is exiting.
    pub fn set_exit_status(&self, status: u8) {
        self.process.stats.exit_status.store(ProcessStats::HAS_EXITED | u64::from(status), Relaxed);
    }

    /// Writes out the captured packets, for a process that is about to exit.
    pub fn finish_capture(&self) {
        if let Some(writer) = &self.process.capture_writer {
            writer.finish();
        }
    }
}
