//! The ring that carries one process's packets to another, and their answers back.
//!
//! A slot goes round a cycle: the producer fills it and marks it sent, the consumer carries the
//! packet out and marks it answered, and the producer takes the answer. The answer, and the data of
//! a read, travel in the packet's own slot. So a consumer never waits for room, and two processes
//! that flood each other cannot deadlock. Each side keeps its position to itself and publishes with
//! one store, so a process may die at any instruction.
//!
//! A packet under fault rules has a trailer that says when it is due. The consumer holds it until
//! then and serves later ones, so answers too are then taken out of order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::str::FromStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use softefa_device_model::{Answer, Header, MAX_PAYLOAD, Rejection, SharedBytes, Stamp, Ticket, Transit};
use zerocopy::{FromBytes, FromZeros, transmute};

use crate::CardId;
use crate::fault::now;
use crate::shared::{Others, Shared};

const MAX_SLOTS: usize = 64;
const HEADER_WORDS: usize = size_of::<Header>() / 8;
/// Room for the longest encoded [`Rejection`].
const REJECTION_BYTES: usize = 64;

/// How many packets may await their answers: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct RingSlots(u32);

impl Default for RingSlots {
    fn default() -> Self {
        Self(MAX_SLOTS as u32)
    }
}

impl TryFrom<u32> for RingSlots {
    type Error = &'static str;

    fn try_from(slots: u32) -> Result<Self, Self::Error> {
        let valid = slots.is_power_of_two() && slots as usize <= MAX_SLOTS;
        if valid { Ok(Self(slots)) } else { Err("not a size of ring") }
    }
}

impl FromStr for RingSlots {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().unwrap_or(0u32).try_into()
    }
}

impl RingSlots {
    /// For a process that has that many rings already. The number of rings grows with the square of a job's size.
    pub(crate) fn among(self, rings: usize) -> Self {
        Self(self.0.min(match rings {
            ..8 => 64,
            8..24 => 16,
            _ => 8,
        }))
    }

