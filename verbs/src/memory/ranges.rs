//! Finds the MRs that have some addresses.

use std::collections::BTreeMap;
use std::ops::Range;

use softefa_device_model::abi::Key;
use softefa_os::page::page_size;

pub(crate) fn pages_around(Range { start, end }: Range<u64>) -> Range<u64> {
    start - start % page_size()..end.next_multiple_of(page_size())
}

/// Returns the first address that both ranges have.
pub(crate) fn overlap(one: &Range<u64>, other: &Range<u64>) -> Option<u64> {
    Some(one.start.max(other.start)).filter(|&start| start < one.end.min(other.end))
}

#[derive(Default)]
pub(crate) struct MrRanges {
    /// Maps the start and the key of each MR to its end.
    ends: BTreeMap<(u64, u32), u64>,
    longest: u64,
}

impl MrRanges {
    pub const fn new() -> Self {
        Self { ends: BTreeMap::new(), longest: 0 }
    }

    pub fn insert(&mut self, key: Key, range: Range<u64>) {
        self.ends.insert((range.start, key.0), range.end);
        self.longest = self.longest.max(range.end - range.start);
    }

    pub fn remove(&mut self, key: Key, start: u64) {
        self.ends.remove(&(start, key.0));
    }

    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Key> {
        let neighbours = self.ends.range((range.start.saturating_sub(self.longest), 0)..(range.end, 0));
        neighbours.rev().filter(move |(_, end)| **end > range.start).map(|(&(_, key), _)| Key(key))
    }
}
