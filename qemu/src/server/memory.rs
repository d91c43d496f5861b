//! What a card can reach: the guest memory that QEMU has mapped for it, and its own BARs.

#![allow(unsafe_code, reason = "copies to and from shared mappings")]

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use az::Az;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use softefa_device_model::pci::{Bars, DOORBELLS, SEND_RINGS};
use softefa_device_model::platform::{
    Address, Backing, DmaFault, LOAD_ORDER, Memory, MrUse, STORE_ORDER, SharedBytes,
};
use softefa_fabric::telemetry::Telemetry;
use vfio_user::DmaMapFlags as Rights;

/// The memfd of a GPU has this name, by which the server tells it from the guest's RAM.
pub const GPU_MEMORY_NAME: &str = "softefa-gpu";
/// Behind an IOMMU each page is a window, and the guest decides how many there are.
const MAX_WINDOWS: usize = 8 << 20;

/// A BAR that is plain memory, which QEMU maps into the guest.
pub struct BarMemory {
    pub file: File,
    mapping: MmapRaw,
}

impl BarMemory {
    fn new(name: &str, size: u64) -> io::Result<Self> {
        let file =
            File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self { mapping: MmapRaw::map_raw(&file)?, file })
    }

    pub fn size(&self) -> u64 {
        self.mapping.len() as u64
    }

    fn clear(&self) {
        let _ = rustix::fs::fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            0,
            self.size(),
        );
    }
}

/// A range of the card's address space. It lies within its mapping, which allows its rights.
#[derive(Clone)]
struct Window {
    length: u64,
    mapping: Arc<MmapRaw>,
    offset: u64,
    rights: Rights,
    is_gpu: bool,
}

/// Where a card counts the bytes that it moves to and from GPU memory.
pub struct GpuCounters {
    pub telemetry: Arc<Telemetry>,
    pub card: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct MappingKey {
    device: u64,
    inode: u64,
    writable: bool,
}

pub struct CardMemory {
    pub rings: BarMemory,
    pub doorbells: BarMemory,
    pub is_bus_master: bool,
    /// This is `None` unless the guest has GPUs.
    pub gpu_counters: Option<GpuCounters>,
    windows: BTreeMap<u64, Window>,
    /// Each file is mapped whole, at most once for reading and once for writing.
    mappings: FxHashMap<MappingKey, Weak<MmapRaw>>,
}

impl CardMemory {
    pub fn new(bars: &Bars) -> io::Result<Self> {
        Ok(Self {
            rings: BarMemory::new("softefa-send-rings", bars.ring_bytes())?,
            doorbells: BarMemory::new("softefa-doorbells", bars.doorbell_bytes())?,
            is_bus_master: false,
            gpu_counters: None,
            windows: BTreeMap::new(),
            mappings: FxHashMap::default(),
        })
    }

    pub fn clear_bars(&self) {
        self.rings.clear();
        self.doorbells.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }

    pub fn map(
        &mut self,
        address: u64,
        length: u64,
        file: &File,
        offset: u64,
        rights: Rights,
    ) -> io::Result<()> {
        let metadata = file.metadata()?;
        let writable = rights.contains(Rights::WRITE);
        if address.checked_add(length).is_none()
            || offset.checked_add(length).is_none_or(|end| end > metadata.len())
        {
            return Err(io::Error::other("the range is not within its file"));
        }
        if self.windows.len() >= MAX_WINDOWS {
            return Err(io::Error::other(format!("a card has room for {MAX_WINDOWS} mappings")));
        }
        let key = MappingKey { device: metadata.dev(), inode: metadata.ino(), writable };
        let known = self.mappings.get(&key).and_then(Weak::upgrade);
        let mapping = match known.filter(|mapping| mapping.len() as u64 >= metadata.len()) {
            Some(mapping) => mapping,
            None => {
                let mut options = MmapOptions::new();
                options.len(metadata.len().az());
                let mapping =
                    Arc::new(if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }?);
                mapping.advise(Advice::DontDump)?;
                self.mappings.retain(|_, mapping| mapping.strong_count() > 0);
                self.mappings.insert(key, Arc::downgrade(&mapping));
                mapping
            }
        };
        let name = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let is_gpu = self.gpu_counters.is_some()
            && name.is_ok_and(|name| name.to_string_lossy().contains(GPU_MEMORY_NAME));
        self.unmap(address, length);
        self.windows.insert(address, Window { length, mapping, offset, rights, is_gpu });
        Ok(())
    }

