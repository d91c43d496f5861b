//! Which memory is mapped where in this process.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use softefa_os::sync::locked;

use crate::abi::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
use crate::arena::{Arena, PAGE};
use crate::context::Context;
use crate::device::{self, Device};
use crate::pages::{PageTable, Pages};
use crate::pinned::PinnedRanges;
use crate::shim;
use crate::status::{Error, Result, require};

pub enum Origin {
    /// `cuMemAlloc` made it.
    Allocated(Context),
    /// `cuIpcOpenMemHandle` has been called so many times for it.
    Opened(Context, u32),
    /// `cuMemMap` made it. Each device, or the host, has the `CUmemAccess_flags` that it was given.
    Mapped(BTreeMap<Option<Device>, c_int>),
}

pub struct Mapping {
    /// These are the addresses that the program asked for, which may end within a page.
    pub range: Range<u64>,
    pub pages: Arc<Pages>,
    pub origin: Origin,
    pub id: u64,
    pub sync_memops: bool,
}

impl Mapping {
    pub fn whole_pages(&self) -> Range<u64> {
        self.range.start..self.range.end.next_multiple_of(PAGE)
    }

    /// Returns `None` for a mapping that the program made itself.
    pub fn context(&self) -> Option<Context> {
        match self.origin {
            Origin::Allocated(context) | Origin::Opened(context, _) => Some(context),
            Origin::Mapped(_) => None,
        }
    }

    pub fn access(&self, from: Option<Device>) -> c_int {
        match &self.origin {
            Origin::Mapped(rights) => rights.get(&from).copied().unwrap_or(0),
            _ => CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        }
    }
}

pub struct Memory {
    pub arena: Arena,
    pub pages: PageTable,
    pub pinned: PinnedRanges,
    /// Each entry is one reference that the program holds to a `CUmemGenericAllocationHandle`.
    pub handles: Vec<Arc<Pages>>,
    mappings: BTreeMap<u64, Mapping>,
    last_id: u64,
}

/// A card takes this lock while it registers memory, so the shim's locks must not be taken under it.
static MEMORY: Mutex<Option<Memory>> = Mutex::new(None);

/// Returns the addresses that GPU memory can have.
pub fn initialize() -> Result<Range<u64>> {
    if locked(&MEMORY).is_none() {
        let new = Memory {
            arena: Arena::new()?,
            pages: PageTable::open()?,
            pinned: PinnedRanges::default(),
            handles: Vec::new(),
            mappings: BTreeMap::new(),
            last_id: 0,
        };
        locked(&MEMORY).get_or_insert(new);
    }
    with(|Memory { arena, .. }| Ok(arena.start..arena.start + arena.length))
}

pub fn with<T>(work: impl FnOnce(&mut Memory) -> Result<T>) -> Result<T> {
    device::check_not_forked()?;
    work(locked(&MEMORY).as_mut().ok_or(Error::NotInitialized)?)
}

impl Memory {
    pub fn map(&mut self, range: Range<u64>, pages: Arc<Pages>, origin: Origin) -> Result {
        self.last_id += 1;
        let mapping = Mapping { range, pages, origin, id: self.last_id, sync_memops: false };
        let Range { start, end } = mapping.whole_pages();
        let is_free = self.mappings.range(..end).next_back().is_none_or(|(_, it)| it.range.end <= start);
        let is_reserved = self.arena.reservation_with(start).is_some_and(|it| end <= it.end);
        let pages = &mapping.pages;
        require(is_reserved && is_free && end - start <= pages.length())?;
        self.arena.map(start, end - start, &*pages.file, pages.extent.start, pages.device().is_none())?;
        self.mappings.insert(start, mapping);
        Ok(())
    }

    pub fn map_anywhere(&mut self, length: u64, pages: Arc<Pages>, origin: Origin) -> Result<u64> {
        let start = self.arena.reserve(pages.length(), PAGE)?;
        self.map(start..start + length, pages, origin).inspect_err(|_| self.arena.release(start))?;
        Ok(start)
    }

    /// Removes a mapping, and its reservation unless that is the program's.
    pub fn unmap(&mut self, start: u64) -> Result {
        let mapping = self.mappings.remove(&start).ok_or(Error::InvalidValue)?;
        let range = mapping.whole_pages();
        self.arena.unmap(start, range.end - start);
        if mapping.context().is_some() {
            self.arena.release(start);
        }
        shim::get().map(|shim| shim.unmapped(range))
    }

    pub fn free_all_of(&mut self, context: Context) -> Result {
        let owned = self.mappings.values().filter(|it| it.context() == Some(context));
        owned.map(|it| it.range.start).collect::<Vec<_>>().into_iter().try_for_each(|start| self.unmap(start))
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Mapping> {
        self.mappings.values_mut()
    }

    /// Returns the mapping whose pages have this address, which may be past the end of the allocation.
    pub fn find_page(&mut self, address: u64) -> Result<&mut Mapping> {
        let below = self.mappings.range_mut(..=address).next_back().map(|(_, mapping)| mapping);
        below.filter(|it| it.whole_pages().contains(&address)).ok_or(Error::InvalidValue)
    }

    pub fn find(&mut self, address: u64) -> Result<&mut Mapping> {
        self.find_page(address).and_then(|it| require(it.range.contains(&address)).map(|()| it))
    }

    /// Returns the mappings whose pages cover a range. Only those that the program made can be several.
    pub fn covering(&mut self, range: &Range<u64>) -> Result<Vec<&mut Mapping>> {
        require(!range.is_empty())?;
        let first = self.find_page(range.start)?.range.start;
        let all: Vec<_> = self.mappings.range_mut(first..range.end).map(|(_, it)| it).collect();
        let adjoin = |pair: &[&mut Mapping]| {
            pair[0].range.end == pair[1].range.start && pair.iter().all(|it| it.context().is_none())
        };
        require(all.windows(2).all(adjoin) && all[all.len() - 1].whole_pages().end >= range.end)?;
        Ok(all)
    }
}

pub fn range_of(start: u64, length: u64) -> Result<Range<u64>> {
    Ok(start..start.checked_add(length).ok_or(Error::InvalidValue)?)
}
