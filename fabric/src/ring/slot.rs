//! One packet's place in a ring, and the mark that says whose turn it is.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use az::{SaturatingAs, WrappingAs};
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Ack, Header, Overtaking, PacketId, SharedBytes};
use softefa_device_model::profile::MAX_PAYLOAD;
use softefa_os::atomic::Word;
use zerocopy::{FromBytes, transmute};

use crate::topology::CardId;

const HEADER_WORDS: usize = size_of::<Header>() / 8;
/// This is room for the longest encoded [`Nak`].
const NAK_BYTES: usize = 64;
pub(super) const TAKEN: u64 = 0;

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Sent = 1,
    Ack = 2,
    Nak = 3,
}

/// The packet's number is in the mark, so a slot never has to be cleared.
pub(super) fn mark(packet: u32, stage: Stage) -> u32 {
    packet << 2 | stage as u32
}

/// The destination card, with flags above it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Label(pub u32);

impl Label {
    pub const HAS_TRAILER: u32 = 1 << 16;
    pub const IS_REPEATED: u32 = 1 << 17;
    /// Marks the end of the ring, and not a packet.
    pub const CLOSED: Self = Self(1 << 18);
    /// The consumer sets this on a doubled write that it holds, once the first copy has landed.
    pub const HAS_LANDED: u32 = 1 << 19;
    /// It sets this on a packet that was due, and has then waited for others to overtake it.
    pub const HAS_WAITED: u32 = 1 << 20;

    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct Slot<W = AtomicU32> {
    pub(super) mark: W,
    pub(super) label: AtomicU32,
    pub(super) header: [AtomicU64; HEADER_WORDS],
    pub(super) payload: [AtomicU8; MAX_PAYLOAD],
    /// The consumer sets this to [`TAKEN`] before it executes a packet that has a trailer.
    pub(super) due: AtomicU64,
    /// Holds a [`PacketId`], unless the version is zero.
    pub(super) packet_id: [AtomicU32; 4],
    /// Holds the fields of an [`Overtaking`], with the time in microseconds.
    pub(super) overtaking: [AtomicU32; 3],
}

impl<W: Word> Slot<W> {
    pub(super) fn set_header(&self, header: &Header) {
        let words: [u64; HEADER_WORDS] = transmute!(*header);
        self.header.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    pub(super) fn set_trailer(&self, due: u64, packet_id: Option<PacketId>) {
        self.due.store(due, Relaxed);
        let words = packet_id.map_or([0; 4], |it| [it.sender, it.tag, it.version, it.age]);
        self.packet_id.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    pub(super) fn set_overtaking(&self, Overtaking { is_first_attempt, packets, longest_wait }: Overtaking) {
        let words = [is_first_attempt.into(), packets.into(), longest_wait.as_micros().saturating_as()];
        self.overtaking.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    pub(super) fn overtaking(&self) -> Overtaking {
        let [is_first_attempt, packets, microseconds] = self.overtaking.each_ref().map(|it| it.load(Relaxed));
        let longest_wait = Duration::from_micros(microseconds.into());
        Overtaking { is_first_attempt: is_first_attempt != 0, packets: packets.saturating_as(), longest_wait }
    }

    pub(super) fn publish(&self, packet: u32, label: Label) {
        self.label.store(label.0, Relaxed);
        self.mark.store(mark(packet, Stage::Sent), Release);
    }

    /// Returns `None` until that packet has been sent.
    #[inline]
    pub(super) fn label(&self, packet: u32) -> Option<Label> {
        (self.mark.load(Acquire) == mark(packet, Stage::Sent)).then(|| Label(self.label.load(Relaxed)))
    }

    /// Takes the `label` that was read earlier, because the sender could have changed it since.
    #[inline(always)]
    pub(super) fn rx_packet(&self, number: u32, label: Label) -> RxPacket<'_> {
        let words: [u64; HEADER_WORDS] = std::array::from_fn(|i| self.header[i].load(Relaxed));
        let packet_id =
            label.has(Label::HAS_TRAILER).then(|| self.packet_id.each_ref().map(|it| it.load(Relaxed)));
        let packet_id = packet_id.map(|[sender, tag, version, age]| PacketId { sender, tag, version, age });
        RxPacket {
            header: transmute!(words),
            packet_id: packet_id.filter(|packet_id| packet_id.version != 0),
            card: CardId(label.0.wrapping_as()),
            number,
            mark: &self.mark,
            payload: &self.payload,
        }
    }

    #[inline(always)]
    pub(super) fn stage(&self, packet: u32) -> Option<Stage> {
        let seen = self.mark.load(Acquire);
        [Stage::Ack, Stage::Sent, Stage::Nak].into_iter().find(|&stage| seen == mark(packet, stage))
    }

    pub(super) fn ack(&self, packet: u32) -> Option<Ack> {
        match self.stage(packet) {
            Some(Stage::Sent) => None,
            Some(Stage::Ack) => Some(Ok(())),
            Some(Stage::Nak) => Some(Err(self.nak())),
            None => Some(Err(Nak::Garbled)),
        }
    }

    #[cold]
    fn nak(&self) -> Nak {
        let bytes: [u8; NAK_BYTES] = std::array::from_fn(|i| self.payload[i].load(Relaxed));
        postcard::from_bytes(&bytes).unwrap_or(Nak::Garbled)
    }
}

/// A packet that the consumer must acknowledge.
pub struct RxPacket<'a> {
    /// This is a copy, so the sender cannot change it after it has been checked.
    pub header: Header,
    pub packet_id: Option<PacketId>,
    pub card: CardId,
    pub number: u32,
    pub(super) mark: &'a dyn Word,
    pub(super) payload: &'a [AtomicU8; MAX_PAYLOAD],
}

impl RxPacket<'_> {
    pub fn payload(&self) -> &SharedBytes {
        self.payload
    }

    #[inline(always)]
    pub fn ack(&self, ack: Ack) {
        let stage = ack.map_or_else(|nak| self.write_nak(nak), |()| Stage::Ack);
        self.mark.store(mark(self.number, stage), Release);
    }

    #[cold]
    fn write_nak(&self, nak: Nak) -> Stage {
        let mut buffer = [0; NAK_BYTES];
        let bytes = postcard::to_slice(&nak, &mut buffer).expect("every NAK fits");
        self.payload.iter().zip(bytes).for_each(|(to, byte)| to.store(*byte, Relaxed));
        Stage::Nak
    }
}
