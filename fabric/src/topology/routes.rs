//! What the hub publishes for senders to read, so that no post or poll waits for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use az::{Az, WrappingAs};
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Gid, QpNumber};
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Ack, PacketId};
use zerocopy::FromBytes;

use super::{CardId, CardSerial, HostId, MAX_CARDS, MAX_HOSTS};

pub const PROCESS_TABLE_SIZE: usize = PacketId::SENDERS as usize;

/// Libraries index a table of this size by QP number, so a card's live numbers differ modulo it.
pub const QP_TABLE_SIZE: usize = 256;

/// Identifies an attached process. Its low bits are an index into the process table, and the rest count the
/// uses of that index. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u32);

impl ProcessId {
    /// The gateway stands in for the processes of all other hosts, and has index 0.
    pub const GATEWAY: Self = Self(PacketId::SENDERS);

    /// Returns an ACK from this process as the sender should take it. Only the gateway and a silent card
    /// may report a loss, because losses end in a timeout that fails a whole address handle.
    #[inline]
    pub fn checked_ack(self, ack: Ack) -> Ack {
        ack.map_err(|nak| match nak {
            Nak::SILENT => Nak::Lost,
            Nak::Lost if self == Self::GATEWAY => nak,
            Nak::Lost | Nak::Silent(_) => Nak::Garbled,
            _ => nak,
        })
    }

    pub fn index(self) -> usize {
        self.0 as usize % PROCESS_TABLE_SIZE
    }

    /// Returns the id of the next process to use the same index.
    pub fn successor(self) -> Self {
        Self(self.0.checked_add(PacketId::SENDERS).unwrap_or(self.index().az()))
    }
}

/// A process has this many ports at most, so that as many threads can move packets at once.
pub const MAX_PORTS: usize = PortIndex::COUNT as usize;

/// Tells the ports of one process apart. It is less than [`MAX_PORTS`], whoever has chosen it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "u8")]
pub struct PortIndex(u8);

impl From<u8> for PortIndex {
    #[inline]
    fn from(index: u8) -> Self {
        Self(index % Self::COUNT)
    }
}

impl PortIndex {
    pub const FIRST: Self = Self(0);
    const COUNT: u8 = 8;

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..Self::COUNT).map(Self)
    }

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0) % MAX_PORTS
    }
}

/// One end of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortId {
    pub process: ProcessId,
    pub index: PortIndex,
}

impl PortId {
    pub const GATEWAY: Self = Self::first_of(ProcessId::GATEWAY);
    pub(crate) const BITS: u32 = 40;

    pub const fn first_of(process: ProcessId) -> Self {
        Self { process, index: PortIndex::FIRST }
    }

    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.index.0) << u32::BITS | u64::from(self.process.0)
    }

    #[inline]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { process: ProcessId(bits.wrapping_as()), index: (bits >> u32::BITS).wrapping_as::<u8>().into() }
    }
}

/// Changes whenever a process has something to learn from the hub: a notice, or that a peer has detached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Generation {
    notices: u32,
    pub(crate) departures: u32,
}

/// Maps GIDs to cards, and QPs to processes. Only the hub can write it.
#[derive(FromBytes)]
#[repr(C)]
pub struct RouteTable {
    /// Counts the processes that have detached.
    departures: AtomicU32,
    /// This many processes are attached.
    attached: AtomicU32,
    /// This host comes first, and an unused entry is zero.
    hosts: [AtomicU64; MAX_HOSTS],
    /// Maps a host and a card's serial to one more than the card's number. The serials of a host's cards differ
    /// modulo the size of this table.
    cards: [[AtomicU16; MAX_CARDS]; MAX_HOSTS],
    /// Holds the low half of each card's GID.
    gids: [AtomicU64; MAX_CARDS],
    processes: [AtomicU32; PROCESS_TABLE_SIZE],
    /// Holds the last process at each index that was detached because its node was removed.
    evicted: [AtomicU32; PROCESS_TABLE_SIZE],
    /// Counts the notices that the hub has sent to each process.
    notices: [AtomicU32; PROCESS_TABLE_SIZE],
    /// Each entry has a QP number above the bits of the port that owns the QP.
    owners: [[AtomicU64; QP_TABLE_SIZE]; MAX_CARDS],
}

