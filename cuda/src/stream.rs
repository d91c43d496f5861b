//! Streams and events, which never have work outstanding, and the kernels that cannot be launched.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;
use std::time::Instant;

use softefa_os::sync::locked;

use crate::api::Out;
use crate::context::Context;
use crate::shim;
use crate::status::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Object {
    Stream,
    /// With the time at which it was recorded.
    Event(Option<Instant>),
}

/// The handles up to this one name the default streams.
const LAST_DEFAULT: usize = 2;
/// With the last handle that was given.
static OBJECTS: Mutex<(usize, BTreeMap<usize, Object>)> = Mutex::new((LAST_DEFAULT, BTreeMap::new()));

fn create(object: Object) -> Result<usize> {
    Context::current()?;
    let (last, objects) = &mut *locked(&OBJECTS);
    *last += 1;
    objects.insert(*last, object);
    Ok(*last)
}

fn check_stream(handle: usize) -> Result {
    let is_valid = handle <= LAST_DEFAULT || locked(&OBJECTS).1.get(&handle) == Some(&Object::Stream);
    is_valid.then_some(()).ok_or(Error::InvalidHandle)
}

fn time_of(event: usize) -> Result<Option<Instant>> {
    if let Some(Object::Event(time)) = locked(&OBJECTS).1.get(&event) {
        Ok(*time)
    } else {
        Err(Error::InvalidHandle)
    }
}

api! {
    fn [cuStreamCreate, cuStreamCreateWithPriority, cudaStreamCreate, cudaStreamCreateWithFlags, cudaStreamCreateWithPriority](stream: Out<usize>) {
        stream.set_with(|| create(Object::Stream))
    }
    fn [cuEventCreate, cudaEventCreate, cudaEventCreateWithFlags](event: Out<usize>) {
        event.set_with(|| create(Object::Event(None)))
    }
    fn [cuStreamDestroy_v2, cudaStreamDestroy, cuEventDestroy_v2, cudaEventDestroy](handle: usize) {
        locked(&OBJECTS).1.remove(&handle).map(drop).ok_or(Error::InvalidHandle)
    }
    fn [cuStreamSynchronize, cuStreamQuery, cudaStreamSynchronize, cudaStreamSynchronize_ptsz, cudaStreamQuery](stream: usize) {
        check_stream(stream)
    }
    fn [cuStreamWaitEvent, cudaStreamWaitEvent](stream: usize, event: usize) {
        time_of(event).and(check_stream(stream))
    }
    fn [cuEventRecord, cuEventRecordWithFlags, cudaEventRecord, cudaEventRecordWithFlags](event: usize, stream: usize) {
        time_of(event).and(check_stream(stream))?;
        locked(&OBJECTS).1.insert(event, Object::Event(Some(Instant::now())));
        Ok(())
    }
    fn [cuEventSynchronize, cuEventQuery, cudaEventSynchronize, cudaEventQuery](event: usize) {
        time_of(event).map(drop)
    }
    fn [cuEventElapsedTime, cuEventElapsedTime_v2, cudaEventElapsedTime](milliseconds: Out<f32>, start: usize, end: usize) {
        let (start, end) = time_of(start)?.zip(time_of(end)?).ok_or(Error::InvalidHandle)?;
        milliseconds.set(1000.0 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }
    fn [cuLaunchHostFunc, cudaLaunchHostFunc](stream: usize, function: Option<extern "C" fn(*mut c_void)>, argument: *mut c_void) {
        check_stream(stream).and(function.ok_or(Error::InvalidValue)).map(|function| function(argument))
    }
    fn [
        cuLaunchKernel, cuLaunchKernelEx, cuLaunchCooperativeKernel, cuModuleLoad, cuModuleLoadData, cuModuleLoadDataEx,
        cuLibraryLoadData, cudaLaunchKernel, cudaLaunchKernel_ptsz, cudaLaunchKernelExC, cudaLaunchCooperativeKernel
    ]() {
        shim::report_unsupported(c"a kernel was to be loaded or launched");
        Err(Error::NotSupported)
    }
    fn [cuMemAllocManaged, cudaMallocManaged]() {
        shim::report_unsupported(c"managed memory was asked for");
        Err(Error::NotSupported)
    }
    fn [cuGetExportTable]() {
        shim::report_unsupported(c"NVIDIA's own libcudart, perhaps linked statically, asked for the driver's private interface");
        Err(Error::NotSupported)
    }
    // What nvcc emits around each kernel. Nothing looks at the handle of a binary, so it may be null.
    fn [
        __cudaRegisterFatBinary, __cudaRegisterFatBinaryEnd, __cudaUnregisterFatBinary, __cudaRegisterFunction,
        __cudaRegisterVar, __cudaPushCallConfiguration, __cudaPopCallConfiguration
    ]() {
        Ok(())
    }
}
