//! GDRCopy (`gdrapi.h`), through which the CPU reads and writes GPU memory. Its mappings are parts of the
//! window.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::ops::Range;
use std::sync::Mutex;

use az::Az;
use softefa_os::sync::locked;

use super::Out;
use crate::abi::{GDR_MAPPING_TYPE_WC, GdrInfo};
use crate::arena::PAGE;
use crate::device;
use crate::memory::{self, range_of};
use crate::status::{Error, Result, require};
use crate::transfer::{Location, Transfer};

const VERSION: [c_int; 2] = [2, 5];

#[derive(Clone)]
struct Pin {
    pages: Range<u64>,
    /// This identifies the first allocation, since another may get its addresses.
    mapping: u64,
    is_mapped: bool,
}

/// A `gdr_mh_t`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
struct PinHandle(usize);

struct Pins {
    last: usize,
    by_handle: BTreeMap<PinHandle, Pin>,
}

static PINS: Mutex<Pins> = Mutex::new(Pins { last: 0, by_handle: BTreeMap::new() });

impl PinHandle {
    fn create(address: u64, length: u64) -> Result<Self> {
        let range = range_of(address, length)?;
        let mapping = memory::with(|memory| {
            let mappings = memory.covering(&range)?;
            require(mappings.iter().all(|it| it.pages.uses.rdma && it.pages.device().is_some()))?;
            Ok(mappings[0].id)
        })?;
        let pages = address - address % PAGE..range.end.next_multiple_of(PAGE);
        let Pins { last, by_handle } = &mut *locked(&PINS);
        *last += 1;
        by_handle.insert(Self(*last), Pin { pages, mapping, is_mapped: false });
        Ok(Self(*last))
    }

    fn with<T>(self, work: impl FnOnce(&mut Pin) -> Result<T>) -> Result<T> {
        work(locked(&PINS).by_handle.get_mut(&self).ok_or(Error::InvalidValue)?)
    }

    /// Returns the GPU memory behind a part of the pin's mapping, unless it has been freed.
    fn locate(self, pointer: u64, length: u64) -> Result<Location> {
        let Pin { pages, mapping, is_mapped } = self.with(|pin| Ok(pin.clone()))?;
        memory::with(|memory| {
            let range = range_of(pointer.wrapping_sub(memory.arena.length), length)?;
            require(is_mapped && pages.start <= range.start && range.end <= pages.end)?;
            let mappings = memory.covering(&pages)?;
            let device = mappings[0].pages.device().filter(|_| mappings[0].id == mapping);
            Ok(Location::in_window(range.start, pointer, device.ok_or(Error::InvalidValue)?))
        })
    }
}

/// The handle is never dereferenced. Null says that there is no driver.
#[unsafe(no_mangle)]
extern "C" fn gdr_open() -> usize {
    device::node().is_ok().into()
}

api!(
    fn gdr_close() -> Result {
        Ok(())
    }

    fn gdr_runtime_get_version(major: Out<c_int>, minor: Out<c_int>) -> Result {
        major.set(VERSION[0]).and(minor.set(VERSION[1]))
    }

    fn gdr_driver_get_version(_driver: usize, major: Out<c_int>, minor: Out<c_int>) -> Result {
        major.set(VERSION[0]).and(minor.set(VERSION[1]))
    }

    fn gdr_pin_buffer(
        _driver: usize,
        address: u64,
        length: u64,
        _token: u64,
        _space: c_uint,
        handle: Out<PinHandle>,
    ) -> Result {
        handle.set_with(|| PinHandle::create(address, length))
    }

    fn gdr_pin_buffer_v2(
        _driver: usize,
        address: u64,
        length: u64,
        _flags: c_uint,
        handle: Out<PinHandle>,
    ) -> Result {
        handle.set_with(|| PinHandle::create(address, length))
    }

    fn gdr_unpin_buffer(_driver: usize, handle: PinHandle) -> Result {
        require(locked(&PINS).by_handle.remove(&handle).is_some())
    }

    fn gdr_get_info_v2(_driver: usize, handle: PinHandle, info: Out<GdrInfo>) -> Result {
        handle.with(|&mut Pin { ref pages, is_mapped, .. }| {
            info.set(GdrInfo {
                va: pages.start,
                mapped_size: pages.end - pages.start,
                page_size: PAGE.az(),
                tm_cycles: 0,
                cycles_per_ms: 0,
                flags: if is_mapped { 0b11 } else { 0 },
                mapping_type: if is_mapped { GDR_MAPPING_TYPE_WC } else { 0 },
            })
        })
    }

    fn gdr_map(_driver: usize, handle: PinHandle, pointer: Out<u64>, length: u64) -> Result {
        handle.with(|pin| {
            require(!pin.is_mapped && length <= pin.pages.end - pin.pages.start)?;
            pointer.set(memory::with(|memory| Ok(memory.arena.window(pin.pages.start)))?)?;
            pin.is_mapped = true;
            Ok(())
        })
    }

    fn gdr_unmap(_driver: usize, handle: PinHandle) -> Result {
        handle.with(|pin| require(std::mem::take(&mut pin.is_mapped)))
    }

    fn gdr_copy_to_mapping(handle: PinHandle, to: u64, from: u64, length: u64) -> Result {
        Transfer::between(handle.locate(to, length)?, Location::on_host(from), length).run_at_once()
    }

    fn gdr_copy_from_mapping(handle: PinHandle, to: u64, from: u64, length: u64) -> Result {
        Transfer::between(Location::on_host(to), handle.locate(from, length)?, length).run_at_once()
    }
);
