//! What is allocated, and where it is mapped.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::fs::{FallocateFlags, MemfdFlags};
use softefa_os::sync::locked;

use crate::arena::{Arena, PAGE};
use crate::context::Context;
use crate::device::{self, Device};
use crate::shim;
use crate::status::{Error, Result, require, require_or};

/// A part of some process's file of GPU memory.
pub struct Pages {
    pub file: Arc<OwnedFd>,
    pub offset: u64,
    pub length: u64,
    /// This is `None` for host memory.
    pub device: Option<Device>,
    /// This is the total that the pages count towards. Imported pages have none.
    pub usage: Option<Arc<AtomicU64>>,
}

impl Pages {
    pub fn is_imported(&self) -> bool {
        self.usage.is_none()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(usage) = &self.usage {
            usage.fetch_sub(self.length, Relaxed);
            let _ = rustix::fs::fallocate(
                &*self.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                self.offset,
                self.length,
            );
        }
    }
}

#[derive(Clone)]
pub struct Mapping {
    pub start: u64,
    /// This is the length that the program asked for, which may end within a page.
    pub length: u64,
    pub pages: Arc<Pages>,
    /// This is `NONE` for a mapping that the program made with `cuMemMap`.
    pub context: Context,
    pub id: u64,
}

/// Host memory that CUDA knows of.
pub struct Pinned {
    pub length: u64,
    /// The stand-in allocated it, whereas the program only registers other memory.
    is_ours: bool,
}

pub struct Memory {
    pub arena: Arena,
    /// This file holds all that this process allocates, so that it takes one descriptor.
    file: Arc<OwnedFd>,
    file_length: u64,
    /// Counts the bytes that are allocated on each device, and on the host.
    usage: BTreeMap<Option<Device>, Arc<AtomicU64>>,
    mappings: BTreeMap<u64, Mapping>,
    last_id: u64,
    pinned: BTreeMap<u64, Pinned>,
    /// Each entry is one reference that the program holds to a `CUmemGenericAllocationHandle`.
    pub handles: Vec<Arc<Pages>>,
}

static MEMORY: Mutex<Option<Memory>> = Mutex::new(None);

pub fn initialize(gpu: &softefa_device_model::profile::Gpu) -> Result {
    let mut memory = locked(&MEMORY);
    if memory.is_none() {
        let arena = Arena::new()?;
        let file = rustix::fs::memfd_create("softefa-gpu", MemfdFlags::CLOEXEC)?.into();
        require_or(shim::register_arena(arena.start, arena.length, gpu), Error::NoDevice)?;
        *memory = Some(Memory {
            arena,
            file,
            file_length: 0,
            usage: BTreeMap::new(),
            mappings: BTreeMap::new(),
            last_id: 0,
            pinned: BTreeMap::new(),
            handles: Vec::new(),
        });
    }
    Ok(())
}

pub fn with<T>(work: impl FnOnce(&mut Memory) -> Result<T>) -> Result<T> {
    work(locked(&MEMORY).as_mut().ok_or(Error::NotInitialized)?)
}

impl Memory {
    pub fn free_bytes_on(&self, device: Option<Device>) -> Result<u64> {
        Ok(device::node()?.memory() - self.usage.get(&device).map_or(0, |it| it.load(Relaxed)))
    }

    pub fn allocate(&mut self, device: Option<Device>, length: u64) -> Result<Arc<Pages>> {
        require(length > 0)?;
        let free = self.free_bytes_on(device)?;
        let length =
            length.checked_next_multiple_of(PAGE).filter(|&it| it <= free).ok_or(Error::OutOfMemory)?;
        rustix::fs::ftruncate(&*self.file, self.file_length + length)?;
        let usage = self.usage.entry(device).or_default();
        usage.fetch_add(length, Relaxed);
        let pages = Arc::new(Pages {
            file: self.file.clone(),
            offset: self.file_length,
            length,
            device,
            usage: Some(usage.clone()),
        });
        self.file_length += length;
        Ok(pages)
    }

    pub fn map(&mut self, start: u64, length: u64, pages: Arc<Pages>, context: Context) -> Result {
        let span = length.next_multiple_of(PAGE);
        let is_free = self
            .mappings
            .range(..start.saturating_add(span))
            .next_back()
            .is_none_or(|(_, it)| it.start + it.length <= start);
        require(self.arena.is_reserved(start, span) && is_free && span <= pages.length)?;
        self.arena.map(start, span, &*pages.file, pages.offset, pages.device.is_none())?;
        self.last_id += 1;
        self.mappings.insert(start, Mapping { start, length, pages, context, id: self.last_id });
        Ok(())
    }

    pub fn map_anywhere(&mut self, length: u64, pages: Arc<Pages>, context: Context) -> Result<u64> {
        let start = self.arena.reserve(pages.length, PAGE)?;
        if let Err(error) = self.map(start, length, pages, context) {
            let _ = self.arena.release(start);
            return Err(error);
        }
        Ok(start)
    }

    pub fn unmap(&mut self, start: u64) -> Result<Mapping> {
        let mapping = self.mappings.remove(&start).ok_or(Error::InvalidValue)?;
        self.arena.unmap(start, mapping.length.next_multiple_of(PAGE));
        Ok(mapping)
    }

    /// Undoes [`Memory::map_anywhere`].
    pub fn free(&mut self, start: u64, is_imported: bool) -> Result {
        require(
            self.mappings
                .get(&start)
                .is_some_and(|it| it.context != Context::NONE && it.pages.is_imported() == is_imported),
        )?;
        self.unmap(start).and_then(|_| self.arena.release(start))
    }

    pub fn free_all_of(&mut self, context: Context) -> Result {
        let owned = self
            .mappings
            .values()
            .filter(|it| it.context == context)
            .map(|it| (it.start, it.pages.is_imported()));
        for (start, is_imported) in owned.collect::<Vec<_>>() {
            self.free(start, is_imported)?;
        }
        Ok(())
    }

    pub fn find(&self, address: u64) -> Result<&Mapping> {
        let below = self.mappings.range(..=address).next_back().map(|(_, mapping)| mapping);
        below.filter(|it| address - it.start < it.length).ok_or(Error::InvalidValue)
    }

    /// Returns the first of the mappings that together cover the range.
    pub fn find_range(&self, start: u64, length: u64) -> Result<&Mapping> {
        let first = self.find(start)?;
        let end = start.checked_add(length).ok_or(Error::InvalidValue)?;
        let mut last = first;
        while last.start + last.length < end {
            last = self.find(last.start + last.length)?;
            require(last.context == Context::NONE)?;
        }
        Ok(first)
    }

    /// Returns the pinned range that contains `address`, and its start.
    pub fn find_pinned(&self, address: u64) -> Option<(u64, &Pinned)> {
        self.pinned
            .range(..=address)
            .next_back()
            .map(|(&start, it)| (start, it))
            .filter(|(start, it)| address - start < it.length)
    }

    pub fn pin(&mut self, start: u64, length: u64, is_ours: bool) -> Result {
        require(start != 0 && length > 0 && !self.arena.contains(start))?;
        if self
            .pinned
            .range(..start.saturating_add(length))
            .next_back()
            .is_some_and(|(other, it)| other + it.length > start)
        {
            return Err(Error::AlreadyRegistered);
        }
        self.pinned.insert(start, Pinned { length, is_ours });
        Ok(())
    }

    pub fn unpin(&mut self, start: u64, is_ours: bool) -> Option<Pinned> {
        self.pinned.get(&start).filter(|it| it.is_ours == is_ours)?;
        self.pinned.remove(&start)
    }
}
