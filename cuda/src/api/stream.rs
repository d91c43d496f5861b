//! The calls that make streams and wait for them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ops::RangeInclusive;
use std::sync::Mutex;

use softefa_os::sync::locked;

use super::kernel::check_launches;
use super::{In, Out};
use crate::abi::{
    CU_STREAM_CAPTURE_STATUS_NONE, CU_STREAM_LEGACY, CU_STREAM_NON_BLOCKING, CU_STREAM_PER_THREAD, SUCCESS,
};
use crate::call;
use crate::context::Context;
use crate::status::{Error, Result, require};
use crate::stream::{self, Kind, Stream};

/// A lower number is a higher priority.
const PRIORITIES: RangeInclusive<c_int> = -5..=0;

/// A `CUstream`. The handles up to [`CU_STREAM_PER_THREAD`] name the default streams.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct StreamHandle(usize);

struct Streams {
    last: usize,
    /// Each stream comes with its priority.
    by_handle: BTreeMap<StreamHandle, (Stream, c_int)>,
}

static STREAMS: Mutex<Streams> =
    Mutex::new(Streams { last: CU_STREAM_PER_THREAD, by_handle: BTreeMap::new() });

impl StreamHandle {
    pub const DEFAULT: Self = Self(0);

    fn create(flags: c_uint, priority: c_int) -> Result<Self> {
        let context = Context::current()?;
        require(flags & !CU_STREAM_NON_BLOCKING == 0)?;
        let Streams { last, by_handle } = &mut *locked(&STREAMS);
        *last += 1;
        let kind = if flags == 0 { Kind::Blocking(*last) } else { Kind::NonBlocking(*last) };
        by_handle.insert(
            Self(*last),
            (Stream { context, kind }, priority.clamp(*PRIORITIES.start(), *PRIORITIES.end())),
        );
        Ok(Self(*last))
    }

    fn with_priority(self) -> Result<(Stream, c_int)> {
        crate::device::initialized()?;
        let kind = match self.0 {
            CU_STREAM_LEGACY => Kind::Legacy,
            0 if !call::has_per_thread_stream() => Kind::Legacy,
            // SAFETY: every thread has an id.
            0 | CU_STREAM_PER_THREAD => Kind::PerThread(unsafe { libc::pthread_self() }),
            _ => return locked(&STREAMS).by_handle.get(&self).copied().ok_or(Error::InvalidHandle),
        };
        Ok((Stream { context: Context::current()?, kind }, 0))
    }

    pub fn get(self) -> Result<Stream> {
        self.with_priority().map(|(stream, _)| stream)
    }
}

type Callback = extern "C" fn(StreamHandle, c_int, *mut c_void);

