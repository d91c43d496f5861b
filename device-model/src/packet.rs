//! What crosses the fabric. SRD's own framing is not public, so this one is ours.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::requester::RequestId;
use crate::{Gid, Key, QpNumber, Rejection};

/// The largest MTU of any card.
pub const MAX_PAYLOAD: usize = 8928;

/// Numbered as in WQEs and CQEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::EnumCount)]
#[repr(u8)]
pub enum Operation {
    Send = 0,
    Read = 1,
    Write = 2,
}

/// Describes a whole operation, and the piece of it that one packet covers. Since every piece
/// names the whole remote range, an operation that is out of bounds moves no byte at all.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub source: Gid,
    pub remote_address: u64,
    pub rkey: Key,
    pub total_length: u32,
    pub piece_offset: u32,
    pub piece_length: u32,
    pub qkey: u32,
    pub immediate: u32,
    pub source_qp: QpNumber,
    pub dest_qp: QpNumber,
    pub opcode: u16,
    pub flags: u16,
}

impl Header {
    pub(crate) const DATAGRAM: u16 = 1;
    pub(crate) const HAS_IMMEDIATE: u16 = 1 << 1;
    pub(crate) const UNSOLICITED: u16 = 1 << 2;

    pub(crate) fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn is_last_piece(&self) -> bool {
        self.piece_offset + self.piece_length == self.total_length
    }
}

/// An acknowledgement. A negative one carries the responder's reason.
pub type Answer = Result<(), Rejection>;

/// The requester's own record of a packet. It never crosses the fabric, so no peer can forge it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    pub(crate) request: RequestId,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}
