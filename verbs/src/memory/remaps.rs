//! Notices registered memory that was unmapped and mapped anew, without interposing `munmap`.
//!
//! A registered range is given the NUMA policy "local", which is what it had in effect. A new
//! mapping has no policy, and one system call tells the difference.

use std::ops::Range;
use std::sync::Mutex;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::Key;
use softefa_os::sync::locked;

use super::abi::MPOL_F_ADDR;
use super::pinning::mappings_of;
use super::ranges::{MrRanges, pages_around};

/// Each MR can split a mapping in three, and a process may have only 65530 mappings by default.
const MAX_MRS: usize = 8192;

#[derive(Clone, Copy)]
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
struct MarkedMrs {
    by_key: FxHashMap<Key, MarkedMr>,
    ranges: MrRanges,
}

/// All engines share one, since a registration in any of them marks the pages for all.
#[derive(Default)]
pub(crate) struct RemapDetector(Mutex<MarkedMrs>);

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

impl MarkedMrs {
    /// Notes that the MRs which have any of these pages were registered on an earlier mapping of them.
    fn make_stale(&mut self, pages: &Range<u64>) {
        for key in self.ranges.overlapping(pages.clone()) {
            self.by_key.entry(key).and_modify(|mr| mr.is_stale = true);
        }
    }
}

impl RemapDetector {
    pub fn add(&self, card: usize, key: Key, range: Range<u64>) {
        let Ok(mappings) = mappings_of(pages_around(range.clone())) else { return };
        // A policy of the program's own is as good a mark, and must stay.
        let unmarked = mappings.into_iter().map(|it| it.range).filter(|it| !is_marked(it.start));
        let unmarked: Vec<_> = unmarked.collect();
        let mrs = &mut *locked(&self.0);
        unmarked.iter().for_each(|pages| mrs.make_stale(pages));
        if mrs.by_key.len() < MAX_MRS && unmarked.into_iter().all(mark) {
            mrs.by_key.insert(key, MarkedMr { card, is_stale: false });
            mrs.ranges.insert(key, range);
        }
    }

    pub fn remove(&self, key: Key, start: u64) {
        let mrs = &mut *locked(&self.0);
        mrs.by_key.remove(&key);
        mrs.ranges.remove(key, start);
    }

    pub fn card_of(&self, key: Key) -> Option<usize> {
        locked(&self.0).by_key.get(&key).map(|mr| mr.card)
    }

    #[cold]
    pub fn check_use(&self, key: Key, address: u64, length: usize) -> Option<StaleUse> {
        let MarkedMr { card, is_stale } = *locked(&self.0).by_key.get(&key)?;
        let is_stale = is_stale || !is_marked(address) || !is_marked(address + length as u64 - 1);
        is_stale.then_some(StaleUse { card, key, address })
    }
}