api!(
    #[aliases(cudaStreamCreateWithFlags)]
    fn cuStreamCreate(stream: Out<StreamHandle>, flags: c_uint) -> Result {
        stream.set_with(|| StreamHandle::create(flags, 0))
    }

    fn cudaStreamCreate(stream: Out<StreamHandle>) -> Result {
        stream.set_with(|| StreamHandle::create(0, 0))
    }

    #[aliases(cudaStreamCreateWithPriority)]
    fn cuStreamCreateWithPriority(stream: Out<StreamHandle>, flags: c_uint, priority: c_int) -> Result {
        stream.set_with(|| StreamHandle::create(flags, priority))
    }

    /// The work that is queued on the stream stays queued.
    #[aliases(cudaStreamDestroy)]
    fn cuStreamDestroy_v2(stream: StreamHandle) -> Result {
        locked(&STREAMS).by_handle.remove(&stream).map(drop).ok_or(Error::InvalidHandle)
    }

    #[aliases(
        cuStreamQuery,
        cudaStreamSynchronize,
        cudaStreamQuery,
        cuStreamSynchronize_ptsz,
        cuStreamQuery_ptsz,
        cudaStreamSynchronize_ptsz,
        cudaStreamQuery_ptsz
    )]
    fn cuStreamSynchronize(stream: StreamHandle) -> Result {
        check_launches().and_then(|()| stream::finish(stream.get()?))
    }

    /// A program may wait for the function without calling CUDA again, so it runs at once.
    #[aliases(cudaLaunchHostFunc, cuLaunchHostFunc_ptsz, cudaLaunchHostFunc_ptsz)]
    fn cuLaunchHostFunc(
        stream: StreamHandle,
        function: Option<extern "C" fn(*mut c_void)>,
        argument: *mut c_void,
    ) -> Result {
        stream::finish(stream.get()?)?;
        function.ok_or(Error::InvalidValue).map(|function| function(argument))
    }

    #[aliases(cudaStreamAddCallback, cuStreamAddCallback_ptsz, cudaStreamAddCallback_ptsz)]
    fn cuStreamAddCallback(
        stream: StreamHandle,
        function: Option<Callback>,
        argument: *mut c_void,
    ) -> Result {
        stream::finish(stream.get()?)?;
        function.ok_or(Error::InvalidValue).map(|function| function(stream, SUCCESS, argument))
    }

    #[aliases(cudaDeviceGetStreamPriorityRange)]
    fn cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Result {
        least.set_optional(*PRIORITIES.end());
        greatest.set_optional(*PRIORITIES.start());
        Ok(())
    }

    #[aliases(cudaStreamGetPriority, cuStreamGetPriority_ptsz, cudaStreamGetPriority_ptsz)]
    fn cuStreamGetPriority(stream: StreamHandle, priority: Out<c_int>) -> Result {
        priority.set(stream.with_priority()?.1)
    }

    #[aliases(cudaStreamGetFlags, cuStreamGetFlags_ptsz, cudaStreamGetFlags_ptsz)]
    fn cuStreamGetFlags(stream: StreamHandle, flags: Out<c_uint>) -> Result {
        flags.set(if matches!(stream.get()?.kind, Kind::NonBlocking(_)) { CU_STREAM_NON_BLOCKING } else { 0 })
    }

    #[aliases(cudaStreamGetId, cuStreamGetId_ptsz, cudaStreamGetId_ptsz)]
    fn cuStreamGetId(stream: StreamHandle, id: Out<usize>) -> Result {
        stream.get().and_then(|_| id.set(stream.0))
    }

    #[aliases(cuStreamGetCtx_ptsz)]
    fn cuStreamGetCtx(stream: StreamHandle, context: Out<Context>) -> Result {
        context.set(stream.get()?.context)
    }

    #[aliases(cuStreamGetCtx_v2_ptsz)]
    fn cuStreamGetCtx_v2(stream: StreamHandle, context: Out<Context>, green_context: Out<usize>) -> Result {
        green_context.set_optional(0);
        context.set(stream.get()?.context)
    }

    #[aliases(cudaStreamGetDevice, cuStreamGetDevice_ptsz, cudaStreamGetDevice_ptsz)]
    fn cuStreamGetDevice(stream: StreamHandle, device: Out<c_int>) -> Result {
        device.set(stream.get()?.context.device().ordinal()?)
    }

    /// The other results of these functions have a meaning only during a capture.
    #[aliases(
        cuStreamGetCaptureInfo,
        cuStreamGetCaptureInfo_v2,
        cuStreamGetCaptureInfo_v3,
        cudaStreamIsCapturing,
        cudaStreamGetCaptureInfo,
        cudaStreamGetCaptureInfo_v2,
        cudaStreamGetCaptureInfo_v3,
        cuStreamIsCapturing_ptsz,
        cuStreamGetCaptureInfo_ptsz,
        cuStreamGetCaptureInfo_v2_ptsz,
        cuStreamGetCaptureInfo_v3_ptsz,
        cudaStreamIsCapturing_ptsz,
        cudaStreamGetCaptureInfo_ptsz,
        cudaStreamGetCaptureInfo_v2_ptsz,
        cudaStreamGetCaptureInfo_v3_ptsz
    )]
    fn cuStreamIsCapturing(stream: StreamHandle, status: Out<c_int>) -> Result {
        stream.get().and_then(|_| status.set(CU_STREAM_CAPTURE_STATUS_NONE))
    }

    /// There is no capture, so the mode that a caller gets back is the one that it gave.
    #[aliases(cudaThreadExchangeStreamCaptureMode)]
    fn cuThreadExchangeStreamCaptureMode(mode: In<c_uint>) -> Result {
        mode.get(0).map(drop)
    }
);
