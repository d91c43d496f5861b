//! The calls that allocate, free and pin memory.

use std::ffi::c_uint;

use az::Az;

use super::Out;
use crate::arena::HOST_PAGE;
use crate::context::Context;
use crate::device;
use crate::memory::with;
use crate::status::{Error, Result, require, require_or};

fn allocate(length: u64) -> Result<u64> {
    let context = Context::current()?;
    with(|memory| {
        memory
            .allocate(Some(context.device()), length)
            .and_then(|pages| memory.map_anywhere(length, pages, context))
    })
}

api!(
    #[aliases(cuMemAllocAsync)]
    fn cuMemAlloc_v2(address: Out<u64>, length: u64) -> Result {
        address.set_with(|| allocate(length))
    }

    #[aliases(cudaMallocAsync)]
    fn cudaMalloc(address: Out<u64>, length: u64) -> Result {
        address.set_with(|| if length == 0 { Ok(0) } else { allocate(length) })
    }

    #[aliases(cuMemFreeAsync, cudaFree, cudaFreeAsync)]
    fn cuMemFree_v2(address: u64) -> Result {
        if address == 0 { Ok(()) } else { with(|memory| memory.free(address, false)) }
    }

    #[aliases(cudaMemGetInfo)]
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Result {
        let device = Context::current()?.device();
        free.set_optional(with(|memory| memory.free_bytes_on(Some(device)))?);
        total.set_optional(device::node()?.memory());
        Ok(())
    }

    #[aliases(cuMemHostAlloc, cudaMallocHost, cudaHostAlloc)]
    fn cuMemAllocHost_v2(address: Out<u64>, length: u64) -> Result {
        address.set_with(|| {
            Context::current()?;
            // SAFETY: it only allocates.
            let start = unsafe { libc::memalign(HOST_PAGE.az(), length.az()) } as u64;
            require_or(start != 0, Error::OutOfMemory)?;
            with(|memory| memory.pin(start, length.max(1), true)).map(|()| start)
        })
    }

    #[aliases(cudaFreeHost)]
    fn cuMemFreeHost(address: u64) -> Result {
        require(address == 0 || with(|memory| Ok(memory.unpin(address, true)))?.is_some())?;
        // SAFETY: it is null, or was allocated above and has just been forgotten.
        unsafe { libc::free(address as _) };
        Ok(())
    }

    #[aliases(cudaHostRegister)]
    fn cuMemHostRegister_v2(address: u64, length: u64, _flags: c_uint) -> Result {
        Context::current().and_then(|_| with(|memory| memory.pin(address, length, false)))
    }

    #[aliases(cudaHostUnregister)]
    fn cuMemHostUnregister(address: u64) -> Result {
        with(|memory| memory.unpin(address, false).map(drop).ok_or(Error::NotRegistered))
    }

    #[aliases(cudaHostGetDevicePointer)]
    fn cuMemHostGetDevicePointer_v2(on_device: Out<u64>, address: u64) -> Result {
        with(|memory| require(memory.find_pinned(address).is_some())).and_then(|()| on_device.set(address))
    }
);
