//! A queue pair: its state, and the two rings from which the card fetches work.

use std::time::Duration;

use az::{Az, WrappingAs};
use zerocopy::IntoBytes;

use super::config::{QpConfig, WorkQueue};
use super::mr::Sge;
use super::rnr::RnrRetry;
use super::wqe::WqeInfo;
use crate::abi::io::{NARROW_WQE, RxDesc, TxMetaDesc, TxWqe};
use crate::abi::{CounterNumber, Gid, Key, QpEvents, QpNumber, QpState};
use crate::error::{Nak, Violation, WqeError};
use crate::platform::{Address, DmaFault, Memory, Observer, Platform, read_value, shared_bytes};

/// No card allows a receive more buffers than this.
pub(crate) const MAX_RECEIVE_BUFFERS: usize = 3;

/// The card's side of a ring whose doorbell holds a free-running count of entries.
struct Consumer {
    ring: WorkQueue,
    fetched: u16,
}

impl Consumer {
    #[inline(always)]
    fn pending(&self, memory: &impl Memory) -> u32 {
        let doorbell = memory.load_word(self.ring.doorbell).map_or(self.fetched, |word| word.wrapping_as());
        doorbell.wrapping_sub(self.fetched).into()
    }

    fn entry(&self, ahead: u16) -> Address {
        let index = u32::from(self.fetched.wrapping_add(ahead)) & (self.ring.entries - 1);
        self.ring.start.plus(u64::from(index * self.ring.entry_size))
    }

    /// Returns the phase bit of an entry of a send ring, if the entry holds a WQE.
    fn phase_at(&self, memory: &impl Memory, ahead: u16) -> Option<bool> {
        if self.ring.entries == 0 {
            return None;
        }
        let meta: TxMetaDesc = read_value(memory, self.entry(ahead)).ok()?;
        (meta.ctrl1 & TxMetaDesc::META_DESC != 0).then_some(meta.ctrl2 & TxMetaDesc::PHASE != 0)
    }

    fn advance(&mut self) -> Address {
        let entry = self.entry(0);
        self.fetched = self.fetched.wrapping_add(1);
        entry
    }

    /// Clears the doorbell. Software restarts its count without writing it, so the old value would be read as
    /// new work.
    fn restart(&mut self, memory: &impl Memory) -> Result<(), DmaFault> {
        self.fetched = 0;
        memory.store_word(self.ring.doorbell, 0)
    }
}

fn sge_of(descriptor: &RxDesc) -> Sge {
    let key = Key::from_descriptor(descriptor.lkey_ctrl.get());
    Sge { key, address: descriptor.address.get(), length: descriptor.length.get().into() }
}

/// A posted receive.
pub(crate) struct Receive {
    pub req_id: u16,
    /// Unused buffers are empty.
    pub buffers: Result<[Sge; MAX_RECEIVE_BUFFERS], WqeError>,
}

/// An event counter, and the events of one QP that it counts.
pub(crate) struct AttachedCounter {
    pub counter: CounterNumber,
    pub events: QpEvents,
}

/// A request that has used up its RNR retries.
#[derive(Clone, Copy)]
pub(crate) struct RnrFailure {
    pub wqe_info: WqeInfo,
    pub destination: Gid,
}

/// What a QP remembers for the report of a hang. Only failures write it.
#[derive(Default)]
struct Setbacks {
    rnr_failures: u64,
    /// The failure comes with [`QueuePair::completed_without_rnr`] at that time.
    latest_rnr_failure: Option<(RnrFailure, u64)>,
    /// The reason comes with the number of receive descriptors fetched by then.
    latest_drop: Option<(Nak, u16)>,
    /// The send ring held old WQEs when the QP was made or reset.
    has_stale_wqes: bool,
}

pub(crate) struct QueuePair {
    pub config: QpConfig,
    pub created_at: Duration,
    pub state: QpState,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: RnrRetry,
    /// This many requests have been fetched and not yet completed.
    pub outstanding: u32,
    pub event_counters: Vec<AttachedCounter>,
    requests_fetched: u64,
    setbacks: Setbacks,
    send: Consumer,
    receive: Consumer,
}

