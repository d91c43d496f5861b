//! Copies and fills. An address says by itself whose memory it is.

use std::ffi::c_int;

use az::Az;
use softefa_fabric::gpus::shim::{CopyRanges, Route};

use crate::abi::{CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
use crate::context::Context;
use crate::device::Device;
use crate::memory::{self, Mapping, range_of};
use crate::status::{Result, require};
use crate::{call, shim};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Gpu(Device),
    Pinned,
    Pageable,
}

/// A range that has been checked. Whatever frees memory first finishes the work that waits.
#[derive(Clone, Copy)]
pub struct Location {
    pub address: u64,
    /// The CPU reaches the range here.
    pointer: usize,
    pub place: Place,
}

impl Location {
    /// `user` is the device that does the work, unless the memory's own can.
    pub fn of(address: u64, length: u64, user: Option<Device>, needed: c_int) -> Result<Self> {
        let range = range_of(address, length)?;
        memory::with(|memory| {
            if !memory.arena.contains(address) {
                let pinned = memory.pinned.find(address);
                require(address != 0)?;
                let is_pinned = pinned.is_some_and(|it| range.end <= it.range.end);
                let place = if is_pinned { Place::Pinned } else { Place::Pageable };
                return Ok(Self { address, pointer: address.az(), place });
            }
            let pointer = memory.arena.window(address).az();
            let mappings = memory.covering(&range)?;
            let allows =
                |it: &&mut Mapping| (it.access(user) | it.access(it.pages.device())) & needed == needed;
            require(mappings.iter().all(allows) && range.end <= mappings[mappings.len() - 1].range.end)?;
            Ok(Self { address, pointer, place: mappings[0].pages.device().map_or(Place::Pinned, Place::Gpu) })
        })
    }

    /// Describes a part of a GPU's pages that the caller has found mapped.
    pub fn in_window(address: u64, pointer: u64, device: Device) -> Self {
        Self { address, pointer: pointer.az(), place: Place::Gpu(device) }
    }

    pub fn on_host(address: u64) -> Self {
        Self { address, pointer: address.az(), place: Place::Pageable }
    }
}

enum Source {
    Memory(Location),
    /// The bytes were read from pageable memory at this address before the call returned.
    Staged(u64, Vec<u8>),
    /// The first so many bytes of the value are repeated.
    Pattern([u8; 8], usize),
}

pub struct Transfer {
    call: &'static str,
    to: Location,
    from: Source,
    length: u64,
}

impl Transfer {
    /// `length` is not zero.
    pub fn copy(to: u64, from: u64, length: u64) -> Result<Self> {
        let user = Some(Context::current()?.device());
        let to = Location::of(to, length, user, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)?;
        Ok(Self::between(to, Location::of(from, length, user, CU_MEM_ACCESS_FLAGS_PROT_READ)?, length))
    }

    pub fn between(to: Location, from: Location, length: u64) -> Self {
        Self { call: call::name(), to, from: Source::Memory(from), length }
    }

    /// `count` is not zero.
    pub fn fill(to: u64, value: u64, width: u64, count: u64) -> Result<Self> {
        let (user, length) = (Some(Context::current()?.device()), count.saturating_mul(width));
        let to = Location::of(to, length, user, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)?;
        require(to.address.is_multiple_of(width) && to.place != Place::Pageable)?;
        Ok(Self { call: call::name(), to, from: Source::Pattern(value.to_le_bytes(), width.az()), length })
    }

    /// Says whether CUDA may return before it has made the transfer, by its rules for asynchronous calls.
    pub fn can_wait(&self) -> bool {
        match (self.to.place, &self.from) {
            (Place::Pageable, _) => false,
            (Place::Pinned, Source::Memory(from)) => matches!(from.place, Place::Gpu(_)),
            _ => true,
        }
    }

    /// Reads a pageable source now, since the program may reuse it as soon as the call returns.
    pub fn stage(&mut self) {
        if let Source::Memory(Location { address, pointer, place: Place::Pageable }) = self.from {
            // SAFETY: the caller vouches for a range of its own.
            let bytes = unsafe { std::slice::from_raw_parts(pointer as *const u8, self.length.az()) };
            self.from = Source::Staged(address, bytes.into());
        }
    }

    pub fn ranges(&self) -> CopyRanges {
        let range = |location: &Location| location.address..location.address + self.length;
        let source = if let Source::Memory(from) = &self.from { range(from) } else { 0..0 };
        CopyRanges { call: self.call, target: range(&self.to), source }
    }

    fn route(&self) -> Option<Route> {
        let from = match self.from {
            Source::Memory(from) => from,
            Source::Staged(address, _) => Location::on_host(address),
            Source::Pattern(..) => return None,
        };
        Some(match (self.to.place, from.place) {
            (Place::Gpu(target), Place::Gpu(source)) if target != source => Route::BetweenGpus,
            (Place::Gpu(_), Place::Pinned | Place::Pageable) => Route::Host(from.address),
            (Place::Pinned | Place::Pageable, Place::Gpu(_)) => Route::Host(self.to.address),
            _ => return None,
        })
    }

    /// Makes the transfer before whatever is still queued.
    pub fn run_at_once(self) -> Result {
        shim::get()?.overtaking(&self.ranges());
        self.run()
    }

    pub fn run(self) -> Result {
        if let Some(route) = self.route() {
            shim::get()?.copying(&self.ranges(), route);
        }
        let (to, length) = (self.to.pointer as *mut u8, self.length.az());
        // SAFETY: a range in the arena is mapped, and the caller vouches for one of its own.
        unsafe {
            match &self.from {
                Source::Memory(from) => to.copy_from(from.pointer as *const u8, length),
                Source::Staged(_, bytes) => to.copy_from(bytes.as_ptr(), length),
                Source::Pattern([byte, ..], 1) => to.write_bytes(*byte, length),
                Source::Pattern(bytes, width) => {
                    (0..length).step_by(*width).for_each(|at| to.add(at).copy_from(bytes.as_ptr(), *width))
                }
            }
        }
        Ok(())
    }
}
