//! The ring that carries one process's packets to another, and their answers back.
//!
//! A slot goes round a cycle: the producer fills it and marks it sent, the consumer carries the
//! packet out and marks it answered, and the producer takes the answer. The answer, and the data of
//! a read, travel in the packet's own slot. So a consumer never waits for room, and two processes
//! that flood each other cannot deadlock. Each side keeps its position to itself and publishes with
//! one store, so a process may die at any instruction.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::str::FromStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use softefa_device_model::{Answer, Header, MAX_PAYLOAD, Rejection, SharedBytes, Ticket};
use zerocopy::{FromBytes, transmute};

use crate::CardId;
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
        Self(32)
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
}

type Ring = [Slot; MAX_SLOTS];

pub(crate) struct Producer {
    ring: Shared<Ring>,
    slots: RingSlots,
    sent: u32,
    answered: u32,
    /// The local card and its ticket, for each slot in flight.
    tickets: [(usize, Ticket); MAX_SLOTS],
}

impl Producer {
    pub fn create(slots: RingSlots) -> io::Result<(Self, OwnedFd)> {
        let (ring, fd) = Shared::create("softefa-ring", Others::Write)?;
        Ok((Self { ring, slots, sent: 0, answered: 0, tickets: [Default::default(); MAX_SLOTS] }, fd))
    }

    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.answered)
    }

    pub fn next_payload(&self) -> Option<&SharedBytes> {
        (self.in_flight() < self.slots.0).then(|| &self.ring[self.slots.index(self.sent)].payload[..])
    }

    pub fn send(&mut self, from: usize, to: CardId, header: &Header, ticket: Ticket) {
        let index = self.slots.index(self.sent);
        let slot = &self.ring[index];
        let words: [u64; HEADER_WORDS] = transmute!(*header);
        slot.header.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
        slot.card.store(to.0.into(), Relaxed);
        slot.mark.store(mark(self.sent, Stage::Sent), Release);
        self.tickets[index] = (from, ticket);
        self.sent = self.sent.wrapping_add(1);
    }

    /// Hands over the answers that have come, or one for every packet if the consumer is gone.
    pub fn take_answers(
        &mut self,
        consumer_is_gone: bool,
        mut take: impl FnMut(usize, Ticket, Answer, &SharedBytes),
    ) -> bool {
        let before = self.answered;
        while self.in_flight() > 0 {
            let index = self.slots.index(self.answered);
            let slot = &self.ring[index];
            let answer = match slot.mark.load(Acquire) {
                seen if seen == mark(self.answered, Stage::Accepted) => Ok(()),
                seen if seen == mark(self.answered, Stage::Rejected) => Err(slot.rejection()),
                seen if seen != mark(self.answered, Stage::Sent) => Err(Rejection::Garbled),
                _ if consumer_is_gone => Err(Rejection::ProcessGone),
                _ => break,
            };
            let (card, ticket) = self.tickets[index];
            take(card, ticket, answer, &slot.payload);
            self.answered = self.answered.wrapping_add(1);
        }
        self.answered != before
    }
}

impl Slot {
    fn rejection(&self) -> Rejection {
        let bytes: [u8; REJECTION_BYTES] = std::array::from_fn(|i| self.payload[i].load(Relaxed));
        postcard::from_bytes(&bytes).unwrap_or(Rejection::Garbled)
    }
}

/// A packet that the consumer must answer.
pub struct Arrival<'a> {
    /// A copy, which the sender cannot change after it has been checked.
    pub header: Header,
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
}

impl Consumer {
    pub fn open(fd: impl AsFd, slots: RingSlots) -> io::Result<Self> {
        Ok(Self { ring: Shared::map(fd, Others::Write)?, slots, received: 0 })
    }

    /// Serves one ring's worth at most, so that a fast sender cannot keep the caller here.
    pub fn serve(&mut self, mut serve: impl FnMut(&Arrival)) -> bool {
        let before = self.received;
        for _ in 0..self.slots.0 {
            let slot = &self.ring[self.slots.index(self.received)];
            if slot.mark.load(Acquire) != mark(self.received, Stage::Sent) {
                break;
            }
            let words: [u64; HEADER_WORDS] = std::array::from_fn(|i| slot.header[i].load(Relaxed));
            let card = CardId(slot.card.load(Relaxed) as u16);
            serve(&Arrival { header: transmute!(words), card, slot, number: self.received });
            self.received = self.received.wrapping_add(1);
        }
        self.received != before
    }
}

#[cfg(test)]
mod tests {
    use softefa_device_model::{AccessError, Key};

    use super::*;

    fn ring_with(packets: u32) -> (Producer, Consumer) {
        let (mut producer, fd) = Producer::create(RingSlots(2)).unwrap();
        for _ in 0..packets {
            producer.send(0, CardId(0), &Header::default(), Ticket::default());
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
        consumer.serve(|packet| packet.answer(Ok(())));
        assert!(producer.next_payload().is_none());
        assert_eq!(answers(&mut producer, false), [Ok(()), Ok(())]);
        assert!(producer.next_payload().is_some());
    }

    #[test]
    fn the_longest_rejection_arrives_whole() {
        let (key, big) = (Key(u32::MAX), u64::MAX);
        let error = AccessError::OutOfBounds { key, address: big, length: u32::MAX, iova: big, size: big };
        let (mut producer, mut consumer) = ring_with(1);
        consumer.serve(|packet| packet.answer(Err(Rejection::Access(error))));
        assert_eq!(answers(&mut producer, false), [Err(Rejection::Access(error))]);
    }

    #[test]
    fn answers_written_before_a_death_are_honoured() {
        let (mut producer, mut consumer) = ring_with(1);
        consumer.serve(|packet| packet.answer(Ok(())));
        producer.send(0, CardId(0), &Header::default(), Ticket::default());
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
