//! The descriptors that software and the card exchange through the rings, from `efa_io_defs.h`. All are
//! little-endian. A structure's constant `X` is upstream's `EFA_IO_<STRUCTURE>_X_MASK`, and an `address`
//! joins `buf_addr_lo` and `buf_addr_hi`.

use az::Az;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of `efa_io_tx_wqe`.
pub const NARROW_WQE: u32 = 64;
/// The size of rdma-core's `efa_io_tx_wqe_128`.
pub const WIDE_WQE: u32 = 128;
/// The room for inline data in a wide WQE, rdma-core's `EFA_IO_TX_DESC_INLINE_MAX_SIZE_128`.
pub const MAX_INLINE: usize = 80;
/// A UD payload lands this far into the receive buffer, which leaves room for a `struct ibv_grh`.
pub const GRH_SIZE: u32 = 40;
/// A send has at most this many buffers, `EFA_IO_TX_DESC_NUM_BUFS`.
pub const NUM_BUFS: u16 = 2;
/// A read or write has this many local buffers, `EFA_IO_TX_DESC_NUM_RDMA_BUFS`.
pub const NUM_RDMA_BUFS: u16 = 1;

/// The operation `EFA_IO_FAST_REG` gives pages to a fast MR.
pub const FAST_REG: u8 = 3;
/// The operation `EFA_IO_FAST_INV` takes them away.
pub const FAST_INV: u8 = 4;

/// The header of a send WQE, `efa_io_tx_meta_desc`. It is followed by inline data, by local buffers, or by a
/// remote and a local buffer.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TxMetaDesc {
    pub req_id: U16,
    pub ctrl1: u8,
    pub ctrl2: u8,
    pub dest_qp_num: U16,
    /// This counts bytes if the data is inline, and otherwise buffers.
    pub length: U16,
    pub immediate_data: U32,
    pub ah: U16,
    pub ctrl3: u8,
    pub reserved: u8,
    pub qkey: U32,
    pub reserved2: [u8; 6],
    /// These are the upper 48 bits of a 64-bit request id.
    pub req_id_ex: [U16; 3],
}

impl TxMetaDesc {
    // These are in `ctrl1`.
    pub const OP_TYPE: u8 = 0x0f;
    pub const HAS_IMM: u8 = 1 << 4;
    pub const INLINE_MSG: u8 = 1 << 5;
    pub const META_EXTENSION: u8 = 1 << 6;
    pub const META_DESC: u8 = 1 << 7;

    // These are in `ctrl2`.
    pub const PHASE: u8 = 1;
    pub const FIRST: u8 = 1 << 2;
    pub const LAST: u8 = 1 << 3;
    pub const FIRST_AND_LAST: u8 = Self::FIRST | Self::LAST;
    pub const COMP_REQ: u8 = 1 << 4;
    pub const CTRL2_RESERVED: u8 = !(Self::PHASE | Self::FIRST_AND_LAST | Self::COMP_REQ);

    // These are in `ctrl3`.
    pub const PROCESSING_HINTS: u8 = 0b11;
    pub const CTRL3_RESERVED: u8 = !Self::PROCESSING_HINTS;
}

/// A buffer in a send WQE: `efa_io_tx_buf_desc` with an lkey, or `efa_io_remote_mem_addr` with an rkey.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TxBufDesc {
    pub length: U32,
    pub key: U32,
    pub address: U64,
}

/// A wide send WQE. A narrow one, `efa_io_tx_wqe`, ends after two buffers.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TxWqe {
    pub meta: TxMetaDesc,
    pub data: [TxBufDesc; 6],
}

/// The body of a [`FAST_REG`] WQE, `efa_io_fast_mr_reg_req`. That of a [`FAST_INV`] has only the `lkey`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FastMrRegReq {
    pub lkey: U32,
    pub permissions: u8,
    pub flags: u8,
    pub reserved: [u8; 2],
    pub iova: U64,
    pub mr_length: U64,
    /// This is the address of the only page, or of a list of pages.
    pub pbl: U64,
}

impl FastMrRegReq {
    pub const PHYS_PAGE_SIZE_SHIFT: u8 = 0x1f;
    /// This is `EFA_IO_FRWR_DIRECT_PBL`, shifted into the field `PBL_MODE`.
    pub const DIRECT_PBL: u8 = 1 << 5;
}

/// One buffer of a receive, `efa_io_rx_desc`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RxDesc {
    pub address: U64,
    pub req_id: U16,
    pub length: U16,
    pub lkey_ctrl: U32,
}

impl RxDesc {
    pub const RESERVED: u32 = 0x3f << 24;
    pub const FIRST: u32 = 1 << 30;
    pub const LAST: u32 = 1 << 31;
}

/// A wide CQE, `efa_io_rx_cdesc_ex`. A narrow one, `efa_io_rx_cdesc`, ends before `extension`. The CQE of a
/// send is `efa_io_tx_cdesc`, whose `req_id_ex` lies in the three fields after `qp_num`. The masks of `flags`
/// are `EFA_IO_CDESC_COMMON_*_MASK`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cqe {
    pub req_id: U16,
    pub status: u8,
    pub flags: u8,
    pub qp_num: U16,
    pub length: U16,
    pub ah: U16,
    pub src_qp_num: U16,
    pub imm: U32,
    /// This union holds the upper half of a write's length, or the GID of a sender that has no AH.
    pub extension: [u8; 16],
}

impl Cqe {
    pub const NARROW: u32 = 16;
    pub const WIDE: u32 = 32;

    pub const PHASE: u8 = 1;
    // These two are `enum efa_io_queue_type`, shifted into the field `Q_TYPE`.
    pub const SEND_QUEUE: u8 = 1 << 1;
    pub const RECV_QUEUE: u8 = 2 << 1;
    pub const HAS_IMM: u8 = 1 << 3;
    pub const OP_TYPE: u8 = 0b111 << Self::OP_TYPE_SHIFT;
    pub const OP_TYPE_SHIFT: u8 = 4;
    pub const UNSOLICITED: u8 = 1 << 7;
}

/// What software writes to a CQ's doorbell. The masks are `EFA_IO_REGS_CQ_DB_*_MASK` in rdma-core's
/// `efa_io_regs_defs.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqDoorbell(pub u32);

impl CqDoorbell {
    pub const CONSUMER_INDEX: u32 = 0xffff;
    pub const CMD_SN: u32 = 0b11 << Self::CMD_SN_SHIFT;
    pub const ARM: u32 = 1 << 31;
    pub const CMD_SN_SHIFT: u32 = 29;
    pub const CMD_SN_MODULUS: u8 = 4;
    pub const RESERVED: u32 = !(Self::CONSUMER_INDEX | Self::CMD_SN | Self::ARM);

    pub fn consumed(self) -> u16 {
        (self.0 & Self::CONSUMER_INDEX).az()
    }

    /// Returns the number of events that software has handled, modulo four.
    pub fn cmd_sn(self) -> u8 {
        ((self.0 & Self::CMD_SN) >> Self::CMD_SN_SHIFT).az()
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
