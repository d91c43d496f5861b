//! A queue pair: its state, and the two rings from which the card fetches work.

use zerocopy::{FromZeros, IntoBytes};

use super::config::{QpConfig, WorkQueue};
use super::mr::Sge;
use super::rnr::RnrRetry;
use super::wqe::WqeInfo;
use crate::abi::io::{RxDesc, TxWqe};
use crate::abi::{CounterNumber, Key, QpEvents, QpNumber, QpState};
use crate::error::{Violation, WqeError};
use crate::platform::{Address, DmaFault, Memory, Observer, Platform, read_value, shared_bytes};

/// The most buffers that a receive has on any card.
pub(crate) const MAX_RECEIVE_BUFFERS: usize = 3;

/// The card's side of a ring whose doorbell holds a free-running count of entries.
struct Consumer {
    ring: WorkQueue,
    fetched: u16,
}

impl Consumer {
    fn rung_but_not_fetched(&self, memory: &impl Memory) -> u32 {
        let rung = memory.load_word(self.ring.doorbell).map_or(self.fetched, |word| word as u16);
        rung.wrapping_sub(self.fetched).into()
    }

    fn entry(&self, ahead: u16) -> Address {
        let index = u32::from(self.fetched.wrapping_add(ahead)) & (self.ring.entries - 1);
        self.ring.start.plus(u64::from(index * self.ring.entry_size))
    }

    fn advance(&mut self) -> Address {
        let entry = self.entry(0);
        self.fetched = self.fetched.wrapping_add(1);
        entry
    }

    /// Software restarts its count without ringing, so the old value must not be read as new work.
    fn restart(&mut self, memory: &impl Memory) -> Result<(), DmaFault> {
        self.fetched = 0;
        memory.store_word(self.ring.doorbell, 0)
    }
}

fn buffer_of(descriptor: &RxDesc) -> Sge {
    let key = Key::from_descriptor(descriptor.lkey_and_flags.get());
    Sge { key, address: descriptor.address.get(), length: descriptor.length.get().into() }
}

/// A posted receive.
pub(crate) struct Receive {
    pub request_id: u16,
    /// Unused ones are empty.
    pub buffers: Result<[Sge; MAX_RECEIVE_BUFFERS], WqeError>,
}

pub(crate) struct QueuePair {
    pub config: QpConfig,
    pub state: QpState,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: RnrRetry,
    /// Requests fetched and not yet completed.
    pub outstanding: u32,
    pub event_counters: Vec<(CounterNumber, QpEvents)>,
    requests_fetched: u64,
    send: Consumer,
    receive: Consumer,
}

impl QueuePair {
    pub fn new(memory: &impl Memory, config: QpConfig) -> Result<Self, DmaFault> {
        let mut send = Consumer { ring: config.send_ring, fetched: 0 };
        let mut receive = Consumer { ring: config.receive_ring, fetched: 0 };
        send.restart(memory)?;
        receive.restart(memory)?;
        let (state, rnr_retry) = (QpState::Reset, RnrRetry::ENDLESS);
        Ok(Self {
            config,
            state,
            qkey: 0,
            sq_psn: 0,
            rnr_retry,
            outstanding: 0,
            requests_fetched: 0,
            event_counters: Vec::new(),
            send,
            receive,
        })
    }

    #[inline]
    pub fn is_quiet(&self, memory: &impl Memory) -> bool {
        self.state != QpState::Err && self.send.rung_but_not_fetched(memory) == 0
    }

    /// How many send WQEs wait to be fetched.
    pub fn sends_posted(&self, memory: &impl Memory, qp: QpNumber) -> Result<u32, Violation> {
        let (posted, room) =
            (self.send.rung_but_not_fetched(memory), self.send.ring.entries - self.outstanding);
        if posted > room { Err(Violation::SendDoorbell { qp, posted, room }) } else { Ok(posted) }
    }

    /// Copies the next WQE out: any completion lets software reuse the oldest slot.
    pub fn fetch_send(&mut self, memory: &impl Memory, qp: QpNumber) -> (WqeInfo, Result<TxWqe, DmaFault>) {
        (self.outstanding, self.requests_fetched) = (self.outstanding + 1, self.requests_fetched + 1);
        let mut wqe = TxWqe::new_zeroed();
        let bytes = &mut wqe.as_mut_bytes()[..self.send.ring.entry_size as usize];
        let read = memory.read(self.send.advance(), shared_bytes(bytes));
        (WqeInfo::of(qp, self.requests_fetched, &wqe), read.map(|()| wqe))
    }

    /// In descriptors.
    pub fn receives_posted(&self, memory: &impl Memory) -> u32 {
        self.receive.rung_but_not_fetched(memory).min(self.receive.ring.entries)
    }

    pub fn inspect_next_receive(&self, platform: &impl Platform, qp: QpNumber, neighbours: usize) {
        let posted = (0..self.receives_posted(platform.memory()) as u16).take(1 + neighbours);
        let mut descriptors = posted
            .filter_map(|ahead| read_value::<RxDesc>(platform.memory(), self.receive.entry(ahead)).ok());
        let Some(next) = descriptors.next() else { return };
        if next.lkey_and_flags.get() & RxDesc::RESERVED != 0 {
            platform.observer().warn(Violation::ReservedBits { qp, field: "lkey of a receive" });
        }
        if let Some(address) = descriptors.find_map(|later| buffer_of(&later).overlap(buffer_of(&next))) {
            platform.observer().warn(Violation::OverlappingReceives {
                qp,
                address,
                key: buffer_of(&next).key,
            });
        }
    }

    /// Consumes the next receive. A doorbell past the ring posts nothing.
    pub fn fetch_receive(
        &mut self,
        platform: &impl Platform,
        qp: QpNumber,
        max_buffers: u16,
    ) -> Option<Receive> {
        let (memory, room) = (platform.memory(), self.receive.ring.entries);
        let posted = self.receive.rung_but_not_fetched(memory);
        if posted > room {
            platform.observer().warn(Violation::ReceiveDoorbell { qp, posted, room });
        }
        if posted == 0 || posted > room {
            return None;
        }
        let limit = max_buffers.min(MAX_RECEIVE_BUFFERS as u16);
        let mut buffers = [Sge::default(); MAX_RECEIVE_BUFFERS];
        let mut request_id = 0;
        for count in 1..=posted as u16 {
            let Ok(descriptor) = read_value::<RxDesc>(memory, self.receive.advance()) else {
                return Some(Receive { request_id, buffers: Err(WqeError::Unreadable) });
            };
            // Libraries disagree on the `first` bit, and agree that the first descriptor has the id.
            if count == 1 {
                request_id = descriptor.request_id.get();
            }
            let word = descriptor.lkey_and_flags.get();
            if let Some(buffer) = buffers.get_mut(usize::from(count) - 1) {
                *buffer = buffer_of(&descriptor);
            }
            if word & RxDesc::LAST != 0 {
                let buffers =
                    if count > limit { Err(WqeError::BufferCount { count, limit }) } else { Ok(buffers) };
                return Some(Receive { request_id, buffers });
            }
        }
        Some(Receive { request_id, buffers: Err(WqeError::Unterminated) })
    }
}