    /// The range may cover many windows, and parts of them.
    pub fn unmap(&mut self, address: u64, length: u64) {
        let end = address.saturating_add(length);
        self.split_at(address);
        self.split_at(end);
        while let Some((&start, _)) = self.windows.range(address..end).next() {
            self.windows.remove(&start);
        }
    }

    fn split_at(&mut self, address: u64) {
        if let Some((start, window)) = self.windows.range_mut(..address).next_back()
            && let before = address - start
            && before < window.length
        {
            let after =
                Window { length: window.length - before, offset: window.offset + before, ..window.clone() };
            window.length = before;
            self.windows.insert(address, after);
        }
    }

    /// Returns a pointer to `at`, and the number of bytes from there to the end of its window or BAR.
    fn resolve(&self, at: Address, needed: Rights) -> Result<(*mut u8, usize), DmaFault> {
        let (mapping, offset, end) = match at.backing {
            Backing::Host if self.is_bus_master => {
                let (start, window) = self.windows.range(..=at.offset).next_back().ok_or(DmaFault)?;
                let offset =
                    window.offset.checked_add(at.offset - start).filter(|_| window.rights.contains(needed));
                (&*window.mapping, offset.ok_or(DmaFault)?, window.offset + window.length)
            }
            SEND_RINGS => (&self.rings.mapping, at.offset, self.rings.size()),
            DOORBELLS => (&self.doorbells.mapping, at.offset, self.doorbells.size()),
            _ => return Err(DmaFault),
        };
        if offset >= end {
            return Err(DmaFault);
        }
        Ok((mapping.as_mut_ptr().wrapping_add(offset.az()), (end - offset).az()))
    }

    /// Calls `copy` for each contiguous chunk, with the card's pointer, the other side's, and the length.
    fn for_each_chunk(
        &self,
        mut at: Address,
        mut other: &SharedBytes,
        needed: Rights,
        copy: impl Fn(*mut u8, *mut u8, usize),
    ) -> Result<(), DmaFault> {
        while !other.is_empty() {
            let (pointer, room) = self.resolve(at, needed)?;
            let (chunk, rest) = other.split_at(room.min(other.len()));
            copy(pointer, chunk.as_ptr().cast_mut().cast(), chunk.len());
            at = at.plus(chunk.len() as u64);
            other = rest;
        }
        Ok(())
    }

    fn aligned<T>(&self, at: Address, needed: Rights) -> Result<*mut T, DmaFault> {
        let (pointer, room) = self.resolve(at, needed)?;
        Some(pointer.cast::<T>())
            .filter(|pointer| pointer.is_aligned() && room >= size_of::<T>())
            .ok_or(DmaFault)
    }

    fn word(&self, at: Address, needed: Rights) -> Result<&AtomicU32, DmaFault> {
        // SAFETY: it is aligned, and within a mapping that lasts while `self` is borrowed.
        Ok(unsafe { AtomicU32::from_ptr(self.aligned(at, needed)?) })
    }
}

impl Memory for CardMemory {
    fn is_peer(&self, at: Address) -> bool {
        self.windows
            .range(..=at.offset)
            .next_back()
            .is_some_and(|(start, it)| it.is_gpu && at.offset - start < it.length)
    }

    fn note_use(&self, used: MrUse) {
        if let Some(GpuCounters { telemetry, card }) =
            self.gpu_counters.as_ref().filter(|_| self.is_peer(used.at))
        {
            telemetry.card(*card).count_gpu_dma(used);
        }
    }

    fn read(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: both chunks have that length, and `into` consists of atomics, so it may be written.
        self.for_each_chunk(from, into, Rights::READ, |ours, other, length| unsafe {
            other.copy_from(ours, length)
        })
    }

