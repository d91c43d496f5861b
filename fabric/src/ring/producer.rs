//! The end that sends packets and takes their ACKs.

use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use az::SaturatingAs;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Ack, FaultTrailer, Header, SharedBytes};
use softefa_os::atomic::Word;
use softefa_os::clock::now;
use softefa_os::shm::{Others, Shared};

use super::slot::{Label, Stage, TAKEN};
use super::{Fenced, MAX_SLOTS, ReadyMap, Ring, RingSlots, Watch, Watched};
use crate::topology::CardId;

#[derive(Clone, Copy, Default)]
struct Pending<T> {
    context: T,
    /// This is zero if the ACK may be taken at once.
    ack_due: u64,
    has_trailer: bool,
    is_taken: bool,
}

/// The sending end of a ring. `T` is what its owner keeps of each packet in flight.
pub struct Producer<T, R = Shared<Ring>> {
    ring: R,
    slots: RingSlots,
    sent: u32,
    acked: u32,
    /// An ACK that has arrived may be taken at this time.
    next_due: Option<u64>,
    pending: [Pending<T>; MAX_SLOTS],
}

impl<T: Copy + Default> Producer<T> {
    pub fn create(slots: RingSlots) -> io::Result<(Self, OwnedFd)> {
        let (ring, fd) = Shared::create("softefa-ring", Others::Write)?;
        Ok((Self::over(ring, slots), fd))
    }
}

impl<T: Copy + Default, W: Word + 'static, R: Deref<Target = Ring<W>>> Producer<T, R> {
    pub(super) fn over(ring: R, slots: RingSlots) -> Self {
        Self { ring, slots, sent: 0, acked: 0, next_due: None, pending: [Default::default(); MAX_SLOTS] }
    }

    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.acked)
    }

    /// Returns the number of the oldest packet in flight.
    pub(crate) fn awaited(&self) -> Option<u32> {
        (self.in_flight() > 0).then_some(self.acked)
    }

    pub fn next_payload(&self) -> Option<&SharedBytes> {
        (self.in_flight() < self.slots.0).then(|| &self.ring.slots[self.slots.index(self.sent)].payload[..])
    }

    /// Sends the slot of [`Producer::next_payload`].
    #[inline(always)]
    pub fn send(&mut self, to: CardId, header: &Header, context: T, trailer: Option<&FaultTrailer>) {
        let index = self.slots.index(self.sent);
        let slot = &self.ring.slots[index];
        slot.set_header(header);
        let mut label = Label(to.0.into());
        let mut ack_due = 0;
        if let Some(FaultTrailer { packet_id, faults }) = trailer {
            let due = now().saturating_add(faults.delay.as_nanos().saturating_as());
            slot.set_trailer(due, *packet_id);
            slot.set_overtaking(faults.overtaking);
            label.0 |= Label::HAS_TRAILER;
            if faults.is_repeated && packet_id.is_some() {
                label.0 |= Label::IS_REPEATED;
            }
            if !faults.ack_delay.is_zero() {
                ack_due = due.saturating_add(faults.ack_delay.as_nanos().saturating_as());
            }
        }
        slot.publish(self.sent, label);
        self.pending[index] = Pending { context, ack_due, has_trailer: trailer.is_some(), is_taken: false };
        self.sent = self.sent.wrapping_add(1);
    }

    /// Makes sure that the consumer, whose map is `ready`, will look at what has been sent.
    #[inline]
    pub fn announce(&self, ready: &ReadyMap<W>) -> Fenced {
        self.ring.consumer_watch.announce(ready)
    }

    /// Returns the [time](now) at which the first ACK that a rule delays may be taken.
    pub(crate) fn next_due(&self) -> Option<u64> {
        self.next_due
    }

    /// Returns whether a packet that `matches` has certainly not been accepted. If the ring `is_relayed`,
    /// its consumer only forwards packets, so one that is due may have arrived.
    pub(crate) fn is_on_its_way(&self, is_relayed: bool, matches: impl Fn(T) -> bool) -> bool {
        // What the caller has seen must be older than the answer.
        fence(Acquire);
        (0..self.in_flight()).map(|later| self.acked.wrapping_add(later)).any(|number| {
            let index = self.slots.index(number);
            let (slot, pending) = (&self.ring.slots[index], self.pending[index]);
            let waits = || slot.due.load(Relaxed) > if is_relayed { now() } else { TAKEN };
            pending.has_trailer
                && !pending.is_taken
                && matches(pending.context)
                && slot.ack(number).map_or_else(waits, |ack| ack == Err(Nak::ReceiverNotReady))
        })
    }

    /// Lets the consumer drop the ring, although this process lives on. Nothing may be in flight.
    pub fn close(self, ready: &ReadyMap<W>) {
        self.ring.slots[self.slots.index(self.sent)].publish(self.sent, Label::CLOSED);
        self.announce(ready);
    }

    /// Passes each ACK that has arrived to `take`, and says whether there was any. If the ring has ended,
    /// the remaining packets get the NAK in `end`.
    #[inline(always)]
    pub fn take_acks(&mut self, end: &Option<Nak>, mut take: impl FnMut(T, Ack, &SharedBytes)) -> bool {
        let oldest = self.acked;
        self.next_due = None;
        // Without faults, ACKs come in order and are due at once.
        while self.in_flight() > 0 {
            let index = self.slots.index(self.acked);
            let (slot, pending) = (&self.ring.slots[index], &self.pending[index]);
            if pending.has_trailer || pending.is_taken || end.is_some() {
                break;
            }
            match slot.stage(self.acked) {
                Some(Stage::Sent) => return self.acked != oldest,
                Some(Stage::Ack) => take(pending.context, Ok(()), &slot.payload),
                _ => break,
            }
            self.acked = self.acked.wrapping_add(1);
        }
        (self.acked != oldest) | (self.in_flight() > 0 && self.take_acks_in_any_order(*end, take))
    }

    #[inline(never)]
    fn take_acks_in_any_order(
        &mut self,
        end: Option<Nak>,
        mut take: impl FnMut(T, Ack, &SharedBytes),
    ) -> bool {
        let oldest = self.acked;
        let mut any = false;
        for number in (0..self.in_flight()).map(|later| oldest.wrapping_add(later)) {
            let index = self.slots.index(number);
            let slot = &self.ring.slots[index];
            let pending = &mut self.pending[index];
            if !pending.is_taken {
                // The NAK for a dead process is not a packet, so no rule delays it.
                let is_due = |ack: &Ack| {
                    pending.ack_due == 0
                        || end.is_some()
                        || *ack == Err(Nak::ProcessGone)
                        || pending.ack_due <= now()
                };
                match slot.ack(number).or(end.map(Err)) {
                    Some(ack) if is_due(&ack) => take(pending.context, ack, &slot.payload),
                    Some(_) => {
                        self.next_due = Some(pending.ack_due.min(self.next_due.unwrap_or(u64::MAX)));
                        continue;
                    }
                    None if pending.has_trailer => continue,
                    None => break,
                }
                pending.is_taken = true;
                any = true;
            }
            self.acked = self.acked.wrapping_add((number == self.acked).into());
        }
        any
    }
}

impl<T, W: Word + 'static, R: Deref<Target = Ring<W>>> Watched for Producer<T, R> {
    type Word = W;

    fn watch(&self) -> &Watch<W> {
        &self.ring.producer_watch
    }
}
