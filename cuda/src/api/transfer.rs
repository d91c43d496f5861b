//! The calls that copy and fill.

use std::ffi::{c_int, c_uint};

use super::In;
use super::kernel::check_launches;
use super::stream::StreamHandle;
use crate::status::{Result, require};
use crate::stream;
use crate::transfer::Transfer;

#[derive(Clone, Copy)]
enum When {
    /// The call is synchronous, or its target is a flag that somebody may poll.
    Now(StreamHandle),
    Queued(StreamHandle),
}

const NOW: When = When::Now(StreamHandle::DEFAULT);

fn start(when: When, length: u64, transfer: impl FnOnce() -> Result<Transfer>) -> Result {
    check_launches()?;
    match when {
        When::Now(stream) | When::Queued(stream) if length == 0 => stream.get().map(drop),
        When::Now(stream) => stream::run_now(stream.get()?, transfer()?),
        When::Queued(stream) => stream::submit(stream.get()?, transfer()?),
    }
}

fn copy(when: When, to: u64, from: u64, length: u64) -> Result {
    start(when, length, || Transfer::copy(to, from, length))
}

/// The target and the source each come with their pitch.
fn copy_rows(when: When, to: [u64; 2], from: [u64; 2], width: u64, height: u64) -> Result {
    require(width <= to[1].min(from[1]))?;
    let row = |[start, pitch]: [u64; 2], index: u64| start.wrapping_add(index.wrapping_mul(pitch));
    (0..height).try_for_each(|index| copy(when, row(to, index), row(from, index), width))
}

fn copy_batch(to: In<u64>, from: In<u64>, lengths: In<u64>, count: usize, stream: StreamHandle) -> Result {
    (0..count).try_for_each(|it| copy(When::Queued(stream), to.get(it)?, from.get(it)?, lengths.get(it)?))
}

fn fill<T>(when: When, to: u64, value: impl Into<u64>, count: u64) -> Result {
    start(when, count, || Transfer::fill(to, value.into(), size_of::<T>() as u64, count))
}

