//! Decides whether the kernel could pin a range, without touching its pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use crate::error::Step;
use crate::{Error, PAGE_SIZE};

const READABLE: u64 = 1;
const WRITABLE: u64 = 2;

/// Gives the size of its smallest page, where the kernel tells.
pub(crate) fn check(range: Range<u64>, writable: bool) -> Result<u64, Error> {
    let mut page_size = u64::MAX;
    let (right, needed) = if writable { (WRITABLE, "writable") } else { (READABLE, "readable") };
    let maps = File::open("/proc/thread-self/maps").step("open the list of mappings")?;
    // Valgrind would complain of an ioctl that it does not know.
    let queried = if super::is_under_valgrind() {
        None
    } else {
        gap_by_query(&maps, range.clone(), right, &mut page_size).ok()
    };
    let gap = queried.map_or_else(|| gap_by_text(&maps, range, right), Ok);
    gap.step("read the list of mappings")?
        .map_or(Ok(if queried.is_some() { page_size } else { PAGE_SIZE }), |address| {
            Err(Error::Unpinnable { address, needed })
        })
}

/// The head of the kernel's `procmap_query`, which accepts any length.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    page_size: u64,
}

/// The first address without `right`. Needs Linux 6.11, and does not slow as mappings multiply.
fn gap_by_query(
    maps: &File,
    mut range: Range<u64>,
    right: u64,
    smallest_page: &mut u64,
) -> io::Result<Option<u64>> {
    const PROCMAP_QUERY: u64 = 0xc068_6611;
    while !range.is_empty() {
        let mut query = Query { size: size_of::<Query>() as u64, address: range.start, ..Query::default() };
        // SAFETY: the kernel reads and writes no more of `query` than its `size`.
        if unsafe { libc::syscall(libc::SYS_ioctl, maps.as_raw_fd(), PROCMAP_QUERY, &mut query) } != 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::NotFound { Ok(Some(range.start)) } else { Err(error) };
        }
        if query.rights & right == 0 {
            return Ok(Some(range.start));
        }
        (range.start, *smallest_page) = (query.end, query.page_size.min(*smallest_page));
    }
    Ok(None)
}

fn gap_by_text(maps: &File, mut range: Range<u64>, right: u64) -> io::Result<Option<u64>> {
    let parse = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        let mut fields = line.split([' ', '-']);
        let mut address = || u64::from_str_radix(fields.next()?, 16).ok();
        let letter = if right == WRITABLE { 'w' } else { 'r' };
        Some((address()?..address()?, line.split(' ').nth(1)?.contains(letter)))
    };
    for line in BufReader::new(maps).split(b'\n') {
        let (mapping, has_right) = parse(&line?).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.contains(&range.start) && has_right {
            range.start = mapping.end;
        } else if mapping.end > range.start {
            break;
        }
        if range.is_empty() {
            return Ok(None);
        }
    }
    Ok(Some(range.start))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Newer kernels never reach this path by themselves.
    #[test]
    fn the_text_of_the_mappings_shows_the_first_page_without_the_right() {
        let pages = memmap2::MmapMut::map_anon(3 * 4096).unwrap();
        let start = pages.as_ptr() as u64;
        // SAFETY: the page is ours, and nothing writes to it.
        assert_eq!(unsafe { libc::mprotect((start + 4096) as _, 4096, libc::PROT_READ) }, 0);
        let gap = |range, right| gap_by_text(&File::open("/proc/self/maps").unwrap(), range, right).unwrap();

        assert_eq!(gap(start + 1..start + 3 * 4096, READABLE), None);
        assert_eq!(gap(start + 1..start + 4096, WRITABLE), None);
        assert_eq!(gap(start + 1..start + 4097, WRITABLE), Some(start + 4096));
        assert_eq!(gap(0..1, READABLE), Some(0));
    }
}
