//! The ring that carries one process's packets to another, and their ACKs back.
//!
//! A slot goes round a cycle: the producer fills it and marks it sent, the consumer executes the packet and
//! marks it acknowledged, and the producer takes the ACK or NAK. That, and the data of a read, travel in the
//! packet's own slot. So a consumer never waits for room, and two processes that flood each other cannot
//! deadlock. Each side keeps its position to itself and publishes with one store, so a process may die at
//! any instruction.
//!
//! A packet under fault rules has a trailer that says when it is due. The consumer holds it until
//! then and serves later ones, so ACKs too are then taken out of order.
//!
//! An end does not poll all its rings. It stops watching an idle one, and its peer then marks the ring in a
//! [`ReadyMap`]. See [`Watchlist`].

mod consumer;
#[cfg(test)]
mod interleavings;
mod offers;
mod producer;
mod slot;
mod waker;
mod watchlist;

use std::str::FromStr;
use std::sync::atomic::AtomicU32;

use az::Az;
use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

pub use self::consumer::Consumer;
pub use self::producer::Producer;
pub use self::slot::RxPacket;
pub use self::waker::{Urgency, WakeOn, WakerHandle, Wakers};
pub(crate) use self::watchlist::{Activity, Watch, Watched, Watchlist};
pub use self::watchlist::{Fenced, ReadyMap};

pub const MAX_SLOTS: usize = 64;

#[derive(FromBytes)]
#[repr(C)]
pub struct Ring<W = AtomicU32> {
    consumer_watch: Watch<W>,
    producer_watch: Watch<W>,
    slots: [slot::Slot<W>; MAX_SLOTS],
}

impl Ring {
    pub const FIRST_SLOT: u64 = std::mem::offset_of!(Self, slots) as u64;
}

/// The number of packets that may be in flight in a ring. It is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct RingSlots(u32);

impl Default for RingSlots {
    fn default() -> Self {
        Self(MAX_SLOTS.az())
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
    /// Returns the size of the next ring of a port that already has that many `rings`, on a host with that
    /// many `processes`. Later rings are smaller, because their number grows with the square of a job's size.
    pub(crate) fn among(self, rings: usize, processes: u32) -> Self {
        Self(self.0.min(match (processes, rings) {
            (..=96, ..8) | (..=160, ..4) | (_, ..2) => 64,
            (..=96, ..24) => 16,
            (..=96, _) => 8,
            (..=160, _) => 4,
            _ => 2,
        }))
    }

    #[inline]
    pub fn index(self, packet: u32) -> usize {
        (packet & (self.0 - 1)) as usize % MAX_SLOTS
    }
}

#[cfg(test)]
mod tests {
    use softefa_device_model::abi::Key;
    use softefa_device_model::error::{AccessError, Nak};
    use softefa_device_model::platform::{Ack, Header};

    use super::*;
    use crate::topology::CardId;

    fn ring_with(packets: u32) -> (Producer<()>, Consumer) {
        let (mut producer, fd) = Producer::create(RingSlots(2)).unwrap();
        for _ in 0..packets {
            producer.send(CardId(0), &Header::default(), (), None);
        }
        (producer, Consumer::open(fd, RingSlots(2)).unwrap())
    }

    fn acks(producer: &mut Producer<()>, consumer_is_gone: bool) -> Vec<Ack> {
        let mut acks = Vec::new();
        producer.take_acks(&consumer_is_gone.then_some(Nak::ProcessGone), |(), ack, _| acks.push(ack));
        acks
    }

    #[test]
    fn a_slot_is_free_only_once_its_ack_is_taken() {
        let (mut producer, mut consumer) = ring_with(2);
        consumer.serve(false, |packet| packet.ack(Ok(())));
        assert!(producer.next_payload().is_none());
        assert_eq!(acks(&mut producer, false), [Ok(()), Ok(())]);
        assert!(producer.next_payload().is_some());
    }

    #[test]
    fn the_longest_nak_arrives_whole() {
        let (key, big) = (Key(u32::MAX), u64::MAX);
        let error = AccessError::OutOfBounds { key, address: big, length: u32::MAX, iova: big, size: big };
        let (mut producer, mut consumer) = ring_with(1);
        consumer.serve(false, |packet| packet.ack(Err(Nak::Access(error))));
        assert_eq!(acks(&mut producer, false), [Err(Nak::Access(error))]);
    }

    #[test]
    fn acks_written_before_a_death_are_honoured() {
        let (mut producer, mut consumer) = ring_with(1);
        consumer.serve(false, |packet| packet.ack(Ok(())));
        producer.send(CardId(0), &Header::default(), (), None);
        assert_eq!(acks(&mut producer, true), [Ok(()), Err(Nak::ProcessGone)]);
    }

    #[test]
    fn a_scribbled_mark_fails_its_packet() {
        let (mut producer, fd) = Producer::create(RingSlots(2)).unwrap();
        producer.send(CardId(0), &Header::default(), (), None);
        rustix::io::pwrite(fd, b"junk", Ring::FIRST_SLOT).unwrap();
        assert_eq!(acks(&mut producer, false), [Err(Nak::Garbled)]);
    }

    #[test]
    fn a_file_that_can_shrink_is_no_ring() {
        let fd = rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&fd, size_of::<Ring>() as u64).unwrap();
        assert!(Consumer::open(fd, RingSlots(2)).is_err());
    }
}