    fn stream(&self, from: Address, into: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: as for a read. A window stays mapped, so the copy meets no fault.
        self.for_each_chunk(from, into, Rights::READ, |ours, other, length| unsafe {
            let _ = softefa_os::trycopy::try_stream(other, ours, length);
        })
    }

    fn write(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: both chunks have that length, and a window with this right has a writable mapping.
        self.for_each_chunk(to, from, Rights::WRITE, |ours, other, length| unsafe {
            ours.copy_from(other, length)
        })
    }

    fn write_in_order(&self, to: Address, from: &SharedBytes) -> Result<(), DmaFault> {
        // SAFETY: as for a write, and only aligned words are stored as such.
        self.for_each_chunk(to, from, Rights::WRITE, |ours, other, length| unsafe {
            let mut done = 0;
            while done < length {
                let (to, from) = (ours.add(done), other.add(done));
                if to.cast::<u64>().is_aligned() && length - done >= 8 {
                    AtomicU64::from_ptr(to.cast()).store(from.cast::<u64>().read_unaligned(), STORE_ORDER);
                    done += 8;
                } else {
                    AtomicU8::from_ptr(to).store(*from, STORE_ORDER);
                    done += 1;
                }
            }
        })
    }

    fn load_word(&self, at: Address) -> Result<u32, DmaFault> {
        Ok(self.word(at, Rights::READ)?.load(LOAD_ORDER))
    }

    fn store_word(&self, at: Address, value: u32) -> Result<(), DmaFault> {
        self.word(at, Rights::WRITE)?.store(value, STORE_ORDER);
        Ok(())
    }

    fn swap_word(&self, at: Address, value: u32) -> Result<u32, DmaFault> {
        Ok(self.word(at, Rights::READ_WRITE)?.swap(value, AcqRel))
    }

    fn store_count(&self, at: Address, value: u64) -> Result<(), DmaFault> {
        // SAFETY: as for a word.
        unsafe { AtomicU64::from_ptr(self.aligned(at, Rights::WRITE)?) }.store(value, STORE_ORDER);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use softefa_device_model::pci::PciDevice;
    use softefa_device_model::platform::shared_bytes;

    use super::*;

    fn memory() -> (CardMemory, File) {
        let device = PciDevice::new(Default::default(), 0, Default::default(), Default::default());
        let memory = CardMemory { is_bus_master: true, ..CardMemory::new(device.bars()).unwrap() };
        (memory, BarMemory::new("ram", 0x4000).unwrap().file)
    }

    fn write(memory: &CardMemory, address: u64, length: usize) -> Result<(), DmaFault> {
        memory.write(Address::host(address), shared_bytes(&mut vec![7; length]))
    }

    #[test]
    fn a_transfer_follows_the_windows_and_not_the_file() {
        let (mut memory, ram) = memory();
        memory.map(0x10_000, 0x1000, &ram, 0x3000, Rights::READ_WRITE).unwrap();
        memory.map(0x11_000, 0x1000, &ram, 0, Rights::READ_WRITE).unwrap();
        write(&memory, 0x10_fff, 2).unwrap();
        let mut bytes = [0; 0x4000];
        ram.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!((0..0x4000).filter(|&at| bytes[at] != 0).collect::<Vec<_>>(), [0, 0x3fff]);
    }

    #[test]
    fn only_what_is_mapped_with_the_right_can_be_written() {
        let (mut memory, ram) = memory();
        memory.map(0, 0x3000, &ram, 0, Rights::READ_WRITE).unwrap();
        memory.map(0x3000, 0x1000, &ram, 0x3000, Rights::READ).unwrap();
        memory.unmap(0x1000, 0x1000);
        let written =
            [0xffe, 0xfff, 0x1fff, 0x2000, 0x2fff, u64::MAX].map(|at| write(&memory, at, 2).is_ok());
        assert_eq!(written, [true, false, false, true, false, false]);
        assert_eq!(memory.store_word(Address::host(2), 1), Err(DmaFault));
        assert!(memory.map(0x8000, 0x1001, &ram, 0x3000, Rights::READ).is_err());
        memory.is_bus_master = false;
        assert_eq!(write(&memory, 0, 1), Err(DmaFault));
    }
}
