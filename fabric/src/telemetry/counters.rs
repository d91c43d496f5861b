//! A process's counters and credit. The hub maps them too, so they outlive `kill -9`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softefa_device_model::abi::{Counter, Operation};
use softefa_device_model::error::FailedWr;
use softefa_device_model::platform::MrUse;
use softefa_device_model::profile::Resource;
use strum::EnumCount;
use zerocopy::FromBytes;

use super::findings::Finding;
use super::log::FindingLog;
use super::resources::{ResEntry, ResTrack};
use super::snapshot::{CardSnapshot, DriverCounter, GpuCounter, STATUS_CODES};
use super::waits::{Sample, Samples};
use crate::topology::{CardId, MAX_CARDS, MAX_CARDS_PER_NODE, ProcessInfo};

/// A count with one writer, which therefore needs no locked instruction.
#[derive(FromBytes)]
#[repr(transparent)]
struct Count(AtomicU64);

impl Count {
    fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    fn add_to(&self, total: &mut u64) {
        *total = total.wrapping_add(self.0.load(Relaxed));
    }
}

/// One process's use of one card.
#[derive(FromBytes)]
#[repr(C)]
pub struct CardStats {
    /// The hub has granted these amounts and they are not in use. It takes them back when the card runs
    /// short, so limits are exact.
    credit: [AtomicU64; Resource::COUNT],
    depths: [AtomicU64; 2],
    port: [Count; Counter::COUNT],
    driver: [Count; DriverCounter::COUNT],
    gpu: [Count; GpuCounter::COUNT],
    errors: [Count; STATUS_CODES],
    /// This is indexed by requesting card, and then by operation.
    served: [[VolumeCount; Operation::COUNT]; MAX_CARDS],
}

#[derive(FromBytes)]
#[repr(C)]
struct VolumeCount {
    operations: Count,
    bytes: Count,
}

/// The memory in which a process keeps its telemetry.
#[derive(FromBytes)]
#[repr(C)]
pub struct ProcessStats {
    cards: [CardStats; MAX_CARDS_PER_NODE],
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

    /// Returns the counters of the card at that position on the node.
    #[inline]
    pub fn card(&self, position: usize) -> &CardStats {
        &self.cards[position]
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
        self.port[counter as usize].0.load(Relaxed)
    }

    pub(super) fn count_failure(&self, failure: &FailedWr) {
        self.errors[failure.cause.status() as usize].add(1);
        tracing::info!("{failure}");
    }

    /// Stores the result of [`Card::depths`](softefa_device_model::card::Card::depths).
    pub(super) fn set_depths(&self, depths: [u64; 2]) {
        self.depths.iter().zip(depths).for_each(|(to, depth)| to.store(depth, Relaxed));
    }

    pub fn add_depths_to(&self, snapshot: &mut CardSnapshot) {
        for (total, depth) in snapshot.depths.iter_mut().zip(&self.depths) {
            *total = total.saturating_add(depth.load(Relaxed));
        }
    }

    pub(super) fn count_served(&self, requester: CardId, operation: Operation, length: u32) {
        if let Some(served) = self.served.get(requester.index()) {
            let VolumeCount { operations, bytes } = &served[operation as usize];
            operations.add(1);
            bytes.add(length.into());
        }
    }

    pub fn credit(&self, resource: Resource) -> &AtomicU64 {
        &self.credit[resource as usize]
    }

    /// Adds the counts to `snapshot`, on a fabric of that many `cards`.
    pub fn add_to(&self, snapshot: &mut CardSnapshot, cards: usize) {
        let counts = self.port.iter().chain(&self.driver).chain(&self.gpu).chain(&self.errors);
        let totals = snapshot
            .port
            .iter_mut()
            .chain(&mut snapshot.driver)
            .chain(&mut snapshot.gpu)
            .chain(&mut snapshot.errors);
        counts.zip(totals).for_each(|(count, total)| count.add_to(total));

        for (requester, served) in (0..).map(CardId).zip(&self.served[..cards]) {
            if served.iter().any(|it| it.operations.0.load(Relaxed) != 0) {
                let totals = snapshot.served.entry(requester).or_default();
                for (count, total) in served.iter().zip(totals) {
                    count.operations.add_to(&mut total.operations);
                    count.bytes.add_to(&mut total.bytes);
                }
            }
        }
    }
}
