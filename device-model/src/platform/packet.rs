//! What crosses the fabric. SRD's own framing is not public, so this one is ours.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::abi::{Gid, Key, Operation, QpNumber};
use crate::error::Nak;

/// Describes a whole operation, and the part of it that one packet covers. Since every packet names the whole
/// remote range, an operation that is out of bounds moves no byte at all.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub source: Gid,
    pub remote_address: u64,
    pub rkey: Key,
    pub total_length: u32,
    pub packet_offset: u32,
    pub packet_length: u32,
    pub qkey: u32,
    pub immediate: u32,
    pub source_qp: QpNumber,
    pub dest_qp: QpNumber,
    pub opcode: u8,
    /// This is the low byte of the request's ordinal on its QP, by which a trace finds its receive.
    pub ordinal: u8,
    pub flags: u16,
}

impl Header {
    pub const DATAGRAM: u16 = 1;
    pub const HAS_IMMEDIATE: u16 = 1 << 1;
    pub const UNSOLICITED: u16 = 1 << 2;
    /// The packet reaches the end of the range, but an empty one follows once all have landed.
    pub const UNFINISHED: u16 = 1 << 3;
    /// The packet repeats an earlier one without its payload, and asks only for the same ACK. A responder
    /// that has not seen the earlier one answers [`Nak::Garbled`].
    pub const ACK_ONLY: u16 = 1 << 4;
    /// The responder should answer this read with [streaming](super::Stores::Streaming) stores.
    pub(crate) const STREAM: u16 = 1 << 5;
    /// The sender [is a P4d](crate::profile::Profile::is_p4d).
    pub(crate) const FROM_P4D: u16 = 1 << 6;
    /// The fabric has doubled this write, and the packet is the copy that arrives first. It gets no ACK.
    pub const FIRST_COPY: u16 = 1 << 7;
    /// The packet is the other copy, which is executed as usual.
    pub const SECOND_COPY: u16 = 1 << 8;

    pub fn operation(&self) -> Option<Operation> {
        Operation::from_repr(self.opcode)
    }

    pub(crate) fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub fn is_last_packet(&self) -> bool {
        self.packet_offset.wrapping_add(self.packet_length) == self.total_length
            && !self.has(Self::UNFINISHED)
    }
}

/// An acknowledgement. A negative one carries the responder's reason.
pub type Ack = Result<(), Nak>;

/// The requester's own record of a packet. It never crosses the fabric, so no peer can forge it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TxContext {
    pub(crate) request: RequestId,
    pub(crate) offset: u32,
    pub(crate) length: u32,
    /// This is set if the packet may have to be sent again.
    pub(crate) unacked: Option<UnackedId>,
}

/// Lets a responder know a packet that it has seen before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PacketId {
    pub sender: u32,
    pub tag: u32,
    /// This grows with each use of the tag, and is never zero.
    pub version: u32,
    /// The packet's first attempt was this many microseconds ago. Hosts have no clock in common.
    pub age: u32,
}

impl PacketId {
    /// Senders that exist at the same time differ modulo this.
    pub const SENDERS: u32 = 4096;

    /// Says whether this is a later use of the same tag.
    pub(crate) fn follows(self, other: Self) -> bool {
        self.version.wrapping_sub(other.version).cast_signed() > 0
    }
}

/// One sending of one packet, in terms that do not depend on timing.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub operation: Operation,
    /// Counts the requests to its destination.
    pub request: u64,
    pub offset: u32,
    pub length: u32,
    /// This differs for each attempt to send the same packet.
    pub retries: u32,
}

/// What the fabric does to an attempt.
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultAction {
    pub is_lost: bool,
    pub ack_is_lost: bool,
    pub is_repeated: bool,
    pub delay: Duration,
    pub ack_delay: Duration,
    pub overtaking: Overtaking,
}

/// Reorders the packets of a path by counting them, since the clock would give another order in each run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Overtaking {
    /// Only first attempts count as overtaking others.
    pub is_first_attempt: bool,
    /// The packet, or its retransmission if it is lost, waits until so many later ones have passed.
    pub packets: u8,
    /// The wait ends after this time, because the program may send no more until the packet has arrived.
    pub longest_wait: Duration,
}

impl Overtaking {
    pub const NONE: Self = Self { is_first_attempt: false, packets: 0, longest_wait: Duration::ZERO };
}

/// Goes with each packet to a card that [has faults](super::PacketPort::has_faults), and with each from a
/// card that has checks enabled.
#[derive(Clone, Copy, Debug)]
pub struct FaultTrailer {
    /// A datagram has none, and must not be repeated.
    pub packet_id: Option<PacketId>,
    pub faults: FaultAction,
}

impl FaultTrailer {
    pub(crate) const NO_FAULTS: Self = Self {
        packet_id: None,
        faults: FaultAction {
            is_lost: false,
            ack_is_lost: false,
            is_repeated: false,
            delay: Duration::ZERO,
            ack_delay: Duration::ZERO,
            overtaking: Overtaking::NONE,
        },
    };
}

slotmap::new_key_type! {
    /// Goes stale when its request ends, so no queue or [`TxContext`] needs to be searched for it.
    pub(crate) struct RequestId;
}

slotmap::new_key_type! {
    /// Its index is the tag, and its version tells the tag's uses apart.
    pub(crate) struct UnackedId;
}
