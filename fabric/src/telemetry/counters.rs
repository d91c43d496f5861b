//! A process's counters and credit. The hub maps them too, so they outlive `kill -9`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softefa_device_model::abi::{Counter, Operation};
use softefa_device_model::error::FailedWr;
use softefa_device_model::profile::Resource;
use strum::EnumCount;
use zerocopy::FromBytes;

use super::findings::FindingLog;
use super::resources::ResTrack;
use super::snapshot::{CardSnapshot, DriverCounter, GpuCounter, STATUS_CODES, Volume};
use crate::topology::{CardId, MAX_CARDS, MAX_CARDS_PER_NODE};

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
    /// Granted and not in use. The hub takes it back when the card runs short, so limits are exact.
    credit: [AtomicU64; Resource::COUNT],
    depths: [AtomicU64; 2],
    port: [Count; Counter::COUNT],
    driver: [Count; DriverCounter::COUNT],
    gpu: [Count; GpuCounter::COUNT],
    errors: [Count; STATUS_CODES],
    /// Operations and bytes, by requesting card.
    served: [[[Count; 2]; Operation::COUNT]; MAX_CARDS],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct ProcessStats {
    /// In the order of the node's cards.
    pub cards: [CardStats; MAX_CARDS_PER_NODE],
    pub finding_log: FindingLog,
    pub restrack: ResTrack,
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

    pub fn total(&self, counter: Counter) -> u64 {
        self.port[counter as usize].0.load(Relaxed)
    }

    pub fn count_failure(&self, failure: &FailedWr) {
        self.errors[failure.cause.status() as usize].add(1);
        tracing::info!("{failure}");
    }

    /// Those of [`Card::depths`](softefa_device_model::card::Card::depths).
    pub fn set_depths(&self, depths: [u64; 2]) {
        self.depths.iter().zip(depths).for_each(|(to, depth)| to.store(depth, Relaxed));
    }

    pub fn add_depths_to(&self, snapshot: &mut CardSnapshot) {
        for (total, depth) in snapshot.depths.iter_mut().zip(&self.depths) {
            *total = total.saturating_add(depth.load(Relaxed));
        }
    }

    pub fn count_served(&self, requester: CardId, operation: Operation, length: u32) {
        if let Some(served) = self.served.get(requester.index()) {
            let [operations, bytes] = &served[operation as usize];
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
            if served.iter().any(|[operations, _]| operations.0.load(Relaxed) != 0) {
                let totals = snapshot.served.entry(requester).or_default();
                for ([operations, bytes], Volume { operations: all, bytes: all_bytes }) in
                    served.iter().zip(totals)
                {
                    operations.add_to(all);
                    bytes.add_to(all_bytes);
                }
            }
        }
    }
}
