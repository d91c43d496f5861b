//! GPU memory, as the cards see it. The CUDA stand-in allocates it in an arena that the CPU may not
//! touch, and maps it one arena's length further on, where DMA finds it.

use std::sync::OnceLock;

use crate::Error;
use crate::error::BY_ADDRESS;

pub(crate) const GPU_PAGE_SIZE: u64 = 64 << 10;

pub struct Arena {
    pub start: u64,
    pub length: u64,
    /// This is set if the instance type has GPUDirect.
    pub is_reachable: bool,
    pub needs_dmabuf: bool,
}

pub(crate) static ARENA: OnceLock<Arena> = OnceLock::new();

pub(crate) fn arena_with(address: u64) -> Option<&'static Arena> {
    ARENA.get().filter(|arena| address.wrapping_sub(arena.start) < arena.length)
}

/// Returns where a card reaches `address`, if that is in GPU memory.
pub(crate) fn window_of(address: u64, is_dmabuf: bool) -> Result<Option<u64>, Error> {
    match arena_with(address) {
        Some(Arena { is_reachable: false, .. }) => {
            Err(Error::Unpinnable { address, needed: "for cards, since this instance type has no GPUDirect" })
        }
        Some(Arena { needs_dmabuf: true, .. }) if !is_dmabuf => {
            Err(Error::Unpinnable { address, needed: BY_ADDRESS })
        }
        arena => Ok(arena.map(|arena| address + arena.length)),
    }
}

#[inline]
pub(crate) fn is_window(address: u64) -> bool {
    ARENA.get().is_some_and(|arena| address.wrapping_sub(arena.start + arena.length) < arena.length)
}
