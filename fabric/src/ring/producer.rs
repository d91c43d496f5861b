//! The end that sends packets and takes their answers.

use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;

use softefa_device_model::{Answer, Header, Rejection, SharedBytes, Transit};

use super::slot::Label;
use super::{MAX_SLOTS, Ring, RingSlots};
use crate::CardId;
use crate::fault::now;
use crate::shared::{Others, Shared};
use crate::word::Word;

#[derive(Clone, Copy, Default)]
struct Pending<T> {
    ticket: T,
    /// Zero if its answer may be taken at once.
    answer_due: u64,
    has_trailer: bool,
    is_taken: bool,
}

/// `T` is what its owner keeps of each packet in flight.
pub(crate) struct Producer<T, R = Shared<Ring>> {
    ring: R,
    slots: RingSlots,
    sent: u32,
    answered: u32,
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
        Self { ring, slots, sent: 0, answered: 0, pending: [Default::default(); MAX_SLOTS] }
    }

    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.answered)
    }

    /// The number of the oldest packet in flight.
    pub fn awaited(&self) -> Option<u32> {
        (self.in_flight() > 0).then_some(self.answered)
    }

    pub fn next_payload(&self) -> Option<&SharedBytes> {
        (self.in_flight() < self.slots.0).then(|| &self.ring[self.slots.index(self.sent)].payload[..])
    }

    /// Sends the slot of [`Producer::next_payload`].
    #[inline]
    pub fn send(&mut self, to: CardId, header: &Header, ticket: T, transit: Option<&Transit>) {
        let index = self.slots.index(self.sent);
        let slot = &self.ring[index];
        slot.set_header(header);
        let (mut label, mut answer_due) = (Label(to.0.into()), 0);
        if let Some(Transit { stamp, fate }) = transit {
            let due = now().saturating_add(fate.delay.as_nanos() as u64);
            slot.set_trailer(due, *stamp);
            label.0 |= Label::HAS_TRAILER;
            if fate.is_repeated && stamp.is_some() {
                label.0 |= Label::IS_REPEATED;
            }
            if !fate.answer_delay.is_zero() {
                answer_due = due.saturating_add(fate.answer_delay.as_nanos() as u64);
            }
        }
        slot.publish(self.sent, label);
        self.pending[index] = Pending { ticket, answer_due, has_trailer: transit.is_some(), is_taken: false };
        self.sent = self.sent.wrapping_add(1);
    }

    /// Lets the consumer drop the ring, although this process lives on. Nothing may be in flight.
    pub fn close(self) {
        self.ring[self.slots.index(self.sent)].publish(self.sent, Label::FAREWELL);
    }

    /// Hands over the answers that have come. If the ring has met its `end`, that is the answer to the rest.
    #[inline]
    pub fn take_answers(
        &mut self,
        end: Option<Rejection>,
        mut take: impl FnMut(T, Answer, &SharedBytes),
    ) -> bool {
        let (oldest, mut any) = (self.answered, false);
        for number in (0..self.in_flight()).map(|later| oldest.wrapping_add(later)) {
            let index = self.slots.index(number);
            let (slot, pending) = (&self.ring[index], &mut self.pending[index]);
            if !pending.is_taken {
                // The news of a death is no packet, so no rule delays it.
                let is_due = |answer: &Answer| {
                    pending.answer_due == 0
                        || end.is_some()
                        || *answer == Err(Rejection::ProcessGone)
                        || pending.answer_due <= now()
                };
                match slot.answer(number).or(end.map(Err)).filter(is_due) {
                    Some(answer) => take(pending.ticket, answer, &slot.payload),
                    None if pending.has_trailer => continue,
                    None => break,
                }
                (pending.is_taken, any) = (true, true);
            }
            self.answered = self.answered.wrapping_add((number == self.answered).into());
        }
        any
    }
}
