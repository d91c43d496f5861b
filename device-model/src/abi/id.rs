//! The names by which software refers to the card's objects.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($int:ty) = $format:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(transparent)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    )*};
}

numbers! {
    /// A protection domain.
    PdNumber(u16) = "PD {}";
    /// A user access region: the doorbells of one opened context.
    UarNumber(u16) = "UAR {}";
    CqNumber(u16) = "CQ {}";
    QpNumber(u16) = "QP {}";
    /// An event queue, which turns the events of completion queues into interrupts.
    EqNumber(u16) = "EQ {}";
    CounterNumber(u16) = "event counter {}";
    /// An address handle: a destination card, as known to one protection domain.
    AhNumber(u16) = "AH {}";
    /// Both the lkey and the rkey of a region.
    Key(u32) = "key {:#x}";
}

impl AhNumber {
    /// A receive's CQE has this AH if the receiver has none for the sender.
    pub const UNKNOWN: Self = Self(0xffff);
}

impl Key {
    /// Descriptors keep an lkey in this many bits, those of `EFA_IO_TX_BUF_DESC_LKEY_MASK`.
    pub const BITS: u32 = 24;
    /// This many deregistered keys are remembered, so that a later use of one can be explained.
    pub const REMEMBERED: usize = 1024;

    pub(crate) fn from_descriptor(word: u32) -> Self {
        Self(word & ((1 << Self::BITS) - 1))
    }
}

/// A card's address on the fabric.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

/// A QP's transport. The admin commands number it as `enum efa_admin_qp_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Transport {
    Ud,
    Srd,
}

/// A QP's state, `enum efa_admin_qp_state`. Verbs' `enum ibv_qp_state` has the same numbers.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::FromRepr,
    strum::VariantArray,
)]
#[strum(serialize_all = "UPPERCASE")]
#[repr(u8)]
pub enum QpState {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl QpState {
    pub fn may_become(self, next: Self) -> bool {
        use QpState::*;
        match next {
            Reset => true,
            Err => self != Reset,
            Init => matches!(self, Reset | Init),
            Rtr => self == Init,
            Rts => matches!(self, Rtr | Rts | Sqd | Sqe),
            Sqd => matches!(self, Rts | Sqd),
            Sqe => false,
        }
    }

    pub(crate) fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

/// An operation that moves data: `EFA_IO_SEND`, `EFA_IO_RDMA_READ` or `EFA_IO_RDMA_WRITE` of `enum
/// efa_io_send_op_type`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    strum::FromRepr,
    strum::EnumCount,
    strum::Display,
    strum::EnumString,
    Serialize,
    Deserialize,
)]
#[strum(ascii_case_insensitive, serialize_all = "lowercase")]
#[repr(u8)]
pub enum Operation {
    Send = 0,
    Read = 1,
    Write = 2,
}
