//! Tells whether the program has read a page of a ring that it maps from the device file.
//!
//! The program and the card each have their own mapping of the page, and the kernel makes a page table entry
//! for a mapping only when it is used.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use softefa_os::page::page_size;

/// These bits of an entry of `/proc/PID/pagemap` are `PM_PRESENT` and `PM_SWAP` in Linux's `task_mmu.c`.
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;

/// A line of `/proc/PID/maps`.
struct FileMapping<'a> {
    addresses: Range<u64>,
    offset: u64,
    /// These are the device and the inode.
    file: [&'a str; 2],
}

impl<'a> FileMapping<'a> {
    /// Returns `None` for a private mapping.
    fn parse(line: &'a str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        fields.next().filter(|rights| rights.ends_with('s'))?;
        let offset = hex(fields.next()?)?;
        Some(Self { addresses: hex(start)?..hex(end)?, offset, file: [fields.next()?, fields.next()?] })
    }

    fn address_of(&self, offset: u64) -> Option<u64> {
        Some(self.addresses.start + offset.checked_sub(self.offset)?).filter(|it| self.addresses.contains(it))
    }
}

/// Returns the other addresses of the page that the card has at `page`.
fn aliases(page: u64) -> Option<Vec<u64>> {
    let maps = fs::read("/proc/thread-self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mappings: Vec<_> = maps.lines().filter_map(FileMapping::parse).collect();
    let own = mappings.iter().find(|it| it.addresses.contains(&page))?;
    let offset = own.offset + (page - own.addresses.start);
    let all = mappings.iter().filter(|it| it.file == own.file).filter_map(|it| it.address_of(offset));
    Some(all.filter(|&address| address != page).collect())
}

/// Drops the program's page table entries for the page that the card has at `page`.
pub(super) fn forget(page: u64) {
    for alias in aliases(page).unwrap_or_default() {
        // MPI libraries patch libc's `madvise`, and would take this for the program's own call.
        // SAFETY: the mapping is a shared one, so the page keeps its bytes.
        unsafe { libc::syscall(libc::SYS_madvise, alias, page_size(), libc::MADV_DONTNEED) };
    }
}

/// Returns whether the program maps that page, and has certainly not used it since [`forget`].
pub(super) fn is_unread(page: u64) -> bool {
    let (Some(aliases), Ok(pagemap)) = (aliases(page), File::open("/proc/thread-self/pagemap")) else {
        return false;
    };
    let is_absent = |address: u64| {
        let mut entry = [0; size_of::<u64>()];
        let at = address / page_size() * entry.len() as u64;
        pagemap.read_exact_at(&mut entry, at).is_ok() && u64::from_ne_bytes(entry) & PRESENT_OR_SWAPPED == 0
    };
    // The card has written the page, so a kernel that calls it absent does not keep track.
    !is_absent(page) && !aliases.is_empty() && aliases.into_iter().all(is_absent)
}
