//! The calls with which a program reserves addresses and maps memory by itself.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use crate::api::{In, Out};
use crate::arena::LARGE_PAGE;
use crate::context::Context;
use crate::device::Device;
use crate::memory::{self, Memory, Pages};
use crate::status::{Error, Result, require};

const PINNED: c_int = 1;
const ON_DEVICE: c_int = 1;
const ON_HOST: c_int = 2;

#[derive(Default)]
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: c_int,
    ordinal: c_int,
    rest: [u64; 2],
}

pub type Handle = *const Pages;

impl Memory {
    pub fn pages_of(&self, handle: Handle) -> Result<Arc<Pages>> {
        self.handles.iter().find(|it| Arc::as_ptr(it) == handle).cloned().ok_or(Error::InvalidValue)
    }

    pub fn hand_out(&mut self, pages: Arc<Pages>) -> Handle {
        let handle = Arc::as_ptr(&pages);
        self.handles.push(pages);
        handle
    }
}

fn require_whole_pages(length: u64) -> Result {
    require(length > 0 && length.is_multiple_of(LARGE_PAGE))
}

api! {
    fn [cuMemGetAllocationGranularity](granularity: Out<u64>) {
        granularity.set(LARGE_PAGE)
    }
    fn [cuMemAddressReserve](address: Out<u64>, length: u64, alignment: u64) {
        require(alignment == 0 || alignment.is_power_of_two()).and(require_whole_pages(length))?;
        address.set_with(|| memory::with(|memory| memory.arena.reserve(length, alignment.max(LARGE_PAGE))))
    }
    fn [cuMemAddressFree](address: u64) {
        memory::with(|memory| require(memory.find(address).is_err()).and_then(|()| memory.arena.release(address)))
    }
    fn [cuMemCreate](handle: Out<Handle>, length: u64, properties: In<Properties>) {
        let Properties { kind, location, ordinal, .. } = properties.get(0)?;
        require(kind == PINNED && location >= ON_DEVICE).and(require_whole_pages(length))?;
        let device = (location == ON_DEVICE).then(|| Device::of(ordinal)).transpose()?;
        handle.set_with(|| memory::with(|memory| memory.allocate(device, length).map(|pages| memory.hand_out(pages))))
    }
    fn [cuMemRelease](handle: Handle) {
        memory::with(|memory| {
            let index = memory.handles.iter().position(|it| Arc::as_ptr(it) == handle);
            index.map(|index| drop(memory.handles.swap_remove(index))).ok_or(Error::InvalidValue)
        })
    }
    fn [cuMemMap](address: u64, length: u64, offset: u64, handle: Handle) {
        require(offset == 0 && address.is_multiple_of(LARGE_PAGE)).and(require_whole_pages(length))?;
        memory::with(|memory| memory.map(address, length, memory.pages_of(handle)?, Context::NONE))
    }
    fn [cuMemUnmap](address: u64, length: u64) {
        memory::with(|memory| {
            require(memory.find_range(address, length)?.context == Context::NONE)?;
            let mut next = address;
            while next < address + length {
                next += memory.unmap(next)?.length;
            }
            Ok(())
        })
    }
    fn [cuMemSetAccess](address: u64, length: u64) {
        memory::with(|memory| memory.find_range(address, length).map(drop))
    }
    fn [cuMemRetainAllocationHandle](handle: Out<Handle>, address: u64) {
        handle.set_with(|| memory::with(|memory| {
            let mapping = memory.find(address)?.clone();
            require(mapping.context == Context::NONE).map(|()| memory.hand_out(mapping.pages))
        }))
    }
    fn [cuMemGetAllocationPropertiesFromHandle](properties: Out<Properties>, handle: Handle) {
        let ordinal = memory::with(|memory| memory.pages_of(handle))?.device.map(Device::ordinal).transpose()?;
        let location = if ordinal.is_some() { ON_DEVICE } else { ON_HOST };
        properties.set(Properties { kind: PINNED, location, ordinal: ordinal.unwrap_or(0), ..Properties::default() })
    }
    // There is no capture, so the mode that a caller gets back is the one that it gave.
    fn [cuThreadExchangeStreamCaptureMode, cudaThreadExchangeStreamCaptureMode](mode: In<c_uint>) {
        mode.get(0).map(drop)
    }
}
