//! What the hub publishes for senders to read, so that no post or poll waits for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use serde::{Deserialize, Serialize};
use softefa_device_model::{Gid, QpNumber};
use zerocopy::FromBytes;

use crate::topology::{CardId, MAX_CARDS, MAX_PROCESSES};

/// Libraries index a table of this size by QP number, so a card's live numbers differ modulo it.
pub(crate) const QP_SLOTS: usize = 256;

/// An attached process: a slot, and above it a count of the slot's uses. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ProcessId(pub u32);

impl ProcessId {
    pub fn slot(self) -> usize {
        self.0 as usize % MAX_PROCESSES
    }
}

/// Only the hub can write it.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Directory {
    /// Changes after each departure.
    departures: AtomicU32,
    gid_prefix: AtomicU32,
    cards: AtomicU64,
    processes: [AtomicU32; MAX_PROCESSES],
    /// A QP number above its owner.
    owners: [[AtomicU64; QP_SLOTS]; MAX_CARDS],
}

impl Directory {
    pub fn card(&self, gid: Gid) -> Option<CardId> {
        let card = CardId::within(gid);
        (u64::from(card.0) < self.cards.load(Relaxed) && self.gid(card) == gid).then_some(card)
    }

    pub fn gid(&self, card: CardId) -> Gid {
        card.gid(self.gid_prefix.load(Relaxed))
    }

    /// Whoever has a queue pair in the same slot as `qp`, and that queue pair's number.
    pub fn occupant(&self, card: CardId, qp: QpNumber) -> Option<(ProcessId, QpNumber)> {
        let entry = self.owners.get(card.index())?[usize::from(qp.0) % QP_SLOTS].load(Relaxed);
        (entry != 0).then_some((ProcessId(entry as u32), QpNumber((entry >> 32) as u16)))
    }

    pub fn owner(&self, card: CardId, qp: QpNumber) -> Option<ProcessId> {
        self.occupant(card, qp).filter(|&(_, number)| number == qp).map(|(owner, _)| owner)
    }

    /// Once this is false, all that the process wrote to its rings is visible.
    pub fn is_attached(&self, process: ProcessId) -> bool {
        let attached = self.processes[process.slot()].load(Relaxed) == process.0;
        fence(Acquire);
        attached
    }

    pub fn departures(&self) -> u32 {
        let departures = self.departures.load(Relaxed);
        fence(Acquire);
        departures
    }

    pub fn set_gid_prefix(&self, prefix: u32) {
        self.gid_prefix.store(prefix, Release);
    }

    pub fn set_card_count(&self, count: usize) {
        self.cards.store(count as u64, Release);
    }

    pub fn set_owner(&self, card: CardId, qp: QpNumber, owner: Option<ProcessId>) {
        let entry = owner.map_or(0, |owner| u64::from(qp.0) << 32 | u64::from(owner.0));
        self.owners[card.index()][usize::from(qp.0) % QP_SLOTS].store(entry, Release);
    }

    pub fn attach(&self, process: ProcessId) {
        self.processes[process.slot()].store(process.0, Release);
    }

    pub fn detach(&self, process: ProcessId) {
        self.processes[process.slot()].store(0, Release);
        self.departures.fetch_add(1, Release);
    }
}
