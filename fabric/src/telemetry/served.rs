//! The operations that a process's cards have served, by the card that asked for them.
//!
//! Few of all the pairs of cards ever talk, so a pair gets its entry on first use.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use az::Az;
use softefa_device_model::abi::Operation;
use strum::EnumCount;
use zerocopy::FromBytes;

use super::count::Count;
use super::snapshot::CardSnapshot;
use crate::topology::{CardId, MAX_CARDS, MAX_CARDS_PER_NODE};

/// Every card of a node can serve every card of a fabric.
const MAX_ENTRIES: usize = MAX_CARDS_PER_NODE * MAX_CARDS;

#[derive(FromBytes)]
#[repr(C)]
struct VolumeCount {
    operations: Count,
    bytes: Count,
}

/// One port writes an entry, and no other has a part of its cache line.
#[derive(FromBytes)]
#[repr(C, align(64))]
struct Entry {
    /// This is one more than the position of the card that serves, or zero until the entry is complete.
    card: AtomicU32,
    requester: AtomicU32,
    by_operation: [VolumeCount; Operation::COUNT],
}

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct ServedTable {
    used: AtomicUsize,
    entries: [Entry; MAX_ENTRIES],
}

impl ServedTable {
    #[cold]
    fn append(&self, card: usize, requester: CardId) -> usize {
        let index = self.used.fetch_add(1, Relaxed).min(MAX_ENTRIES);
        if let Some(entry) = self.entries.get(index) {
            entry.requester.store(requester.0.into(), Relaxed);
            entry.card.store((card + 1).az(), Release);
        }
        index
    }

    /// Adds the counts of the card at `position` to `snapshot`, on a fabric of that many `cards`.
    pub fn add_to(&self, position: usize, snapshot: &mut CardSnapshot, cards: usize) {
        let used = self.entries.iter().take(self.used.load(Relaxed));
        for entry in used.filter(|it| it.card.load(Acquire) as usize == position + 1) {
            let requester = entry.requester.load(Relaxed);
            if (requester as usize) < cards {
                let totals = snapshot.served.entry(CardId(requester.az())).or_default();
                for (count, total) in entry.by_operation.iter().zip(totals) {
                    count.operations.add_to(&mut total.operations);
                    count.bytes.add_to(&mut total.bytes);
                }
            }
        }
    }
}

/// The index grows by this many pairs of cards at a time.
const CHUNK: usize = 1024;

/// Maps a card's position and a requester to one more than the index of one port's entry for them.
pub(super) struct ServedIndex([OnceLock<Box<[AtomicU32; CHUNK]>>; MAX_ENTRIES / CHUNK]);

impl Default for ServedIndex {
    fn default() -> Self {
        Self([const { OnceLock::new() }; _])
    }
}

impl ServedIndex {
    #[inline]
    pub fn count(
        &self,
        table: &ServedTable,
        card: usize,
        requester: CardId,
        operation: Operation,
        length: u32,
    ) {
        let pair = card * MAX_CARDS + requester.index() % MAX_CARDS;
        let chunk = self.0[pair / CHUNK].get_or_init(|| Box::new([const { AtomicU32::new(0) }; _]));
        let known = &chunk[pair % CHUNK];
        let index = (known.load(Relaxed) as usize).checked_sub(1).unwrap_or_else(|| {
            let index = table.append(card, requester);
            known.store((index + 1).az(), Relaxed);
            index
        });
        if let Some(entry) = table.entries.get(index) {
            let VolumeCount { operations, bytes } = &entry.by_operation[operation as usize];
            operations.add(1);
            bytes.add(length.into());
        }
    }
}