impl QueuePair {
    pub fn new(memory: &impl Memory, config: QpConfig, created_at: Duration) -> Result<Self, DmaFault> {
        let mut send = Consumer { ring: config.send_ring, fetched: 0 };
        let mut receive = Consumer { ring: config.receive_ring, fetched: 0 };
        send.restart(memory)?;
        receive.restart(memory)?;

        Ok(Self {
            config,
            created_at,
            state: QpState::Reset,
            qkey: 0,
            sq_psn: 0,
            rnr_retry: RnrRetry::ENDLESS,
            outstanding: 0,
            requests_fetched: 0,
            setbacks: Setbacks { has_stale_wqes: send.phase_at(memory, 0).is_some(), ..Setbacks::default() },
            event_counters: Vec::new(),
            send,
            receive,
        })
    }

    #[inline]
    pub fn is_idle(&self, memory: &impl Memory) -> bool {
        self.state != QpState::Err && self.send.pending(memory) == 0
    }

    /// Returns how many send WQEs wait to be fetched.
    #[inline(always)]
    pub fn sends_posted(&self, memory: &impl Memory, qp: QpNumber) -> Result<u32, Violation> {
        let posted = self.send.pending(memory);
        let room = self.send.ring.entries - self.outstanding;
        if posted > room { Err(Violation::SendDoorbell { qp, posted, room }) } else { Ok(posted) }
    }

    /// Returns the violation if software has certainly written more WQEs since its last doorbell than the
    /// card takes. A doorbell's value proves nothing, because sampling may have missed the one before it.
    pub fn overlong_batch(&self, memory: &impl Memory, qp: QpNumber, max_tx_batch: u16) -> Option<Violation> {
        let WorkQueue { entries, entry_size, .. } = self.send.ring;
        let limit = u32::from(max_tx_batch) * NARROW_WQE / entry_size;
        if limit == 0 || limit >= entries || !self.has_unannounced_send(memory) {
            return None;
        }
        let wraps = (u32::from(self.send.fetched) & (entries - 1)) + limit >= entries;
        let is_written = self.send.phase_at(memory, limit.az())? == (self.send.phase_at(memory, 0)? != wraps);
        // A weakly ordered CPU could otherwise answer with a doorbell that is older than those WQEs.
        std::sync::atomic::fence(crate::platform::LOAD_ORDER);
        (is_written && self.send.pending(memory) == 0).then_some(Violation::OverlongBatch { qp, limit })
    }

    /// Copies the next WQE out: any completion lets software reuse the oldest slot.
    #[inline(always)]
    pub fn fetch_send(
        &mut self,
        memory: &impl Memory,
        qp: QpNumber,
        wqe: &mut TxWqe,
    ) -> (WqeInfo, Result<(), DmaFault>) {
        self.outstanding += 1;
        self.requests_fetched += 1;
        let bytes = &mut wqe.as_mut_bytes()[..self.send.ring.entry_size as usize];
        let read = memory.read(self.send.advance(), shared_bytes(bytes));
        (WqeInfo::of(qp, self.requests_fetched, wqe), read)
    }

    /// Returns the number of receive descriptors that are posted.
    pub fn receives_posted(&self, memory: &impl Memory) -> u32 {
        self.receive.pending(memory).min(self.receive.ring.entries)
    }

    #[cold]
    pub fn inspect_next_receive(&self, platform: &impl Platform, qp: QpNumber, window: usize) {
        let posted = (0..self.receives_posted(platform.memory()).az::<u16>()).take(1 + window);
        let mut descriptors = posted
            .filter_map(|ahead| read_value::<RxDesc>(platform.memory(), self.receive.entry(ahead)).ok());
        let Some(next) = descriptors.next() else { return };
        if next.lkey_ctrl.get() & RxDesc::RESERVED != 0 {
            platform.observer().warn(Violation::ReservedBits { qp, field: "lkey of a receive" });
        }
        if let Some(address) = descriptors.find_map(|later| sge_of(&later).overlap(sge_of(&next))) {
            platform.observer().warn(Violation::OverlappingReceives { qp, address, key: sge_of(&next).key });
        }
    }

