//! The process's memory, as the card and the kernel reach it.

#![allow(unsafe_code, reason = "DMA goes to addresses that the program chose")]

mod abi;
pub mod gpu;
pub(crate) mod huge_pages;
pub(crate) mod pinning;
pub(crate) mod queued_copies;
pub(crate) mod ranges;
pub(crate) mod remaps;
mod ring_reads;

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;

use az::Az;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustc_hash::FxHashMap;
use slab::Slab;
use softefa_device_model::abi::Key;
use softefa_device_model::platform::{
    Address, Backing, BufferId, Direction, DmaFault, LOAD_ORDER, Memory, MrUse, SharedBytes,
};
use softefa_fabric::telemetry::Telemetry;
use softefa_os::trycopy::{PageFault, try_copy, try_copy_in_order, try_store32, try_store64, try_stream};
use softefa_os::tsan;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::gpu::GpuBuffer;
use self::queued_copies::Race;
use self::remaps::{RemapDetector, StaleUse};
use crate::Error;

use crate::error::Step;

/// Does what the kernel's `copy_from_user` does. A device must be open, so that faults are caught.
pub(crate) fn copy_from_program(address: u64, into: &mut [u8]) -> Result<(), Error> {
    // SAFETY: `into` is ours to write, and the source is only read.
    unsafe { try_copy(into.as_mut_ptr(), address as *const u8, into.len()) }
        .map_err(|_| Error::Fault(address))
}

/// Does what the kernel's `copy_to_user` does. A device must be open, so that faults are caught.
///
/// # Safety
///
/// The program must have named `address` as the place for a result. It may be unmapped.
pub(crate) unsafe fn copy_to_program(
    address: u64,
    value: &(impl IntoBytes + Immutable + ?Sized),
) -> Result<(), Error> {
    let bytes = value.as_bytes();
    // SAFETY: the program named this address as the place for the result, as it would to the kernel.
    unsafe { try_copy(address as *mut u8, bytes.as_ptr(), bytes.len()) }.map_err(|_| Error::Fault(address))
}

/// Reads a value from an address that may be wild. A device must be open, so that faults are caught.
pub fn read_from_program<T: FromBytes + IntoBytes>(address: u64) -> Result<T, Error> {
    let mut value = T::new_zeroed();
    copy_from_program(address, value.as_mut_bytes())?;
    Ok(value)
}

/// Fails when the program is out of memory, so that what is left goes to the objects that exist.
pub(crate) fn check_headroom() -> Result<(), Error> {
    // SAFETY: the block is freed at once, and `free` takes null too.
    let has_room = unsafe {
        let block = std::hint::black_box(libc::malloc(64 << 10));
        libc::free(block);
        !block.is_null()
    };
    if has_room { Ok(()) } else { Err(rustix::io::Errno::NOMEM).step("make another object") }
}

/// Gives the cards the process's address space, and the files that they have mapped for themselves.
#[derive(Default)]
pub(crate) struct ProcessMemory {
    gpu_buffers: FxHashMap<BufferId, GpuBuffer>,
    buffers: Slab<MmapRaw>,
    pub remaps: Option<Arc<RemapDetector>>,
    pub hazards: RefCell<Vec<Hazard>>,
    pub gpu_mrs: FxHashMap<Key, GpuMr>,
}

/// A DMA that the engine has yet to report.
pub(crate) enum Hazard {
    StaleUse(StaleUse),
    Race { card: usize, key: Key, race: Box<Race> },
}

/// Says where the bytes that cross an MR in GPU memory are counted.
pub(crate) struct GpuMr {
    pub telemetry: Arc<Telemetry>,
    pub card: usize,
}

impl ProcessMemory {
    pub fn new(remaps: Option<Arc<RemapDetector>>) -> Self {
        Self { remaps, ..Self::default() }
    }

