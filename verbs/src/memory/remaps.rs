//! Notices registered memory that was unmapped and mapped anew, without interposing `munmap`.
//!
//! A registered range is given the NUMA policy "local", which is what it had in effect. A new
//! mapping has no policy, and one system call tells the difference.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::Key;

use super::abi::MPOL_F_ADDR;
use super::pinning::mappings_of;
use crate::PAGE_SIZE;

/// Each MR can split a mapping in three, and a process may have only 65530 mappings by default.
const MAX_MRS: usize = 8192;

struct MarkedMr {
    card: usize,
    /// It was found unmarked before another registration marked it again.
    is_stale: bool,
}

/// Describes a DMA that hardware would have made to other pages.
pub(crate) struct StaleUse {
    pub card: usize,
    pub key: Key,
    pub address: u64,
}

#[derive(Default)]
pub(crate) struct RemapDetector {
    by_key: FxHashMap<Key, MarkedMr>,
    /// Maps the start and the key of each MR to its end.
    ranges: BTreeMap<(u64, u32), u64>,
    longest: u64,
    pub stale_use: Cell<Option<StaleUse>>,
}

fn is_marked(address: u64) -> bool {
    let mut policy = libc::MPOL_DEFAULT;
    // SAFETY: the kernel writes only `policy`.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut policy, 0usize, 0usize, address, MPOL_F_ADDR) };
    policy != libc::MPOL_DEFAULT
}

/// Fails where there is no NUMA, or a seccomp filter forbids it.
fn mark(Range { start, end }: Range<u64>) -> bool {
    // SAFETY: it changes no byte and no right.
    unsafe {
        libc::syscall(libc::SYS_mbind, start, end - start, libc::MPOL_LOCAL, 0usize, 0usize, 0usize) == 0
    }
}

impl RemapDetector {
    pub fn add(&mut self, card: usize, key: Key, range: Range<u64>) {
        let pages = range.start - range.start % PAGE_SIZE..range.end.next_multiple_of(PAGE_SIZE);
        let neighbours = self.ranges.range((pages.start.saturating_sub(self.longest), 0)..(pages.end, 0));
        for (&(start, other), _) in neighbours.filter(|(_, end)| **end > pages.start) {
            if !is_marked(start.max(pages.start))
                && let Some(mr) = self.by_key.get_mut(&Key(other))
            {
                mr.is_stale = true;
            }
        }
        // A policy of the program's own is as good a mark, and must stay.
        if self.by_key.len() < MAX_MRS && mark_where_unmarked(pages) {
            self.by_key.insert(key, MarkedMr { card, is_stale: false });
            self.ranges.insert((range.start, key.0), range.end);
            self.longest = self.longest.max(range.end - range.start);
        }
    }

    pub fn remove(&mut self, key: Key, start: u64) {
        self.by_key.remove(&key);
        self.ranges.remove(&(start, key.0));
    }

    #[inline]
    pub fn note_use(&self, key: Key, address: u64, length: usize) {
        if !self.by_key.is_empty()
            && let Some(MarkedMr { card, is_stale }) = self.by_key.get(&key)
            && (*is_stale || !is_marked(address) || !is_marked(address + length as u64 - 1))
        {
            self.stale_use.set(Some(StaleUse { card: *card, key, address }));
        }
    }
}

fn mark_where_unmarked(pages: Range<u64>) -> bool {
    mappings_of(pages).is_ok_and(|all| all.into_iter().all(|it| is_marked(it.range.start) || mark(it.range)))
}
