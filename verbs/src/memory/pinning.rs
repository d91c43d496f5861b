//! Decides whether the kernel could pin a range, without touching its pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use softefa_os::page::page_size;
use softefa_os::valgrind::is_under_valgrind;

use super::abi::{
    PROCMAP_QUERY, PROCMAP_QUERY_VMA_READABLE as READABLE, PROCMAP_QUERY_VMA_SHARED as SHARED,
    PROCMAP_QUERY_VMA_WRITABLE as WRITABLE, ProcmapQuery,
};
use super::read_from_program;
use crate::Error;
use crate::error::{self, Step};

pub(super) struct Mapping {
    pub range: Range<u64>,
    rights: u64,
    page_size: u64,
    source: Source,
}

/// Where a mapping's pages come from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Anonymous,
    FileInMemory,
    FileOnDisk,
}

impl Source {
    /// Only a file system on a block device has a major number, so btrfs and NFS pass for memory too.
    fn of(inode: u64, major: u32) -> Self {
        match (inode, major) {
            (0, _) => Self::Anonymous,
            (_, 0) => Self::FileInMemory,
            _ => Self::FileOnDisk,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pin {
    Read,
    Write,
    /// Since Linux 6.5, `writable_file_mapping_allowed` refuses pages that would have to be written back.
    WriteOffDisk,
}

/// Checks that all of `range` has the right, and returns its smallest page size if the kernel tells.
pub(crate) fn check(range: Range<u64>, pin: Pin) -> Result<u64, Error> {
    let (right, needed) =
        if pin == Pin::Read { (READABLE, error::READABLE) } else { (WRITABLE, error::WRITABLE) };
    let mappings = mappings_of(range.clone()).step("read the list of mappings")?;
    if let Some(address) = first_gap(&mappings, range, right) {
        return Err(Error::Unpinnable { address, needed });
    }
    for Mapping { range, rights, source, .. } in mappings.iter().filter(|it| it.source != Source::Anonymous) {
        if pin == Pin::WriteOffDisk && *source == Source::FileOnDisk && rights & SHARED != 0 {
            return Err(Error::Unpinnable { address: range.start, needed: error::OFF_DISK });
        }
        // Only a fault tells where the file ends. This is the one page that is touched.
        let address = range.end - 1;
        if rights & READABLE != 0 && read_from_program::<u8>(address).is_err() {
            return Err(Error::Unpinnable { address, needed: error::WITHIN_FILE });
        }
    }
    Ok(mappings.iter().map(|it| it.page_size).min().unwrap_or(page_size()))
}

fn first_gap(mappings: &[Mapping], range: Range<u64>, right: u64) -> Option<u64> {
    let reached =
        mappings.iter().take_while(|it| it.rights & right != 0).last().map_or(range.start, |it| it.range.end);
    (reached < range.end).then_some(reached)
}

/// Returns the parts of `range` that are mapped, up to the first that is not.
pub(super) fn mappings_of(range: Range<u64>) -> io::Result<Vec<Mapping>> {
    let maps = File::open("/proc/thread-self/maps")?;
    // Valgrind would complain of an ioctl that it does not know.
    let queried = if is_under_valgrind() { None } else { by_query(&maps, range.clone()).ok() };
    queried.map_or_else(|| by_text(&maps, range), Ok)
}

/// This needs Linux 6.11, and does not slow as mappings multiply.
fn by_query(maps: &File, mut range: Range<u64>) -> io::Result<Vec<Mapping>> {
    let mut found = Vec::new();
    while !range.is_empty() {
        let mut query = ProcmapQuery {
            size: size_of::<ProcmapQuery>() as u64,
            query_addr: range.start,
            ..ProcmapQuery::default()
        };
        // SAFETY: the kernel reads and writes no more of `query` than its `size`.
        if unsafe { libc::syscall(libc::SYS_ioctl, maps.as_raw_fd(), PROCMAP_QUERY, &mut query) } != 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::NotFound { Ok(found) } else { Err(error) };
        }
        let ProcmapQuery { vma_end: end, vma_flags: rights, vma_page_size: page_size, .. } = query;
        found.push(Mapping {
            range: range.start..end.min(range.end),
            rights,
            page_size,
            source: Source::of(query.inode, query.dev_major),
        });
        range.start = end;
    }
    Ok(found)
}

fn by_text(maps: &File, mut range: Range<u64>) -> io::Result<Vec<Mapping>> {
    let parse = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        let mut fields = line.split([' ', '-']);
        let mut address = || u64::from_str_radix(fields.next()?, 16).ok();
        let [_, letters, _, device, inode] = *line.split(' ').take(5).collect::<Vec<_>>() else {
            return None;
        };
        let rights = [('r', READABLE), ('w', WRITABLE), ('s', SHARED)]
            .into_iter()
            .filter(|(it, _)| letters.contains(*it));
        let source =
            Source::of(inode.parse().ok()?, u32::from_str_radix(device.split_once(':')?.0, 16).ok()?);
        Some((address()?..address()?, rights.map(|(_, right)| right).sum(), source))
    };
    let mut found = Vec::new();
    for line in BufReader::new(maps).split(b'\n') {
        let (mapping, rights, source) = parse(&line?).ok_or(io::ErrorKind::InvalidData)?;
        if range.is_empty() || mapping.start > range.start {
            break;
        } else if mapping.end > range.start {
            found.push(Mapping {
                range: range.start..mapping.end.min(range.end),
                rights,
                page_size: page_size(),
                source,
            });
            range.start = mapping.end;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Newer kernels never reach this path by themselves.
    #[test]
    fn the_text_of_the_mappings_shows_the_first_page_without_the_right() {
        let page = page_size();
        let pages = memmap2::MmapMut::map_anon((3 * page).try_into().unwrap()).unwrap();
        let start = pages.as_ptr() as u64;
        // SAFETY: the page is ours, and nothing writes to it.
        assert_eq!(unsafe { libc::mprotect((start + page) as _, 1, libc::PROT_READ) }, 0);
        let gap = |range: Range<u64>, right| {
            first_gap(&by_text(&File::open("/proc/self/maps").unwrap(), range.clone()).unwrap(), range, right)
        };

        assert_eq!(gap(start + 1..start + 3 * page, READABLE), None);
        assert_eq!(gap(start + 1..start + page, WRITABLE), None);
        assert_eq!(gap(start + 1..start + page + 1, WRITABLE), Some(start + page));
        assert_eq!(gap(0..1, READABLE), Some(0));
    }
}