impl RouteTable {
    #[inline]
    pub fn own_host(&self) -> HostId {
        HostId(self.hosts[0].load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_remote(&self, gid: Gid) -> bool {
        HostId::of(gid) != self.own_host()
    }

    #[inline(never)]
    fn index_of(&self, host: HostId) -> Option<usize> {
        self.hosts.iter().position(|it| it.load(Relaxed) == host.0)
    }

    /// Finds the card with that GID, on any host.
    #[inline(always)]
    pub fn card(&self, gid: Gid) -> Option<CardId> {
        let host = HostId::of(gid);
        let host_index = if host == self.own_host() { 0 } else { self.index_of(host)? };
        let entry = self.entry(host_index, CardSerial::of(gid)).load(Relaxed);
        entry.checked_sub(1).map(CardId).filter(|&card| self.gid(card) == gid)
    }

    #[inline(always)]
    fn entry(&self, host_index: usize, serial: CardSerial) -> &AtomicU16 {
        &self.cards[host_index][usize::from(serial.0) % MAX_CARDS]
    }

    /// Says whether a new card of this host may have the serial.
    pub fn is_free(&self, serial: CardSerial) -> bool {
        self.entry(0, serial).load(Relaxed) == 0
    }

    #[inline(always)]
    pub fn gid(&self, card: CardId) -> Gid {
        HostId(self.gids.get(card.index()).map_or(0, |it| it.load(Relaxed))).gid(CardSerial(0))
    }

    /// Returns the owner and the number of the QP that has the same table entry as `qp`.
    #[inline]
    pub fn occupant(&self, card: CardId, qp: QpNumber) -> Option<(PortId, QpNumber)> {
        let entry = self.owners.get(card.index())?[usize::from(qp.0) % QP_TABLE_SIZE].load(Relaxed);
        (entry != 0).then_some((PortId::from_bits(entry), QpNumber((entry >> PortId::BITS).wrapping_as())))
    }

    #[inline]
    pub fn owner(&self, card: CardId, qp: QpNumber) -> Option<PortId> {
        self.occupant(card, qp).filter(|&(_, number)| number == qp).map(|(owner, _)| owner)
    }

    pub(crate) fn attached(&self) -> u32 {
        self.attached.load(Relaxed)
    }

    /// Once this is false, all that the process wrote to its rings is visible.
    pub fn is_attached(&self, process: ProcessId) -> bool {
        let attached = self.processes[process.index()].load(Relaxed) == process.0;
        fence(Acquire);
        attached
    }

    /// Returns the NAK for packets to or from a process that is not attached.
    pub fn nak_of_departed(&self, process: ProcessId) -> Nak {
        if self.evicted[process.index()].load(Relaxed) == process.0 {
            Nak::NodeGone
        } else {
            Nak::ProcessGone
        }
    }

    #[inline]
    pub fn generation(&self, process: ProcessId) -> Generation {
        let notices = self.notices[process.index()].load(Relaxed);
        let departures = self.departures.load(Relaxed);
        fence(Acquire);
        Generation { notices, departures }
    }

    pub fn count_notice(&self, process: ProcessId) {
        self.notices[process.index()].fetch_add(1, Release);
    }

    /// Does nothing if the table is full, so the caller must make room first.
    pub fn add_host(&self, host: HostId) {
        if let Some(index) = self.index_of(host).or(self.index_of(HostId(0))) {
            self.hosts[index].store(host.0, Release);
        }
    }

    pub fn remove_host(&self, host: HostId) {
        if let Some(index) = self.index_of(host) {
            self.cards[index].iter().for_each(|card| card.store(0, Relaxed));
            self.hosts[index].store(0, Release);
        }
    }

    pub fn add_card(&self, gid: Gid, card: CardId) {
        self.gids[card.index()].store(u128::from_be_bytes(gid.0).wrapping_as(), Release);
        if let Some(index) = self.index_of(HostId::of(gid)) {
            self.entry(index, CardSerial::of(gid)).store(card.0 + 1, Release);
        }
    }

    pub fn remove_card(&self, card: CardId) {
        let gid = self.gid(card);
        if let Some(index) = self.index_of(HostId::of(gid)) {
            self.entry(index, CardSerial::of(gid)).store(0, Release);
        }
        self.gids[card.index()].store(0, Release);
    }

    /// Call this before [`RouteTable::detach`].
    pub fn mark_evicted(&self, process: ProcessId) {
        self.evicted[process.index()].store(process.0, Release);
    }

    pub fn set_owner(&self, card: CardId, qp: QpNumber, owner: Option<PortId>) {
        let entry = owner.map_or(0, |owner| u64::from(qp.0) << PortId::BITS | owner.to_bits());
        self.owners[card.index()][usize::from(qp.0) % QP_TABLE_SIZE].store(entry, Release);
    }

    pub fn attach(&self, process: ProcessId) {
        self.processes[process.index()].store(process.0, Release);
        self.attached.fetch_add(1, Relaxed);
    }

    pub fn detach(&self, process: ProcessId) {
        self.processes[process.index()].store(0, Release);
        self.attached.fetch_sub(1, Relaxed);
        self.departures.fetch_add(1, Release);
    }
}
