//! A process's counters and credit. The hub maps them too, so they outlive `kill -9`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use softefa_device_model::abi::Counter;
use softefa_device_model::error::FailedWr;
use softefa_device_model::platform::MrUse;
use softefa_device_model::profile::Resource;
use strum::EnumCount;
use zerocopy::FromBytes;

use super::count::Count;
use super::findings::Finding;
use super::log::FindingLog;
use super::resources::{ResEntry, ResTrack};
use super::served::ServedTable;
use super::snapshot::{CardSnapshot, DriverCounter, GpuCounter, STATUS_CODES};
use super::waits::{Sample, Samples};
use crate::topology::{MAX_CARDS_PER_NODE, MAX_PORTS, PortIndex, ProcessInfo};

/// One port's use of one card.
#[derive(FromBytes)]
#[repr(C)]
pub struct CardStats {
    depths: [AtomicU64; 2],
    port: [Count; Counter::COUNT],
    driver: [Count; DriverCounter::COUNT],
    gpu: [Count; GpuCounter::COUNT],
    errors: [Count; STATUS_CODES],
}

/// The memory in which a process keeps its telemetry.
#[derive(FromBytes)]
#[repr(C)]
pub struct ProcessStats {
    /// The hub has granted these amounts of each card, and they are not in use. It takes them back when the
    /// card runs short, so limits are exact.
    credit: [[AtomicU64; Resource::COUNT]; MAX_CARDS_PER_NODE],
    /// The hub reads the counters of this many ports, because even a read takes a page.
    ports: AtomicUsize,
    cards: [[CardStats; MAX_CARDS_PER_NODE]; MAX_PORTS],
    pub(super) served: ServedTable,
    pub(super) finding_log: FindingLog,
    pub(super) restrack: ResTrack,
    pub(super) samples: Samples,
    pub(super) exit_status: AtomicU64,
}

impl ProcessStats {
    pub(super) const HAS_EXITED: u64 = 1 << u8::BITS;

    /// Returns the status that the process gave to `exit`, if it called that with a card open.
    pub fn exit_status(&self) -> Option<u8> {
        self.exit_status.load(Relaxed).checked_sub(Self::HAS_EXITED)?.try_into().ok()
    }

    /// Returns the latest sample of what the process is waiting for, and its age.
    pub fn sample(&self) -> Option<(Duration, Sample)> {
        self.samples.read()
    }

    pub(super) fn open_port(&self, port: PortIndex) {
        self.ports.fetch_max(port.index() + 1, Relaxed);
    }

    #[inline]
    pub(super) fn card(&self, port: PortIndex, position: usize) -> &CardStats {
        &self.cards[port.index()][position % MAX_CARDS_PER_NODE]
    }

    fn of_each_port(&self, position: usize) -> impl Iterator<Item = &CardStats> {
        self.cards.iter().take(self.ports.load(Relaxed)).map(move |cards| &cards[position])
    }

    pub fn credit(&self, position: usize, resource: Resource) -> &AtomicU64 {
        &self.credit[position][resource as usize]
    }

    /// Adds the counts of the card at `position` on the node to `snapshot`, on a fabric of that many `cards`.
    pub fn add_to(&self, position: usize, snapshot: &mut CardSnapshot, cards: usize) {
        self.of_each_port(position).for_each(|stats| stats.add_to(snapshot));
        self.served.add_to(position, snapshot, cards);
    }

    pub fn add_depths_to(&self, position: usize, snapshot: &mut CardSnapshot) {
        for stats in self.of_each_port(position) {
            for (total, depth) in snapshot.depths.iter_mut().zip(&stats.depths) {
                *total = total.saturating_add(depth.load(Relaxed));
            }
        }
    }

    /// Merges this process's findings into `findings`. `info` describes the process.
    pub fn add_findings_to(&self, findings: &mut Vec<Finding>, info: &ProcessInfo) {
        self.finding_log.add_to(findings, info);
    }

    /// Lists the process's objects, each with the position of its card.
    pub fn resources(&self) -> impl Iterator<Item = (usize, ResEntry)> {
        self.restrack.items()
    }
}

impl CardStats {
    #[inline]
    pub fn count(&self, counter: Counter, amount: u64) {
        self.port[counter as usize].add(amount);
    }

    pub fn count_driver(&self, counter: DriverCounter) {
        self.driver[counter as usize].add(1);
    }

    pub fn count_gpu(&self, counter: GpuCounter, bytes: u64) {
        self.gpu[counter as usize].add(bytes);
    }

    pub fn count_gpu_dma(&self, MrUse { length, direction, is_loopback, .. }: MrUse) {
        self.count_gpu(direction.into(), length as u64);
        if is_loopback {
            self.count_gpu(GpuCounter::Loopback, length as u64);
        }
    }

    pub fn total(&self, counter: Counter) -> u64 {
        self.port[counter as usize].get()
    }

    pub(super) fn count_failure(&self, failure: &FailedWr) {
        self.errors[failure.cause.status() as usize].add(1);
        tracing::info!("{failure}");
    }

    /// Stores the result of [`Card::depths`](softefa_device_model::card::Card::depths).
    pub(super) fn set_depths(&self, depths: [u64; 2]) {
        self.depths.iter().zip(depths).for_each(|(to, depth)| to.store(depth, Relaxed));
    }

    fn add_to(&self, snapshot: &mut CardSnapshot) {
        let counts = self.port.iter().chain(&self.driver).chain(&self.gpu).chain(&self.errors);
        let totals = snapshot
            .port
            .iter_mut()
            .chain(&mut snapshot.driver)
            .chain(&mut snapshot.gpu)
            .chain(&mut snapshot.errors);
        counts.zip(totals).for_each(|(count, total)| count.add_to(total));
    }
}
