//! The descriptors that software and the card exchange through the rings. All are little-endian.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const NARROW_WQE: u32 = 64;
pub const WIDE_WQE: u32 = 128;
pub const MAX_INLINE: usize = 80;
/// A UD payload lands this far into the receive buffer.
pub const GRH_SIZE: u32 = 40;

/// The head of a send WQE. Inline data, buffers, or a remote and a local buffer follow it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TxMetaDesc {
    pub request_id: U16,
    pub ctrl1: u8,
    pub ctrl2: u8,
    pub dest_qp: U16,
    /// Bytes if inline, otherwise buffers.
    pub length: U16,
    pub immediate: U32,
    pub ah: U16,
    pub reserved: [u8; 2],
    pub qkey: U32,
    pub reserved2: [u8; 6],
    /// The rest of a 64-bit id.
    pub request_id_high: [U16; 3],
}

impl TxMetaDesc {
    pub const CTRL1_OPCODE: u8 = 0x0f;
    pub const CTRL1_HAS_IMMEDIATE: u8 = 1 << 4;
    pub const CTRL1_INLINE: u8 = 1 << 5;
    pub const CTRL1_META_EXTENSION: u8 = 1 << 6;
    pub const CTRL1_META: u8 = 1 << 7;
    pub const CTRL2_FIRST_AND_LAST: u8 = 0b11 << 2;
    pub const CTRL2_COMPLETION_WANTED: u8 = 1 << 4;
    pub const CTRL2_RESERVED: u8 = 0b1110_0010;
    /// The first of the `reserved` bytes, whose low bits are hints.
    pub const CTRL3_RESERVED: u8 = 0b1111_1100;
}

/// A local or remote buffer in a send WQE.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TxBufDesc {
    pub length: U32,
    pub key: U32,
    pub address: U64,
}

/// A send WQE at its widest.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TxWqe {
    pub meta: TxMetaDesc,
    pub data: [TxBufDesc; 6],
}

/// What follows the head of a WQE that gives pages to a fast region, or takes them away.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FastRegister {
    pub key: U32,
    pub permissions: u8,
    pub flags: u8,
    pub reserved: [u8; 2],
    pub iova: U64,
    pub length: U64,
    /// The only page, or the address of a list.
    pub pages: U64,
}

impl FastRegister {
    pub const OPCODE: u8 = 3;
    /// Uses only `key`.
    pub const INVALIDATE_OPCODE: u8 = 4;

    pub const PAGE_SHIFT: u8 = 0x1f;
    pub const HAS_LIST: u8 = 1 << 5;
}

/// One buffer of a receive.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RxDesc {
    pub address: U64,
    pub request_id: U16,
    pub length: U16,
    pub lkey_and_flags: U32,
}

impl RxDesc {
    pub const RESERVED: u32 = 0x3f << 24;
    pub const FIRST: u32 = 1 << 30;
    pub const LAST: u32 = 1 << 31;
}

/// A completion at its widest; a narrow one ends before `extension`. In that of a send, the three
/// fields after `qp` hold the rest of a 64-bit id.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cqe {
    pub request_id: U16,
    pub status: u8,
    pub flags: u8,
    pub qp: U16,
    pub length: U16,
    pub ah: U16,
    pub source_qp: U16,
    pub immediate: U32,
    /// The upper half of a write's length, or the GID of a sender without a handle.
    pub extension: [u8; 16],
}

impl Cqe {
    pub const NARROW: u32 = 16;
    pub const WIDE: u32 = 32;

    pub const PHASE: u8 = 1;
    pub const SEND_QUEUE: u8 = 1 << 1;
    pub const RECEIVE_QUEUE: u8 = 2 << 1;
    pub const HAS_IMMEDIATE: u8 = 1 << 3;
    pub const OPCODE_SHIFT: u8 = 4;
    pub const UNSOLICITED: u8 = 1 << 7;
}

/// What software writes to a completion queue's doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqDoorbell(pub u32);

impl CqDoorbell {
    pub const ARM: u32 = 1 << 31;
    pub const EVENTS_SHIFT: u32 = 29;

    pub fn consumed(self) -> u16 {
        self.0 as u16
    }

    /// Modulo four.
    pub fn events_handled(self) -> u8 {
        (self.0 >> Self::EVENTS_SHIFT) as u8 & 3
    }

    pub fn arms(self) -> bool {
        self.0 & Self::ARM != 0
    }
}

const _: () = {
    assert!(size_of::<TxMetaDesc>() == 32);
    assert!(size_of::<TxWqe>() == WIDE_WQE as usize);
    assert!(size_of::<RxDesc>() == 16);
    assert!(size_of::<Cqe>() == Cqe::WIDE as usize);
};
