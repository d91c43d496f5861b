//! Copies and fills. An address says by itself whose memory it is.

use std::ffi::c_int;

use az::{Az, WrappingAs};

use crate::context::Context;
use crate::device::Device;
use crate::status::{Result, require};
use crate::{memory, shim};

struct Location {
    /// The CPU reaches the range at this address.
    pointer: *mut u8,
    /// This is `None` for host memory.
    device: Option<Device>,
}

fn locate(address: u64, length: u64) -> Result<Location> {
    memory::with(|memory| {
        if memory.arena.contains(address) {
            let device = memory.find_range(address, length)?.pages.device;
            Ok(Location { pointer: memory.arena.window(address) as *mut u8, device })
        } else {
            require(address != 0)?;
            Ok(Location { pointer: address as *mut u8, device: None })
        }
    })
}

fn copy(to: u64, from: u64, length: u64) -> Result {
    Context::current()?;
    if length > 0 {
        let (to, from) = (locate(to, length)?, locate(from, length)?);
        // SAFETY: a range in the arena is mapped, and the caller vouches for one of its own.
        unsafe { to.pointer.copy_from(from.pointer, length.az()) };
        if to.device.zip(from.device).is_some_and(|(target, source)| target != source) {
            shim::count_nvlink(length);
        }
    }
    Ok(())
}

fn fill<T: Copy>(to: u64, value: T, count: u64) -> Result {
    Context::current()?;
    let length = count.saturating_mul(size_of::<T>() as u64);
    if length > 0 {
        require(to.is_multiple_of(size_of::<T>() as u64))?;
        memory::with(|memory| require(memory.arena.contains(to) || memory.find_pinned(to).is_some()))?;
        let start = locate(to, length)?.pointer.cast::<T>();
        // SAFETY: as for a copy, and it is aligned.
        unsafe { std::slice::from_raw_parts_mut(start, count.az()) }.fill(value);
    }
    Ok(())
}

api!(
    #[aliases(
        cuMemcpyAsync,
        cuMemcpyHtoD_v2,
        cuMemcpyHtoDAsync_v2,
        cuMemcpyDtoH_v2,
        cuMemcpyDtoHAsync_v2,
        cuMemcpyDtoD_v2,
        cuMemcpyDtoDAsync_v2,
        cudaMemcpy,
        cudaMemcpy_ptds,
        cudaMemcpyAsync,
        cudaMemcpyAsync_ptsz
    )]
    fn cuMemcpy(to: u64, from: u64, length: u64) -> Result {
        copy(to, from, length)
    }

    #[aliases(cuMemcpyPeerAsync, cudaMemcpyPeer, cudaMemcpyPeerAsync)]
    fn cuMemcpyPeer(to: u64, _target: usize, from: u64, _source: usize, length: u64) -> Result {
        copy(to, from, length)
    }

    #[aliases(cuMemsetD8Async, cudaMemset, cudaMemsetAsync)]
    fn cuMemsetD8_v2(to: u64, value: c_int, count: u64) -> Result {
        fill(to, value.wrapping_as::<u8>(), count)
    }

    #[aliases(cuMemsetD16Async)]
    fn cuMemsetD16_v2(to: u64, value: u16, count: u64) -> Result {
        fill(to, value, count)
    }

    #[aliases(cuMemsetD32Async)]
    fn cuMemsetD32_v2(to: u64, value: u32, count: u64) -> Result {
        fill(to, value, count)
    }
);
