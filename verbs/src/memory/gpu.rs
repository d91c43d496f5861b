//! GPU memory, as the cards see it. The CPU may not touch its addresses, so a card maps the pages for itself.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use az::Az;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, ProtFlags};
use softefa_fabric::gpus::shim::ProcessGpus;
use softefa_fabric::gpus::{Export, GpuFile, Purpose};
use softefa_os::sync::locked;

use super::ranges::{MrRanges, overlap};

pub(crate) const GPU_PAGE_SIZE: u64 = 64 << 10;

pub(crate) static HAS_STAND_IN: AtomicBool = AtomicBool::new(false);
/// This is set when the program initializes CUDA.
pub(crate) static GPUS: OnceLock<ProcessGpus> = OnceLock::new();
/// A process with the stand-in lists its MRs in host memory here, to notice data that is staged in them.
pub(crate) static HOST_MRS: Mutex<MrRanges> = Mutex::new(MrRanges::new());
/// Maps the start of each mapping that was registered by address to those addresses.
static REVOCABLE: Mutex<BTreeMap<usize, Range<u64>>> = Mutex::new(BTreeMap::new());

/// Says whether the process runs with `--gpus`.
pub fn has_stand_in() -> bool {
    HAS_STAND_IN.load(Relaxed)
}

pub(crate) fn gpus_with(address: u64) -> Option<&'static ProcessGpus> {
    GPUS.get().filter(|gpus| gpus.addresses.contains(&address))
}

/// Says what becomes of a registration when the program frees the memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// A dma-buf keeps the memory alive.
    Holds,
    /// NVIDIA's driver takes back the pages that efa.ko has pinned by address.
    Revocable,
}

/// What is known of a card's mapping of GPU memory. It must be dropped before the mapping.
pub(crate) struct GpuBuffer {
    /// The program has the first byte at this address, unless another process exported it.
    pub address: Option<u64>,
    /// This is its key in [`REVOCABLE`], if it has one.
    listed_at: Option<usize>,
}

impl GpuBuffer {
    /// Maps whole pages of the export that is behind `file`.
    pub fn map(
        file: BorrowedFd,
        export: &Export,
        pages: Range<u64>,
        lifetime: Lifetime,
    ) -> io::Result<(Self, MmapRaw)> {
        let length = pages.end - pages.start;
        let mapping = MmapRaw::from(MmapOptions::new().len(length.az()).no_reserve_swap().map_anon()?);
        // The mapping keeps this description open, and so its references last as long.
        let memory = GpuFile::reopen(file)?;
        let mut next = mapping.as_mut_ptr();
        for extent in export.extents_of(pages.clone()) {
            memory.hold(&extent)?;
            let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
            let length = (extent.end - extent.start).az();
            // SAFETY: the extents are no longer together than the mapping, into which no reference leads.
            unsafe { rustix::mm::mmap(next.cast(), length, rights, flags, &memory, extent.start) }?;
            next = next.wrapping_add(length);
        }
        mapping.advise(Advice::DontFork)?;

        let address = match export.purpose {
            Purpose::DmaBuf { pid, address } if pid == std::process::id() => Some(address + pages.start),
            _ => None,
        };
        let mut listed_at = None;
        if let (Some(address), Lifetime::Revocable) = (address, lifetime) {
            locked(&REVOCABLE)
                .insert(*listed_at.insert(mapping.as_ptr() as usize), address..address + length);
        }
        Ok((Self { address, listed_at }, mapping))
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        if let Some(start) = self.listed_at {
            locked(&REVOCABLE).remove(&start);
        }
    }
}

/// Makes DMA fault in each registration by address that has any of these addresses.
pub(crate) fn revoke(freed: &Range<u64>) {
    let mut revocable = locked(&REVOCABLE);
    revocable.retain(|&mapped_at, range| {
        if overlap(range, freed).is_none() {
            return true;
        }
        let (length, flags) = ((range.end - range.start).az(), MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the mapping exists while it is listed, and DMA survives a fault.
        let _ = unsafe { rustix::mm::mmap_anonymous(mapped_at as _, length, ProtFlags::empty(), flags) };
        false
    });
}
