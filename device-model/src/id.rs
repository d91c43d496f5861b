//! The names by which software refers to the card's objects.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($int:ty) = $format:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// In a receive completion: the receiver has no handle for the sender.
    pub const UNKNOWN: Self = Self(0xffff);
}

impl Key {
    /// Descriptors keep an lkey in this many bits.
    pub const BITS: u32 = 24;
    /// How many deregistered keys are kept in mind, to explain a later use.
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

/// Hands out numbers in rotation, so that a stale one stays invalid for as long as possible.
#[derive(Default)]
pub(crate) struct Rotation(u16);

impl Rotation {
    pub fn next_free(&mut self, limit: u32, in_use: impl Fn(u16) -> bool) -> Option<u16> {
        let limit = limit.min(u16::MAX.into());
        let number = (0..limit).map(|i| ((u32::from(self.0) + i) % limit) as u16).find(|&n| !in_use(n))?;
        self.0 = number + 1;
        Some(number)
    }
}
