//! A process's counters, findings, objects and captured packets. They can be used without locking its port.

pub mod capture;
mod card;
mod counters;
mod findings;
mod resources;
mod snapshot;
pub mod waits;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use softefa_device_model::abi::{Gid, Operation};
use softefa_device_model::platform::TxPacket;
use softefa_os::shm::Shared;
use softefa_os::sync::locked;

use self::capture::CaptureWriter;
pub use self::card::{CardObserver, CardOwner};
pub use self::counters::{CardStats, ProcessStats};
use self::findings::MAX_KEYS;
pub use self::findings::{CallKind, CallSite, Finding, FindingDetail, FindingKey, Frame, Relevance};
pub use self::resources::{ResEntry, ResRow};
pub use self::snapshot::{CardSnapshot, DriverCounter, GpuCounter, StatsSnapshot, Volume};
use crate::topology::RouteTable;

pub struct Telemetry {
    stats: Shared<ProcessStats>,
    routes: Arc<Shared<RouteTable>>,
    /// Maps each key to its entry in the finding log.
    log_indexes: Mutex<FxHashMap<FindingKey<&'static str>, usize>>,
    /// These are the addresses of the node's cards.
    gids: Vec<Gid>,
    capture_writer: Option<CaptureWriter>,
}

impl Telemetry {
    pub(crate) fn new(
        stats: Shared<ProcessStats>,
        routes: Arc<Shared<RouteTable>>,
        gids: Vec<Gid>,
        capture_writer: Option<CaptureWriter>,
    ) -> Self {
        Self { stats, routes, gids, log_indexes: Mutex::default(), capture_writer }
    }

    pub fn card(&self, card: usize) -> &CardStats {
        self.stats.card(card)
    }

    #[inline]
    fn count_served(&self, card: usize, requester: Gid, operation: Operation, length: u32) {
        if let Some(requester) = self.routes.card(requester) {
            self.card(card).count_served(requester, operation, length);
        }
    }

    /// Counts a finding. It calls `describe` only for the first with that key.
    #[cold]
    pub fn record(&self, key: FindingKey<&'static str>, describe: impl FnOnce() -> FindingDetail) {
        let mut log_indexes = locked(&self.log_indexes);
        let next = log_indexes.len();
        if next < MAX_KEYS && !log_indexes.contains_key(&key) {
            self.stats.finding_log.begin(next, &key, describe());
            log_indexes.insert(key.clone(), next);
        }
        if let Some(&index) = log_indexes.get(&key) {
            self.stats.finding_log.count(index);
        }
    }

    /// Lists an object for `rdma resource`. `index` must be one of the lowest that are free, or the object's
    /// own.
    pub fn list(&self, index: usize, card: usize, item: ResEntry) {
        self.stats.restrack.set(index, Some((card, item)));
    }

    pub fn unlist(&self, index: usize) {
        self.stats.restrack.set(index, None);
    }

    #[inline]
    fn capture(&self, card: usize, packet: &TxPacket) {
        if let Some(writer) = &self.capture_writer {
            writer.push(self.gids[card], packet);
        }
    }

    /// Records the status with which the process is exiting.
    pub fn set_exit_status(&self, status: u8) {
        self.stats.exit_status.store(ProcessStats::HAS_EXITED | u64::from(status), Relaxed);
    }

    /// Writes out the captured packets, for a process that is about to exit.
    pub fn finish_capture(&self) {
        if let Some(writer) = &self.capture_writer {
            writer.finish();
        }
    }
}
