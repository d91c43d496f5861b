//! One packet's place in a ring, and the mark that says whose turn it is.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use softefa_device_model::{Answer, Header, MAX_PAYLOAD, Rejection, SharedBytes, Stamp};
use zerocopy::{FromBytes, transmute};

use crate::CardId;
use crate::word::Word;

const HEADER_WORDS: usize = size_of::<Header>() / 8;
/// Room for the longest encoded [`Rejection`].
const REJECTION_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Sent = 1,
    Accepted = 2,
    Rejected = 3,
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
    /// No packet, but the end of the ring.
    pub const FAREWELL: Self = Self(1 << 18);

    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct Slot<W = AtomicU32> {
    pub(super) mark: W,
    pub(super) label: AtomicU32,
    pub(super) header: [AtomicU64; HEADER_WORDS],
    pub(super) payload: [AtomicU8; MAX_PAYLOAD],
    pub(super) due: AtomicU64,
    /// A [`Stamp`], unless its version is zero.
    pub(super) stamp: [AtomicU32; 3],
}

impl<W: Word> Slot<W> {
    pub(super) fn set_header(&self, header: &Header) {
        let words: [u64; HEADER_WORDS] = transmute!(*header);
        self.header.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    pub(super) fn set_trailer(&self, due: u64, stamp: Option<Stamp>) {
        self.due.store(due, Relaxed);
        let words = stamp.map_or([0; 3], |stamp| [stamp.sender, stamp.tag, stamp.version]);
        self.stamp.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    pub(super) fn publish(&self, packet: u32, label: Label) {
        self.label.store(label.0, Relaxed);
        self.mark.store(mark(packet, Stage::Sent), Release);
    }

    /// `None` until that packet is here.
    #[inline]
    pub(super) fn label(&self, packet: u32) -> Option<Label> {
        (self.mark.load(Acquire) == mark(packet, Stage::Sent)).then(|| Label(self.label.load(Relaxed)))
    }

    /// `label` is what the slot had when it was first looked at.
    #[inline]
    pub(super) fn arrival(&self, number: u32, label: Label) -> Arrival<'_> {
        let words: [u64; HEADER_WORDS] = std::array::from_fn(|i| self.header[i].load(Relaxed));
        let stamp = label.has(Label::HAS_TRAILER).then(|| self.stamp.each_ref().map(|it| it.load(Relaxed)));
        let stamp = stamp.map(|[sender, tag, version]| Stamp { sender, tag, version });
        Arrival {
            header: transmute!(words),
            stamp: stamp.filter(|stamp| stamp.version != 0),
            card: CardId(label.0 as u16),
            number,
            mark: &self.mark,
            payload: &self.payload,
        }
    }

    pub(super) fn answer(&self, packet: u32) -> Option<Answer> {
        match self.mark.load(Acquire) {
            seen if seen == mark(packet, Stage::Sent) => None,
            seen if seen == mark(packet, Stage::Accepted) => Some(Ok(())),
            seen if seen == mark(packet, Stage::Rejected) => Some(Err(self.rejection())),
            _ => Some(Err(Rejection::Garbled)),
        }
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
    pub(crate) number: u32,
    pub(super) mark: &'a dyn Word,
    pub(super) payload: &'a [AtomicU8; MAX_PAYLOAD],
}

impl Arrival<'_> {
    pub fn payload(&self) -> &SharedBytes {
        self.payload
    }

    #[inline]
    pub fn answer(&self, answer: Answer) {
        let stage = answer.map_or_else(|rejection| self.reject(rejection), |()| Stage::Accepted);
        self.mark.store(mark(self.number, stage), Release);
    }

    #[cold]
    fn reject(&self, rejection: Rejection) -> Stage {
        let mut buffer = [0; REJECTION_BYTES];
        let bytes = postcard::to_slice(&rejection, &mut buffer).expect("every rejection fits");
        self.payload.iter().zip(bytes).for_each(|(to, byte)| to.store(*byte, Relaxed));
        Stage::Rejected
    }
}
