//! Finds the copies of libfabric that a process has loaded, and the efa provider in each.

use std::ops::Range;

use az::Az;
use softefa_os::loader::find_module;

use crate::abi::libfabric::FiProvider;

const PROVIDER_NAME: &[u8; 4] = b"efa\0";

pub struct Loaded {
    /// Each segment comes with the addresses that the file fills.
    segments: Vec<(libc::Elf64_Phdr, Range<usize>)>,
}

/// Returns the loaded libraries that are named like libfabric or its efa plugin, and the one that has the
/// code at `caller`, since that may be a copy under another name.
pub fn all(caller: Option<usize>) -> Vec<Loaded> {
    let mut all = Vec::new();
    find_module(|path, base, headers| {
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let segments = headers.iter().map(|&header| {
            let start = base.wrapping_add(header.p_vaddr.az());
            (header, start..start + header.p_filesz.az::<usize>())
        });
        let library = Loaded { segments: segments.collect() };
        // A program that has libfabric linked into it can see the provider's tables, and libfabric's own unit
        // tests compare them. Only the program has no name.
        let has_called = !name.is_empty() && caller.is_some_and(|caller| library.has(libc::PF_X, caller, 1));
        if has_called || name.starts_with(b"libfabric") || name.starts_with(b"libefa-fi") {
            all.push(library);
        }
        false
    });
    all
}

impl Loaded {
    fn ranges(&self, kind: u32, flags: u32) -> impl Iterator<Item = &Range<usize>> {
        let matching =
            self.segments.iter().filter(move |(it, _)| it.p_type == kind && it.p_flags & flags == flags);
        matching.map(|(_, range)| range)
    }

    fn has(&self, flags: u32, address: usize, length: usize) -> bool {
        self.ranges(libc::PT_LOAD, flags).any(|it| it.contains(&address) && it.end - address >= length)
    }

    /// Returns the provider's `struct fi_provider`. libfabric exports no way to it, so it is recognised among
    /// the library's variables: it points to the name `efa`, and then to two of the library's functions.
    ///
    /// # Safety
    ///
    /// The library is still loaded.
    pub unsafe fn efa_provider(&self) -> Option<*mut FiProvider> {
        let variables = self.ranges(libc::PT_LOAD, libc::PF_W).flat_map(|segment| {
            let constants = self.ranges(libc::PT_GNU_RELRO, 0).filter(|it| it.contains(&segment.start));
            let start = constants.map(|it| it.end).max().unwrap_or(segment.start);
            let last = segment.end.saturating_sub(size_of::<FiProvider>());
            (start.next_multiple_of(align_of::<FiProvider>())..=last).step_by(align_of::<FiProvider>())
        });
        variables.map(|address| address as *mut FiProvider).find(|&candidate| {
            // SAFETY: it lies within a mapped segment, and any bytes are a valid value.
            let FiProvider { name, getinfo, fabric, .. } = unsafe { candidate.read_volatile() };
            [getinfo, fabric].iter().all(|&function| self.has(libc::PF_X, function, 1))
                && self.has(libc::PF_R, name, PROVIDER_NAME.len())
                // SAFETY: these bytes lie within a mapped segment.
                && unsafe { (name as *const [u8; 4]).read_volatile() } == *PROVIDER_NAME
        })
    }
}
