//! The calls with which a program reserves addresses and maps memory by itself.

use std::ffi::c_uint;
use std::sync::Arc;

use super::{In, Out};
use crate::abi::{
    CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_LOCATION_TYPE_HOST, MemAllocationProp,
    MemLocation,
};
use crate::arena::LARGE_PAGE;
use crate::context::Context;
use crate::device::Device;
use crate::memory::{self, Memory, Pages};
use crate::status::{Error, Result, require};

/// A `CUmemGenericAllocationHandle`, which is only compared and never dereferenced.
pub type Handle = *const Pages;

impl Memory {
    pub fn pages_of(&self, handle: Handle) -> Result<Arc<Pages>> {
        self.handles.iter().find(|it| Arc::as_ptr(it) == handle).cloned().ok_or(Error::InvalidValue)
    }

    pub fn new_handle(&mut self, pages: Arc<Pages>) -> Handle {
        let handle = Arc::as_ptr(&pages);
        self.handles.push(pages);
        handle
    }
}

fn require_whole_pages(length: u64) -> Result {
    require(length > 0 && length.is_multiple_of(LARGE_PAGE))
}

api!(
    fn cuMemGetAllocationGranularity(granularity: Out<u64>) -> Result {
        granularity.set(LARGE_PAGE)
    }

    fn cuMemAddressReserve(address: Out<u64>, length: u64, alignment: u64) -> Result {
        require(alignment == 0 || alignment.is_power_of_two()).and(require_whole_pages(length))?;
        address.set_with(|| memory::with(|memory| memory.arena.reserve(length, alignment.max(LARGE_PAGE))))
    }

    fn cuMemAddressFree(address: u64) -> Result {
        memory::with(|memory| {
            require(memory.find(address).is_err()).and_then(|()| memory.arena.release(address))
        })
    }

    fn cuMemCreate(handle: Out<Handle>, length: u64, properties: In<MemAllocationProp>) -> Result {
        let MemAllocationProp { r#type, location, .. } = properties.get(0)?;
        require(r#type == CU_MEM_ALLOCATION_TYPE_PINNED && location.r#type >= CU_MEM_LOCATION_TYPE_DEVICE)
            .and(require_whole_pages(length))?;
        let device =
            (location.r#type == CU_MEM_LOCATION_TYPE_DEVICE).then(|| Device::of(location.id)).transpose()?;
        handle.set_with(|| {
            memory::with(|memory| memory.allocate(device, length).map(|pages| memory.new_handle(pages)))
        })
    }

    fn cuMemRelease(handle: Handle) -> Result {
        memory::with(|memory| {
            let index = memory.handles.iter().position(|it| Arc::as_ptr(it) == handle);
            memory.handles.swap_remove(index.ok_or(Error::InvalidValue)?);
            Ok(())
        })
    }

    fn cuMemMap(address: u64, length: u64, offset: u64, handle: Handle) -> Result {
        require(offset == 0 && address.is_multiple_of(LARGE_PAGE)).and(require_whole_pages(length))?;
        memory::with(|memory| memory.map(address, length, memory.pages_of(handle)?, Context::NONE))
    }

    fn cuMemUnmap(address: u64, length: u64) -> Result {
        memory::with(|memory| {
            require(memory.find_range(address, length)?.context == Context::NONE)?;
            let mut next = address;
            while next < address + length {
                next += memory.unmap(next)?.length;
            }
            Ok(())
        })
    }

    fn cuMemSetAccess(address: u64, length: u64) -> Result {
        memory::with(|memory| memory.find_range(address, length).map(drop))
    }

    fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: u64) -> Result {
        handle.set_with(|| {
            memory::with(|memory| {
                let mapping = memory.find(address)?.clone();
                require(mapping.context == Context::NONE).map(|()| memory.new_handle(mapping.pages))
            })
        })
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<MemAllocationProp>, handle: Handle) -> Result {
        let location = match memory::with(|memory| memory.pages_of(handle))?.device {
            Some(device) => MemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device.ordinal()? },
            None => MemLocation { r#type: CU_MEM_LOCATION_TYPE_HOST, id: 0 },
        };
        properties.set(MemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            ..Default::default()
        })
    }

    /// There is no capture, so the mode that a caller gets back is the one that it gave.
    #[aliases(cudaThreadExchangeStreamCaptureMode)]
    fn cuThreadExchangeStreamCaptureMode(mode: In<c_uint>) -> Result {
        mode.get(0).map(drop)
    }
);
