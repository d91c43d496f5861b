//! What a process writes down about itself, usable beside its port.

pub mod capture;
mod card;
mod counters;
mod findings;
mod resources;
mod snapshot;

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use softefa_device_model::abi::{Gid, Operation};
use softefa_device_model::platform::TxPacket;
use softefa_os::shm::Shared;
use softefa_os::sync::locked;

use self::capture::CaptureWriter;
pub use self::card::{CardObserver, CardOwner};
pub use self::counters::{CardStats, ProcessStats};
use self::findings::GROUPS;
pub use self::findings::{CallKind, CallSite, Finding, FindingDetail, FindingKey, Frame, Relevance};
pub use self::resources::{ResEntry, ResRow};
pub use self::snapshot::{CardSnapshot, DriverCounter, GpuCounter, StatsSnapshot, Volume};
use crate::topology::RouteTable;

pub struct Telemetry {
    pub(crate) stats: Shared<ProcessStats>,
    routes: Arc<Shared<RouteTable>>,
    /// Each with its place in the journal.
    groups: Mutex<FxHashMap<FindingKey<&'static str>, usize>>,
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
        Self { stats, routes, gids, groups: Mutex::default(), capture_writer }
    }

    pub fn card(&self, card: usize) -> &CardStats {
        &self.stats.cards[card]
    }

    #[inline]
    pub fn count_served(&self, card: usize, requester: Gid, operation: Operation, length: u32) {
        self.routes.card(requester).inspect(|&it| self.card(card).count_served(it, operation, length));
    }

    /// Counts a finding. Only the first of its group is described.
    #[cold]
    pub fn record(&self, group: FindingKey<&'static str>, describe: impl FnOnce() -> FindingDetail) {
        let mut groups = locked(&self.groups);
        let next = groups.len();
        if next < GROUPS && !groups.contains_key(&group) {
            self.stats.finding_log.begin(next, &group, describe());
            groups.insert(group.clone(), next);
        }
        groups.get(&group).inspect(|&&index| self.stats.finding_log.count(index));
    }

    /// `slot` is one of the lowest that are free, or the item's own.
    pub fn list(&self, slot: usize, card: usize, item: ResEntry) {
        self.stats.restrack.set(slot, Some((card, item)));
    }

    pub fn unlist(&self, slot: usize) {
        self.stats.restrack.set(slot, None);
    }

    #[inline]
    pub fn capture(&self, card: usize, packet: &TxPacket) {
        if let Some(writer) = &self.capture_writer {
            writer.push(self.gids[card], packet);
        }
    }

    /// For a process that is about to exit.
    pub fn finish_capture(&self) {
        if let Some(writer) = &self.capture_writer {
            writer.finish();
        }
    }
}