    pub fn map(
        &mut self,
        file: impl AsFd,
        offset: u64,
        length: u64,
        writable: bool,
    ) -> Result<BufferId, Error> {
        let fd = file.as_fd().as_raw_fd();
        let mut options = MmapOptions::new();
        options.offset(offset).len(length.az());
        let mapping = if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) };
        let mapping = mapping.step("map memory for the card")?;
        mapping.advise(Advice::DontFork).step("keep the card's memory from children")?;
        Ok(BufferId(self.buffers.insert(mapping).az()))
    }

    pub fn add_gpu_buffer(&mut self, (buffer, mapping): (GpuBuffer, MmapRaw)) -> BufferId {
        let id = BufferId(self.buffers.insert(mapping).az());
        self.gpu_buffers.insert(id, buffer);
        id
    }

    pub fn unmap(&mut self, buffer: BufferId) {
        self.gpu_buffers.remove(&buffer);
        self.buffers.try_remove(buffer.0 as usize);
    }

    #[inline(always)]
    fn resolve(&self, address: Address, length: usize) -> Result<*mut u8, DmaFault> {
        let Backing::Buffer(buffer) = address.backing else { return Ok(address.offset as *mut u8) };
        let mapping = self.buffers.get(buffer.0 as usize).ok_or(DmaFault)?;
        let offset: usize = address.offset.az();
        let in_bounds = offset.checked_add(length).is_some_and(|end| end <= mapping.len());
        if in_bounds { Ok(mapping.as_mut_ptr().wrapping_add(offset)) } else { Err(DmaFault) }
    }

    #[inline(never)]
    fn inspect_use(&self, used: MrUse) {
        if let Some(remaps) = &self.remaps
            && let Some(stale_use) = remaps.check_use(used.key, used.at.offset, used.length)
        {
            self.hazards.borrow_mut().push(Hazard::StaleUse(stale_use));
        }
        let gpu_mr = self.gpu_mrs.get(&used.key);
        if let Some(GpuMr { telemetry, card }) = gpu_mr {
            telemetry.card(*card).count_gpu_dma(used);
        }
        if let Some(remaps) = &self.remaps
            && let Some(start) = self.address_in_program(used.at)
            && let Some(race) = Race::with(start..start + used.length as u64, used.direction)
        {
            let card = gpu_mr.map(|mr| mr.card).or_else(|| remaps.card_of(used.key)).unwrap_or(0);
            self.hazards.borrow_mut().push(Hazard::Race { card, key: used.key, race: race.into() });
        }
        // What orders a peer's access lies in another process, where the sanitizer cannot see it.
        if !used.is_remote && used.at.backing == Backing::Host {
            tsan::show_dma(used.at.offset, used.length, matches!(used.direction, Direction::ToMemory));
        }
    }

    fn address_in_program(&self, Address { backing, offset }: Address) -> Option<u64> {
        match backing {
            Backing::Host => Some(offset),
            Backing::Buffer(buffer) => Some(self.gpu_buffers.get(&buffer)?.address? + offset),
        }
    }

    /// Returns a doorbell. All of them are in the device file.
    #[inline(always)]
    fn word(&self, address: Address) -> Result<&AtomicU32, DmaFault> {
        let word = self.resolve(address, 4)?.cast::<u32>();
        if address.backing == Backing::Host || !word.is_aligned() {
            return Err(DmaFault);
        }
        // SAFETY: it is aligned and within a mapping that lasts while `self` is borrowed. The device
        // file is sealed against shrinking.
        Ok(unsafe { AtomicU32::from_ptr(word) })
    }
}

impl Memory for ProcessMemory {
    #[inline(always)]
    fn read(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: `into` consists of atomics, which may be written through a shared reference.
        unsafe { try_copy(into.as_ptr().cast_mut().cast(), self.resolve(from, into.len())?, into.len()) }
            .map_err(|PageFault| DmaFault)
    }

    fn stream(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: as for a read.
        unsafe { try_stream(into.as_ptr().cast_mut().cast(), self.resolve(from, into.len())?, into.len()) }
            .map_err(|PageFault| DmaFault)
    }

    #[inline(always)]
    fn write(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: the card writes only to its own buffers and to memory that the program registered.
        unsafe { try_copy(self.resolve(to, from.len())?, from.as_ptr().cast(), from.len()) }
            .map_err(|PageFault| DmaFault)
    }

    fn write_in_order(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: as for a write.
        unsafe { try_copy_in_order(self.resolve(to, from.len())?, from.as_ptr().cast(), from.len()) }
            .map_err(|PageFault| DmaFault)
    }

    #[inline(always)]
    fn note_use(&self, used: MrUse) {
        if self.remaps.is_some() || !self.gpu_mrs.is_empty() || tsan::is_present() {
            self.inspect_use(used);
        }
    }

    fn forget_reads(&self, ring: Address) {
        if let Ok(page) = self.resolve(ring, 1) {
            ring_reads::forget(page as u64);
        }
    }

    fn is_unread(&self, ring: Address) -> bool {
        self.resolve(ring, 1).is_ok_and(|page| ring_reads::is_unread(page as u64))
    }

    fn is_peer(&self, at: Address) -> bool {
        matches!(at.backing, Backing::Buffer(buffer) if self.gpu_buffers.contains_key(&buffer))
    }

    #[inline(always)]
    fn load_word(&self, at: Address) -> Result<u32, DmaFault> {
        Ok(self.word(at)?.load(LOAD_ORDER))
    }

    #[inline(always)]
    fn store_word(&self, at: Address, value: u32) -> Result<(), DmaFault> {
        // SAFETY: as for a write.
        unsafe { try_store32(self.resolve(at, 4)?.cast(), value) }.map_err(|PageFault| DmaFault)
    }

    fn store_count(&self, at: Address, value: u64) -> Result<(), DmaFault> {
        // SAFETY: as for a write.
        unsafe { try_store64(self.resolve(at, 8)?.cast(), value) }.map_err(|PageFault| DmaFault)
    }

    fn swap_word(&self, at: Address, value: u32) -> Result<u32, DmaFault> {
        Ok(self.word(at)?.swap(value, AcqRel))
    }
}
