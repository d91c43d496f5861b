//! The calls that allocate, free and pin memory.

use std::ffi::c_uint;

use az::Az;
use softefa_fabric::gpus::Region;

use super::Out;

use crate::context::Context;
use crate::memory::{Origin, with};
use crate::pages::Uses;
use crate::pinned::Owner;
use crate::status::{Error, Result, require, require_or};
use crate::{device, stream};

fn allocate(length: u64) -> Result<u64> {
    let context = Context::current()?;
    with(|memory| {
        let pages =
            memory.pages.allocate(Some(context.device()), length, Uses { rdma: true, sharing: false })?;
        memory.map_anywhere(length, pages, Origin::Allocated(context))
    })
}

api!(
    #[aliases(cuMemAllocAsync, cuMemAllocAsync_ptsz)]
    fn cuMemAlloc_v2(address: Out<u64>, length: u64) -> Result {
        address.set_with(|| allocate(length))
    }

    #[aliases(cudaMallocAsync, cudaMallocAsync_ptsz)]
    fn cudaMalloc(address: Out<u64>, length: u64) -> Result {
        address.set_with(|| if length == 0 { Ok(0) } else { allocate(length) })
    }

    #[aliases(cuMemFreeAsync, cudaFree, cudaFreeAsync, cuMemFreeAsync_ptsz, cudaFreeAsync_ptsz)]
    fn cuMemFree_v2(address: u64) -> Result {
        // Programs free nothing in order to get the runtime's context.
        let _ = Context::current();
        if address == 0 {
            return Ok(());
        }
        stream::finish_all()?;
        with(|memory| {
            require(matches!(memory.find(address)?.origin, Origin::Allocated(_)))?;
            memory.unmap(address)
        })
    }

    #[aliases(cudaMemGetInfo)]
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Result {
        let device = Context::current()?.device();
        let used = with(|memory| Ok(memory.pages.file.bytes_in_use(Region::Gpu(device.0))?))?;
        let capacity = device::node()?.memory();
        free.set_optional(capacity.saturating_sub(used));
        total.set_optional(capacity);
        Ok(())
    }

    #[aliases(cuMemHostAlloc, cudaMallocHost, cudaHostAlloc)]
    fn cuMemAllocHost_v2(address: Out<u64>, length: u64) -> Result {
        address.set_with(|| {
            let context = Context::current()?;
            // SAFETY: it only allocates.
            let start = unsafe { libc::memalign(softefa_os::page::page_size().az(), length.az()) } as u64;
            require_or(start != 0, Error::OutOfMemory)?;
            with(|memory| memory.pinned.insert(start, length.max(1), context, Owner::Cuda)).map(|()| start)
        })
    }

    #[aliases(cudaFreeHost)]
    fn cuMemFreeHost(address: u64) -> Result {
        stream::finish_all()?;
        with(|memory| require(address == 0 || memory.pinned.remove(address, Owner::Cuda)))?;
        // SAFETY: it is null, or was allocated above and has just been forgotten.
        unsafe { libc::free(address as _) };
        Ok(())
    }

    #[aliases(cudaHostRegister)]
    fn cuMemHostRegister_v2(address: u64, length: u64, _flags: c_uint) -> Result {
        let context = Context::current()?;
        with(|memory| {
            require(!memory.arena.contains(address))?;
            memory.pinned.insert(address, length, context, Owner::Program)
        })
    }

    #[aliases(cudaHostUnregister)]
    fn cuMemHostUnregister(address: u64) -> Result {
        stream::finish_all()?;
        with(|memory| require_or(memory.pinned.remove(address, Owner::Program), Error::NotRegistered))
    }

    #[aliases(cudaHostGetDevicePointer)]
    fn cuMemHostGetDevicePointer_v2(on_device: Out<u64>, address: u64) -> Result {
        with(|memory| require(memory.pinned.find(address).is_some())).and_then(|()| on_device.set(address))
    }
);
