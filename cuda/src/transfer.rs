//! Copies and fills. An address says by itself whose memory it is.

use std::ffi::c_int;

use crate::context::Context;
use crate::device::Device;
use crate::status::{Result, require};
use crate::{memory, shim};

/// Where the CPU reaches the range, and the GPU that has it.
fn locate(address: u64, length: u64) -> Result<(u64, Option<Device>)> {
    memory::with(|memory| match memory.arena.contains(address) {
        true => Ok((memory.arena.window(address), memory.find_range(address, length)?.pages.device)),
        false => require(address != 0).map(|()| (address, None)),
    })
}

fn copy(to: u64, from: u64, length: u64) -> Result {
    Context::current()?;
    if length > 0 {
        let ((to, target), (from, source)) = (locate(to, length)?, locate(from, length)?);
        // SAFETY: a range in the arena is mapped, and the caller vouches for one of its own.
        unsafe { (to as *mut u8).copy_from(from as *const u8, length as usize) };
        if target.zip(source).is_some_and(|(target, source)| target != source) {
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
        // SAFETY: as for a copy, and it is aligned.
        unsafe { std::slice::from_raw_parts_mut(locate(to, length)?.0 as *mut T, count as usize) }
            .fill(value);
    }
    Ok(())
}

api! {
    fn [
        cuMemcpy, cuMemcpyAsync, cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2,
        cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, cudaMemcpy, cudaMemcpy_ptds, cudaMemcpyAsync, cudaMemcpyAsync_ptsz
    ](to: u64, from: u64, length: u64) {
        copy(to, from, length)
    }
    fn [cuMemcpyPeer, cuMemcpyPeerAsync, cudaMemcpyPeer, cudaMemcpyPeerAsync](to: u64, _target: usize, from: u64, _source: usize, length: u64) {
        copy(to, from, length)
    }
    fn [cuMemsetD8_v2, cuMemsetD8Async, cudaMemset, cudaMemsetAsync](to: u64, value: c_int, count: u64) {
        fill(to, value as u8, count)
    }
    fn [cuMemsetD16_v2, cuMemsetD16Async](to: u64, value: u16, count: u64) {
        fill(to, value, count)
    }
    fn [cuMemsetD32_v2, cuMemsetD32Async](to: u64, value: u32, count: u64) {
        fill(to, value, count)
    }
}
