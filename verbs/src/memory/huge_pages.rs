//! Finds the registered huge pages that `fork` must copy at once, and so needs free huge pages for.

use std::fs;
use std::ops::Range;

/// Returns how many bytes of the `pinned` ranges lie in huge pages that a child would inherit privately.
pub(crate) fn copied_by_fork(pinned: &[Range<u64>]) -> u64 {
    let smaps = fs::read("/proc/thread-self/smaps").unwrap_or_default();
    let overlap = |mapping: Range<u64>| {
        let parts =
            pinned.iter().map(|it| it.end.min(mapping.end).saturating_sub(it.start.max(mapping.start)));
        parts.sum::<u64>().min(mapping.end - mapping.start)
    };
    inherited_huge_mappings(&String::from_utf8_lossy(&smaps)).map(overlap).sum()
}

/// In `VmFlags`, `ht` is a huge mapping, `sh` a shared one, and `dc` one that a child does not get.
fn inherited_huge_mappings(smaps: &str) -> impl Iterator<Item = Range<u64>> {
    let mut mapping = 0..0;
    smaps.lines().filter_map(move |line| {
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            let has = |flag| flags.split(' ').any(|it| it == flag);
            return (has("ht") && !has("sh") && !has("dc")).then(|| mapping.clone());
        }
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        mapping = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        None
    })
}
