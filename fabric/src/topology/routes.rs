//! What the hub publishes for senders to read, so that no post or poll waits for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Gid, QpNumber};
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Ack, PacketId};
use zerocopy::FromBytes;

use super::{CardId, HostId, MAX_CARDS, MAX_HOSTS};

pub const PROCESS_SLOTS: usize = PacketId::SENDERS as usize;

/// Libraries index a table of this size by QP number, so a card's live numbers differ modulo it.
pub const QP_SLOTS: usize = 256;

/// An attached process: a slot, and above it a count of the slot's uses. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u32);

impl ProcessId {
    /// It stands in for the processes of all other hosts, and has the first slot.
    pub const GATEWAY: Self = Self(PROCESS_SLOTS as u32);

    /// Losses end in a time-out that fails a whole address handle, so only the gateway may report one.
    #[inline]
    pub fn checked_ack(self, ack: Ack) -> Ack {
        ack.map_err(|it| if it == Nak::Lost && self != Self::GATEWAY { Nak::Garbled } else { it })
    }

    pub fn slot(self) -> usize {
        self.0 as usize % PROCESS_SLOTS
    }
}

/// Only the hub can write it.
#[derive(FromBytes)]
#[repr(C)]
pub struct RouteTable {
    /// Changes after each departure.
    departures: AtomicU32,
    /// This one first. Zero for none.
    hosts: [AtomicU64; MAX_HOSTS],
    /// For each host and each card's number there, one more than its number here.
    cards: [[AtomicU16; MAX_CARDS]; MAX_HOSTS],
    /// The end of each card's GID.
    gids: [AtomicU64; MAX_CARDS],
    processes: [AtomicU32; PROCESS_SLOTS],
    /// Counts the notices that the hub has sent to each process.
    notices: [AtomicU32; PROCESS_SLOTS],
    /// A QP number above its owner.
    owners: [[AtomicU64; QP_SLOTS]; MAX_CARDS],
}

impl RouteTable {
    pub fn own_host(&self) -> HostId {
        HostId(self.hosts[0].load(Relaxed))
    }

    #[inline]
    pub fn is_remote(&self, gid: Gid) -> bool {
        HostId::of(gid) != self.own_host()
    }

    fn place_of(&self, host: HostId) -> Option<usize> {
        self.hosts.iter().position(|it| it.load(Relaxed) == host.0)
    }

    /// Of any host.
    #[inline]
    pub fn card(&self, gid: Gid) -> Option<CardId> {
        let (host, number) = (HostId::of(gid), CardId::within(gid));
        let entry = self.cards[self.place_of(host)?].get(number.index())?.load(Relaxed);
        entry.checked_sub(1).filter(|_| host.gid(number) == gid).map(CardId)
    }

    pub fn gid(&self, card: CardId) -> Gid {
        HostId(self.gids.get(card.index()).map_or(0, |it| it.load(Relaxed))).gid(CardId(0))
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

    pub fn notices(&self, process: ProcessId) -> u32 {
        let notices = self.notices[process.slot()].load(Relaxed);
        fence(Acquire);
        notices
    }

    pub fn count_notice(&self, process: ProcessId) {
        self.notices[process.slot()].fetch_add(1, Release);
    }

    /// There must be room.
    pub fn add_host(&self, host: HostId) {
        self.place_of(host)
            .or(self.place_of(HostId(0)))
            .inspect(|&place| self.hosts[place].store(host.0, Release));
    }

    pub fn remove_host(&self, host: HostId) {
        if let Some(place) = self.place_of(host) {
            self.cards[place].iter().for_each(|card| card.store(0, Relaxed));
            self.hosts[place].store(0, Release);
        }
    }

    pub fn add_card(&self, gid: Gid, card: CardId) {
        let number = CardId::within(gid).index();
        self.gids[card.index()].store(u128::from_be_bytes(gid.0) as u64, Release);
        self.place_of(HostId::of(gid)).inspect(|&place| self.cards[place][number].store(card.0 + 1, Release));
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