api!(
    #[aliases(
        cuMemcpyHtoD_v2,
        cuMemcpyDtoH_v2,
        cuMemcpyDtoD_v2,
        cudaMemcpy,
        cuMemcpy_ptds,
        cuMemcpyHtoD_v2_ptds,
        cuMemcpyDtoH_v2_ptds,
        cuMemcpyDtoD_v2_ptds,
        cudaMemcpy_ptds
    )]
    fn cuMemcpy(to: u64, from: u64, length: u64) -> Result {
        copy(NOW, to, from, length)
    }

    #[aliases(
        cuMemcpyHtoDAsync_v2,
        cuMemcpyDtoHAsync_v2,
        cuMemcpyDtoDAsync_v2,
        cuMemcpyAsync_ptsz,
        cuMemcpyHtoDAsync_v2_ptsz,
        cuMemcpyDtoHAsync_v2_ptsz,
        cuMemcpyDtoDAsync_v2_ptsz
    )]
    fn cuMemcpyAsync(to: u64, from: u64, length: u64, stream: StreamHandle) -> Result {
        copy(When::Queued(stream), to, from, length)
    }

    #[aliases(cudaMemcpyAsync_ptsz)]
    fn cudaMemcpyAsync(to: u64, from: u64, length: u64, _kind: c_int, stream: StreamHandle) -> Result {
        copy(When::Queued(stream), to, from, length)
    }

    #[aliases(cudaMemcpyPeer, cuMemcpyPeer_ptds)]
    fn cuMemcpyPeer(to: u64, _target: usize, from: u64, _source: usize, length: u64) -> Result {
        // This copy waits for the work of both devices too.
        stream::finish_all()?;
        copy(NOW, to, from, length)
    }

    #[aliases(cudaMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz)]
    fn cuMemcpyPeerAsync(
        to: u64,
        _target: usize,
        from: u64,
        _source: usize,
        length: u64,
        stream: StreamHandle,
    ) -> Result {
        copy(When::Queued(stream), to, from, length)
    }

    #[aliases(cudaMemcpy2D_ptds)]
    fn cudaMemcpy2D(to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64) -> Result {
        copy_rows(NOW, [to, to_pitch], [from, from_pitch], width, height)
    }

    #[aliases(cudaMemcpy2DAsync_ptsz)]
    fn cudaMemcpy2DAsync(
        to: u64,
        to_pitch: u64,
        from: u64,
        from_pitch: u64,
        width: u64,
        height: u64,
        _kind: c_int,
        stream: StreamHandle,
    ) -> Result {
        copy_rows(When::Queued(stream), [to, to_pitch], [from, from_pitch], width, height)
    }

    /// CUDA 12 has this form. It takes attributes, and a place for the index of a copy that fails.
    #[aliases(cuMemcpyBatchAsync_ptsz)]
    fn cuMemcpyBatchAsync(
        to: In<u64>,
        from: In<u64>,
        lengths: In<u64>,
        count: usize,
        _attributes: usize,
        _indexes: usize,
        _attribute_count: usize,
        _failed_index: usize,
        stream: StreamHandle,
    ) -> Result {
        copy_batch(to, from, lengths, count, stream)
    }

    #[aliases(cuMemcpyBatchAsync_v2_ptsz, cudaMemcpyBatchAsync)]
    fn cuMemcpyBatchAsync_v2(
        to: In<u64>,
        from: In<u64>,
        lengths: In<u64>,
        count: usize,
        _attributes: usize,
        _indexes: usize,
        _attribute_count: usize,
        stream: StreamHandle,
    ) -> Result {
        copy_batch(to, from, lengths, count, stream)
    }

    /// `runtime.c` calls this.
    fn cudaMemcpyBatchAsync_softefa(
        to: In<u64>,
        from: In<u64>,
        lengths: In<u64>,
        count: usize,
        stream: StreamHandle,
    ) -> Result {
        copy_batch(to, from, lengths, count, stream)
    }

    /// Only the low bytes of a value count, here and below.
    #[aliases(cudaMemset, cuMemsetD8_v2_ptds, cudaMemset_ptds)]
    fn cuMemsetD8_v2(to: u64, value: c_uint, count: u64) -> Result {
        fill::<u8>(NOW, to, value, count)
    }

    #[aliases(cuMemsetD16_v2_ptds)]
    fn cuMemsetD16_v2(to: u64, value: c_uint, count: u64) -> Result {
        fill::<u16>(NOW, to, value, count)
    }

    #[aliases(cuMemsetD32_v2_ptds)]
    fn cuMemsetD32_v2(to: u64, value: c_uint, count: u64) -> Result {
        fill::<u32>(NOW, to, value, count)
    }

    #[aliases(cudaMemsetAsync, cuMemsetD8Async_ptsz, cudaMemsetAsync_ptsz)]
    fn cuMemsetD8Async(to: u64, value: c_uint, count: u64, stream: StreamHandle) -> Result {
        fill::<u8>(When::Queued(stream), to, value, count)
    }

    #[aliases(cuMemsetD16Async_ptsz)]
    fn cuMemsetD16Async(to: u64, value: c_uint, count: u64, stream: StreamHandle) -> Result {
        fill::<u16>(When::Queued(stream), to, value, count)
    }

    #[aliases(cuMemsetD32Async_ptsz)]
    fn cuMemsetD32Async(to: u64, value: c_uint, count: u64, stream: StreamHandle) -> Result {
        fill::<u32>(When::Queued(stream), to, value, count)
    }

    #[aliases(cuStreamWriteValue32_v2, cuStreamWriteValue32_ptsz, cuStreamWriteValue32_v2_ptsz)]
    fn cuStreamWriteValue32(stream: StreamHandle, to: u64, value: u32) -> Result {
        fill::<u32>(When::Now(stream), to, value, 1)
    }

    #[aliases(cuStreamWriteValue64_v2, cuStreamWriteValue64_ptsz, cuStreamWriteValue64_v2_ptsz)]
    fn cuStreamWriteValue64(stream: StreamHandle, to: u64, value: u64) -> Result {
        fill::<u64>(When::Now(stream), to, value, 1)
    }
);
