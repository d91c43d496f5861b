//! Memory as the card sees it: addresses in a backing, reached only by DMA.

use std::sync::atomic::{AtomicU8, Ordering};

use zerocopy::{FromBytes, IntoBytes};

use crate::abi::Key;
use crate::error::AdminError;

/// Bytes that another process may change at any moment, such as a packet's payload.
pub type SharedBytes = [AtomicU8];

/// Lets local bytes stand where shared ones are expected.
pub fn shared_bytes(bytes: &mut [u8]) -> &SharedBytes {
    SharedBytes::mut_from_bytes(bytes).expect("bytes have no alignment or size to violate")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// This is the owner's own address space.
    Host,
    /// The card reaches this memory by a path of its own: it is a ring, a doorbell page or a dma-buf.
    Buffer(BufferId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub backing: Backing,
    pub offset: u64,
}

impl Address {
    pub fn host(offset: u64) -> Self {
        Self { backing: Backing::Host, offset }
    }

    pub fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: Address,
    pub length: u64,
}

/// Nothing with the needed rights is mapped at the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaFault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    FromMemory,
    ToMemory,
}

/// A run of bytes that the card has moved through an MR.
#[derive(Clone, Copy, Debug)]
pub struct MrUse {
    pub key: Key,
    pub at: Address,
    pub length: usize,
    pub direction: Direction,
    /// The request goes from this card to itself.
    pub is_loopback: bool,
    /// A peer has named the bytes by an rkey, so the program has not posted them.
    pub is_remote: bool,
}

/// Says how a payload is stored in its slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    #[default]
    Cached,
    /// These non-temporal stores are faster if the peer's core shares no cache with ours.
    Streaming,
}

/// Every [`Memory`] gives its words these orderings, and the tests' model shows that they are enough.
pub const LOAD_ORDER: Ordering = Ordering::Acquire;
pub const STORE_ORDER: Ordering = Ordering::Release;

pub trait Memory {
    fn read(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault>;
    /// Reads as [`Memory::read`] does, and keeps what it stores in `into` out of the CPU's cache.
    fn stream(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault> {
        self.read(from, into)
    }
    fn write(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault>;
    /// Writes as [`Memory::write`] does, and no byte becomes visible before an earlier one.
    fn write_in_order(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault>;

    /// Reports that the card has just moved some bytes of a request.
    fn note_use(&self, _: MrUse) {}

    /// Starts to watch whether software reads the first entry of a ring.
    fn forget_reads(&self, _ring: Address) {}

    /// Returns whether software has certainly not read that entry since [`Memory::forget_reads`].
    fn is_unread(&self, _ring: Address) -> bool {
        false
    }

    /// Returns whether the address is in a GPU's memory.
    fn is_peer(&self, _at: Address) -> bool {
        false
    }

    /// Loads a doorbell. What software wrote before ringing it is visible afterwards.
    fn load_word(&self, at: Address) -> Result<u32, DmaFault>;
    /// Stores a word at once, and after every earlier write.
    fn store_word(&self, at: Address, value: u32) -> Result<(), DmaFault>;
    fn swap_word(&self, at: Address, value: u32) -> Result<u32, DmaFault>;
    /// Stores the value of an event counter, as [`Memory::store_word`] does a word.
    fn store_count(&self, at: Address, value: u64) -> Result<(), DmaFault>;
}

/// Writes an entry of a ring. The word at byte `phase_at` hands it to software, and so goes last.
#[inline(always)]
pub(crate) fn publish(
    memory: &impl Memory,
    at: Address,
    entry: &mut [u8],
    phase_at: usize,
) -> Result<(), DmaFault> {
    let (before, rest) = entry.split_at_mut(phase_at);
    let (word, after) = rest.split_first_chunk_mut().expect("the phase is within the entry");
    if !before.is_empty() {
        memory.write(at, shared_bytes(before))?;
    }
    memory.write(at.plus(phase_at as u64 + 4), shared_bytes(after))?;
    memory.store_word(at.plus(phase_at as u64), u32::from_le_bytes(*word))
}

#[inline]
pub(crate) fn read_value<T: FromBytes + IntoBytes>(memory: &impl Memory, at: Address) -> Result<T, DmaFault> {
    let mut value = T::new_zeroed();
    memory.read(at, shared_bytes(value.as_mut_bytes()))?;
    Ok(value)
}

impl From<DmaFault> for AdminError {
    fn from(_: DmaFault) -> Self {
        Self::Unmapped
    }
}