    /// Consumes the next receive. A doorbell past the ring posts nothing.
    #[inline(always)]
    pub fn fetch_receive(
        &mut self,
        platform: &impl Platform,
        qp: QpNumber,
        max_buffers: u16,
    ) -> Option<Receive> {
        let memory = platform.memory();
        let room = self.receive.ring.entries;
        let posted = self.receive.pending(memory);
        if posted > room {
            platform.observer().warn(Violation::ReceiveDoorbell { qp, posted, room });
        }
        if posted == 0 || posted > room {
            return None;
        }
        let limit = max_buffers.min(MAX_RECEIVE_BUFFERS.az());
        let mut buffers = [Sge::default(); MAX_RECEIVE_BUFFERS];
        let mut req_id = 0;
        for count in 1..=posted.az::<u16>() {
            let Ok(descriptor) = read_value::<RxDesc>(memory, self.receive.advance()) else {
                return Some(Receive { req_id, buffers: Err(WqeError::Unreadable) });
            };
            // Libraries disagree on the `first` bit, and agree that the first descriptor has the id.
            if count == 1 {
                req_id = descriptor.req_id.get();
            }
            let word = descriptor.lkey_ctrl.get();
            if let Some(buffer) = buffers.get_mut(usize::from(count) - 1) {
                *buffer = sge_of(&descriptor);
            }
            if word & RxDesc::LAST != 0 {
                let buffers =
                    if count > limit { Err(WqeError::BufferCount { count, limit }) } else { Ok(buffers) };
                return Some(Receive { req_id, buffers });
            }
        }
        Some(Receive { req_id, buffers: Err(WqeError::Unterminated) })
    }
}

/// These serve the report of a hang.
impl QueuePair {
    pub fn requests_fetched(&self) -> u64 {
        self.requests_fetched
    }

    fn completed_without_rnr(&self) -> u64 {
        self.requests_fetched - u64::from(self.outstanding) - self.setbacks.rnr_failures
    }

    /// Call it once the request has completed.
    pub fn note_rnr_failure(&mut self, failure: RnrFailure) {
        self.setbacks.rnr_failures += 1;
        self.setbacks.latest_rnr_failure = Some((failure, self.completed_without_rnr()));
    }

    /// Returns the latest RNR failure if nothing else has completed since, and how much had by then.
    pub fn latest_rnr_failure(&self) -> Option<(RnrFailure, u64)> {
        self.setbacks.latest_rnr_failure.filter(|&(_, completed)| completed == self.completed_without_rnr())
    }

    pub fn note_drop(&mut self, reason: Nak) {
        self.setbacks.latest_drop = Some((reason, self.receive.fetched));
    }

    /// Returns why the latest datagram was dropped if none has arrived since, and the receive ring's
    /// position.
    pub fn latest_drop(&self) -> Option<(Nak, u16)> {
        self.setbacks.latest_drop.filter(|&(_, fetched)| fetched == self.receive.fetched)
    }

    /// Says whether software has written a WQE beyond its doorbell. Its phase bit tells such a WQE from that
    /// of the ring's last lap: the bit flips when the ring wraps, and only then.
    pub fn has_unannounced_send(&self, memory: &impl Memory) -> bool {
        let is_first_lap = self.requests_fetched < self.send.ring.entries.into();
        if self.send.pending(memory) > 0 || is_first_lap && self.setbacks.has_stale_wqes {
            return false;
        }
        let Some(phase) = self.send.phase_at(memory, 0) else { return false };
        let has_wrapped = u32::from(self.send.fetched).is_multiple_of(self.send.ring.entries);
        is_first_lap || self.send.phase_at(memory, u16::MAX) == Some(phase != has_wrapped)
    }
}
