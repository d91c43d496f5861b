//! The addresses of GPU memory. The CPU may not touch the arena itself; what is allocated in it is
//! mapped one arena's length further on, in its *window*, which copies use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::AsFd;

use az::Az;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::status::{Error, Result};

/// GPU memory is allocated in these pages.
pub const PAGE: u64 = 64 << 10;
/// This is the granularity of the virtual-memory calls.
pub const LARGE_PAGE: u64 = 2 << 20;
const UNUSED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub struct Arena {
    pub start: u64,
    pub length: u64,
    /// This maps the start of each reservation to its end.
    reserved: BTreeMap<u64, u64>,
}

impl Arena {
    /// Reserves as many addresses as it can, because Valgrind and `ulimit -v` allow fewer than the most.
    pub fn new() -> Result<Self> {
        let reserve = |length: u64| {
            // SAFETY: it takes addresses that nothing has.
            let start = unsafe {
                mmap_anonymous(
                    std::ptr::null_mut(),
                    (2 * length + LARGE_PAGE).az(),
                    ProtFlags::empty(),
                    UNUSED,
                )
            };
            let start = (start.ok()? as u64).next_multiple_of(LARGE_PAGE);
            Some(Self { start, length, reserved: BTreeMap::new() })
        };
        (28..=42).rev().find_map(|bits| reserve(1 << bits)).ok_or(Error::OutOfMemory)
    }

    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }

    pub fn window(&self, address: u64) -> u64 {
        address + self.length
    }

    /// Takes the lowest addresses that fit. NVIDIA's driver reuses them at once too, which is what breaks a
    /// cache of registrations.
    pub fn reserve(&mut self, length: u64, alignment: u64) -> Result<u64> {
        let starts = [self.start].into_iter().chain(self.reserved.values().copied());
        let ends = self.reserved.keys().copied().chain([self.start + self.length]);
        let fit = |(start, end): (u64, u64)| {
            start.checked_next_multiple_of(alignment).filter(|it| length <= end.saturating_sub(*it))
        };
        let start = starts.zip(ends).find_map(fit).ok_or(Error::OutOfMemory)?;
        self.reserved.insert(start, start + length);
        Ok(start)
    }

    pub fn release(&mut self, start: u64) {
        self.reserved.remove(&start);
    }

    pub fn reservation_with(&self, address: u64) -> Option<Range<u64>> {
        let below = self.reserved.range(..=address).next_back().map(|(&start, &end)| start..end);
        below.filter(|it| it.contains(&address))
    }

    /// Maps a reserved range into the window. Host memory is mapped at its own address too.
    pub fn map(&self, start: u64, length: u64, file: impl AsFd, offset: u64, is_on_host: bool) -> Result {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        for at in [self.window(start)].into_iter().chain(is_on_host.then_some(start)) {
            // SAFETY: the range is the arena's own, and no reference leads into it.
            unsafe { mmap(at as _, length.az(), rights, flags, &file, offset) }?;
        }
        Ok(())
    }

    pub fn unmap(&self, start: u64, length: u64) {
        for at in [start, self.window(start)] {
            // SAFETY: as for mapping it.
            let _ =
                unsafe { mmap_anonymous(at as _, length.az(), ProtFlags::empty(), UNUSED | MapFlags::FIXED) };
        }
    }
}