    fn index(self, packet: u32) -> usize {
        (packet & (self.0 - 1)) as usize
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Sent = 1,
    Accepted = 2,
    Rejected = 3,
}

/// The packet's number is in the mark, so a slot never has to be cleared.
fn mark(packet: u32, stage: Stage) -> u32 {
    packet << 2 | stage as u32
}

#[derive(FromBytes)]
#[repr(C, align(128))]
struct Slot {
    mark: AtomicU32,
    card: AtomicU32,
    header: [AtomicU64; HEADER_WORDS],
    payload: [AtomicU8; MAX_PAYLOAD],
    due: AtomicU64,
    /// A [`Stamp`], unless its version is zero.
    stamp: [AtomicU32; 3],
}

/// Above the card's number.
const HAS_TRAILER: u32 = 1 << 16;
const IS_REPEATED: u32 = 1 << 17;

/// What the producer keeps of a packet in flight.
#[derive(Clone, Copy, Default)]
struct Pending {
    /// The local one.
    card: usize,
    ticket: Ticket,
    /// Zero if its answer may be taken at once.
    answer_due: u64,
    has_trailer: bool,
    is_taken: bool,
}

type Ring = [Slot; MAX_SLOTS];

pub(crate) struct Producer {
    ring: Shared<Ring>,
    slots: RingSlots,
    sent: u32,
    answered: u32,
    pending: [Pending; MAX_SLOTS],
}

impl Producer {
    pub fn create(slots: RingSlots) -> io::Result<(Self, OwnedFd)> {
        let (ring, fd) = Shared::create("softefa-ring", Others::Write)?;
        Ok((Self { ring, slots, sent: 0, answered: 0, pending: [Default::default(); MAX_SLOTS] }, fd))
    }

    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.answered)
    }

    pub fn next_payload(&self) -> Option<&SharedBytes> {
        (self.in_flight() < self.slots.0).then(|| &self.ring[self.slots.index(self.sent)].payload[..])
    }

    pub fn send(
        &mut self,
        from: usize,
        to: CardId,
        header: &Header,
        ticket: Ticket,
        transit: Option<&Transit>,
    ) {
        let index = self.slots.index(self.sent);
        let slot = &self.ring[index];
        let words: [u64; HEADER_WORDS] = transmute!(*header);
        slot.header.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
        let (mut card, mut answer_due) = (u32::from(to.0), 0);
        if let Some(Transit { stamp, fate }) = transit {
            let due = now().saturating_add(fate.delay.as_nanos() as u64);
            slot.due.store(due, Relaxed);
            let words = stamp.map_or([0; 3], |stamp| [stamp.sender, stamp.tag, stamp.version]);
            slot.stamp.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
            card |= HAS_TRAILER | if fate.is_repeated && stamp.is_some() { IS_REPEATED } else { 0 };
            answer_due = if fate.answer_delay.is_zero() {
                0
            } else {
                due.saturating_add(fate.answer_delay.as_nanos() as u64)
            };
        }
        slot.card.store(card, Relaxed);
        slot.mark.store(mark(self.sent, Stage::Sent), Release);
        self.pending[index] =
            Pending { card: from, ticket, answer_due, has_trailer: transit.is_some(), is_taken: false };
        self.sent = self.sent.wrapping_add(1);
    }

    /// Hands over the answers that have come, or one for every packet if the consumer is gone.
    pub fn take_answers(
        &mut self,
        consumer_is_gone: bool,
        mut take: impl FnMut(usize, Ticket, Answer, &SharedBytes),
    ) -> bool {
        let (oldest, mut any) = (self.answered, false);
        for number in (0..self.in_flight()).map(|later| oldest.wrapping_add(later)) {
            let index = self.slots.index(number);
            let (slot, pending) = (&self.ring[index], &mut self.pending[index]);
            if !pending.is_taken {
                let answer = slot.answer(number).or(consumer_is_gone.then_some(Err(Rejection::ProcessGone)));
                match answer
                    .filter(|_| pending.answer_due == 0 || consumer_is_gone || pending.answer_due <= now())
                {
                    Some(answer) => take(pending.card, pending.ticket, answer, &slot.payload),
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

impl Slot {
    fn answer(&self, packet: u32) -> Option<Answer> {
        match self.mark.load(Acquire) {
            seen if seen == mark(packet, Stage::Sent) => None,
            seen if seen == mark(packet, Stage::Accepted) => Some(Ok(())),
            seen if seen == mark(packet, Stage::Rejected) => Some(Err(self.rejection())),
            _ => Some(Err(Rejection::Garbled)),
        }
    }

    /// `card` is what the slot had when it was first looked at.
    fn deliver(&self, number: u32, card: u32, serve: &mut impl FnMut(&Arrival)) {
        let words: [u64; HEADER_WORDS] = std::array::from_fn(|i| self.header[i].load(Relaxed));
        let stamp = (card & HAS_TRAILER != 0).then(|| self.stamp.each_ref().map(|word| word.load(Relaxed)));
        let stamp = stamp
            .map(|[sender, tag, version]| Stamp { sender, tag, version })
            .filter(|stamp| stamp.version != 0);
        let arrival =
            Arrival { header: transmute!(words), stamp, card: CardId(card as u16), slot: self, number };
        serve(&arrival);
        if card & IS_REPEATED != 0 {
            Self::deliver_copy(arrival, serve);
        }
    }

    /// The packet's own slot is its sender's again by now.
    #[cold]
    fn deliver_copy(arrival: Arrival, serve: &mut impl FnMut(&Arrival)) {
        serve(&Arrival { slot: &Self::new_zeroed(), ..arrival });
    }

    fn rejection(&self) -> Rejection {
        let bytes: [u8; REJECTION_BYTES] = std::array::from_fn(|i| self.payload[i].load(Relaxed));
        postcard::from_bytes(&bytes).unwrap_or(Rejection::Garbled)
    }
}

/// A packet that the consumer must answer.
pub struct Arrival<'a> {
    /// A copy, which the sender cannot change after it has been checked.
    pub header: Header,
    pub stamp: Option<Stamp>,
    pub(crate) card: CardId,
    slot: &'a Slot,
    number: u32,
}

impl Arrival<'_> {
    pub fn payload(&self) -> &SharedBytes {
        &self.slot.payload
    }

    pub fn answer(&self, answer: Answer) {
        let mut stage = Stage::Accepted;
        if let Err(rejection) = answer {
            stage = Stage::Rejected;
            let mut buffer = [0; REJECTION_BYTES];
            let bytes = postcard::to_slice(&rejection, &mut buffer).expect("every rejection fits");
            self.slot.payload.iter().zip(bytes).for_each(|(to, byte)| to.store(*byte, Relaxed));
        }
        self.slot.mark.store(mark(self.number, stage), Release);
    }
}

pub(crate) struct Consumer {
    ring: Shared<Ring>,
    slots: RingSlots,
    received: u32,
    /// When each is due, its number, and its card. One ring's worth at most.
    held: BinaryHeap<Reverse<(u64, u32, u32)>>,
}

impl Consumer {
    pub fn open(fd: impl AsFd, slots: RingSlots) -> io::Result<Self> {
        Ok(Self { ring: Shared::map(fd, Others::Write)?, slots, received: 0, held: BinaryHeap::new() })
    }

    /// Serves one ring's worth at most, so that a fast sender cannot keep the caller here.
    pub fn serve(&mut self, producer_is_gone: bool, mut serve: impl FnMut(&Arrival)) -> bool {
        let mut any = false;
        for _ in self.held.len()..self.slots.0 as usize {
            let (number, slot) = (self.received, &self.ring[self.slots.index(self.received)]);
            // Fetches the start of the payload beside the mark, and not after it.
            std::hint::black_box(slot.payload[0].load(Relaxed));
            if slot.mark.load(Acquire) != mark(number, Stage::Sent) {
                break;
            }
            match slot.card.load(Relaxed) {
                card if card & HAS_TRAILER != 0 => {
                    self.held.push(Reverse((slot.due.load(Relaxed), number, card)))
                }
                card => slot.deliver(number, card, &mut serve),
            }
            (self.received, any) = (number.wrapping_add(1), true);
        }
        while let Some(&Reverse((due, number, card))) = self.held.peek()
            && (producer_is_gone || due <= now())
        {
            self.held.pop();
            self.ring[self.slots.index(number)].deliver(number, card, &mut serve);
            any = true;
        }
        any
    }
}

#[cfg(test)]
mod tests {
    use softefa_device_model::{AccessError, Key};

    use super::*;

    fn ring_with(packets: u32) -> (Producer, Consumer) {
        let (mut producer, fd) = Producer::create(RingSlots(2)).unwrap();
        for _ in 0..packets {
            producer.send(0, CardId(0), &Header::default(), Ticket::default(), None);
        }
        (producer, Consumer::open(fd, RingSlots(2)).unwrap())
    }

    fn answers(producer: &mut Producer, consumer_is_gone: bool) -> Vec<Answer> {
        let mut answers = Vec::new();
        producer.take_answers(consumer_is_gone, |_, _, answer, _| answers.push(answer));
        answers
    }

    #[test]
    fn a_slot_is_free_only_once_its_answer_is_taken() {
        let (mut producer, mut consumer) = ring_with(2);
        consumer.serve(false, |packet| packet.answer(Ok(())));
        assert!(producer.next_payload().is_none());
        assert_eq!(answers(&mut producer, false), [Ok(()), Ok(())]);
        assert!(producer.next_payload().is_some());
    }

    #[test]
    fn the_longest_rejection_arrives_whole() {
        let (key, big) = (Key(u32::MAX), u64::MAX);
        let error = AccessError::OutOfBounds { key, address: big, length: u32::MAX, iova: big, size: big };
        let (mut producer, mut consumer) = ring_with(1);
        consumer.serve(false, |packet| packet.answer(Err(Rejection::Access(error))));
        assert_eq!(answers(&mut producer, false), [Err(Rejection::Access(error))]);
    }

    #[test]
    fn answers_written_before_a_death_are_honoured() {
        let (mut producer, mut consumer) = ring_with(1);
        consumer.serve(false, |packet| packet.answer(Ok(())));
        producer.send(0, CardId(0), &Header::default(), Ticket::default(), None);
        assert_eq!(answers(&mut producer, true), [Ok(()), Err(Rejection::ProcessGone)]);
    }

    #[test]
    fn a_scribbled_mark_fails_its_packet() {
        let (mut producer, consumer) = ring_with(1);
        consumer.ring[0].mark.store(0xdead_beef, Relaxed);
        assert_eq!(answers(&mut producer, false), [Err(Rejection::Garbled)]);
    }

    #[test]
    fn a_file_that_can_shrink_is_no_ring() {
        let fd = rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&fd, size_of::<Ring>() as u64).unwrap();
        assert!(Consumer::open(fd, RingSlots(2)).is_err());
    }
}
