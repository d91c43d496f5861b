//! Streams and events, which never have work outstanding, and the kernels that cannot be launched.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;
use std::time::Instant;

use softefa_os::sync::locked;

use super::Out;
use crate::abi::CU_STREAM_PER_THREAD;
use crate::context::Context;
use crate::shim;
use crate::status::{Error, Result, require_or};

#[derive(Clone, Copy, PartialEq)]
enum Object {
    Stream,
    /// An event has a time once it has been recorded.
    Event(Option<Instant>),
}

struct Objects {
    last_handle: usize,
    by_handle: BTreeMap<usize, Object>,
}

/// The handles up to this one name the default streams.
const LAST_DEFAULT: usize = CU_STREAM_PER_THREAD;

static OBJECTS: Mutex<Objects> =
    Mutex::new(Objects { last_handle: LAST_DEFAULT, by_handle: BTreeMap::new() });

fn create(object: Object) -> Result<usize> {
    Context::current()?;
    let Objects { last_handle, by_handle } = &mut *locked(&OBJECTS);
    *last_handle += 1;
    by_handle.insert(*last_handle, object);
    Ok(*last_handle)
}

fn check_stream(handle: usize) -> Result {
    let is_valid = handle <= LAST_DEFAULT || locked(&OBJECTS).by_handle.get(&handle) == Some(&Object::Stream);
    require_or(is_valid, Error::InvalidHandle)
}

fn time_of(event: usize) -> Result<Option<Instant>> {
    if let Some(Object::Event(time)) = locked(&OBJECTS).by_handle.get(&event) {
        Ok(*time)
    } else {
        Err(Error::InvalidHandle)
    }
}

api!(
    #[aliases(
        cuStreamCreateWithPriority,
        cudaStreamCreate,
        cudaStreamCreateWithFlags,
        cudaStreamCreateWithPriority
    )]
    fn cuStreamCreate(stream: Out<usize>) -> Result {
        stream.set_with(|| create(Object::Stream))
    }

    #[aliases(cudaEventCreate, cudaEventCreateWithFlags)]
    fn cuEventCreate(event: Out<usize>) -> Result {
        event.set_with(|| create(Object::Event(None)))
    }

    #[aliases(cudaStreamDestroy, cuEventDestroy_v2, cudaEventDestroy)]
    fn cuStreamDestroy_v2(handle: usize) -> Result {
        locked(&OBJECTS).by_handle.remove(&handle).map(drop).ok_or(Error::InvalidHandle)
    }

    #[aliases(cuStreamQuery, cudaStreamSynchronize, cudaStreamSynchronize_ptsz, cudaStreamQuery)]
    fn cuStreamSynchronize(stream: usize) -> Result {
        check_stream(stream)
    }

    #[aliases(cudaStreamWaitEvent)]
    fn cuStreamWaitEvent(stream: usize, event: usize) -> Result {
        time_of(event).and(check_stream(stream))
    }

    #[aliases(cuEventRecordWithFlags, cudaEventRecord, cudaEventRecordWithFlags)]
    fn cuEventRecord(event: usize, stream: usize) -> Result {
        time_of(event).and(check_stream(stream))?;
        locked(&OBJECTS).by_handle.insert(event, Object::Event(Some(Instant::now())));
        Ok(())
    }

    #[aliases(cuEventQuery, cudaEventSynchronize, cudaEventQuery)]
    fn cuEventSynchronize(event: usize) -> Result {
        time_of(event).map(drop)
    }

    #[aliases(cuEventElapsedTime_v2, cudaEventElapsedTime)]
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) -> Result {
        let (start, end) = time_of(start)?.zip(time_of(end)?).ok_or(Error::InvalidHandle)?;
        milliseconds.set(1000.0 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }

    #[aliases(cudaLaunchHostFunc)]
    fn cuLaunchHostFunc(
        stream: usize,
        function: Option<extern "C" fn(*mut c_void)>,
        argument: *mut c_void,
    ) -> Result {
        check_stream(stream)?;
        function.ok_or(Error::InvalidValue)?(argument);
        Ok(())
    }

    #[aliases(
        cuLaunchKernelEx,
        cuLaunchCooperativeKernel,
        cuModuleLoad,
        cuModuleLoadData,
        cuModuleLoadDataEx,
        cuLibraryLoadData,
        cudaLaunchKernel,
        cudaLaunchKernel_ptsz,
        cudaLaunchKernelExC,
        cudaLaunchCooperativeKernel
    )]
    fn cuLaunchKernel() -> Result {
        shim::report_unsupported(c"a kernel was to be loaded or launched");
        Err(Error::NotSupported)
    }

    #[aliases(cudaMallocManaged)]
    fn cuMemAllocManaged() -> Result {
        shim::report_unsupported(c"managed memory was asked for");
        Err(Error::NotSupported)
    }

    fn cuGetExportTable() -> Result {
        shim::report_unsupported(
            c"NVIDIA's own libcudart, perhaps linked statically, asked for the driver's private interface",
        );
        Err(Error::NotSupported)
    }

    /// nvcc emits these calls around each kernel. Nothing looks at the handle of a binary, so it may be null.
    #[aliases(
        __cudaRegisterFatBinaryEnd,
        __cudaUnregisterFatBinary,
        __cudaRegisterFunction,
        __cudaRegisterVar,
        __cudaPushCallConfiguration,
        __cudaPopCallConfiguration
    )]
    fn __cudaRegisterFatBinary() -> Result {
        Ok(())
    }
);
