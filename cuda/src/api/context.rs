//! The calls that create and choose contexts.

use std::ffi::{c_int, c_uint};

use super::Out;
use super::kernel::check_launches;
use crate::context::{self, Context, create, destroy, disable_peer, enable_peer, on_top, pop};
use crate::device::{self, Device};
use crate::status::{Error, Result};
use crate::{memory, stream};

/// This is what `cuCtxGetApiVersion` gives for a context that any recent CUDA has made.
const API_VERSION: c_uint = 3020;

fn reset(context: Context) -> Result {
    stream::finish_all()?;
    context::disable_all_peers(context);
    memory::with(|memory| memory.free_all_of(context))
}

fn or_current(context: Context) -> Result<Context> {
    if context == Context::NONE { Context::current() } else { context.checked() }
}

api!(
    fn cuCtxCreate_v2(context: Out<Context>, _flags: c_uint, device: c_int) -> Result {
        context.set_with(|| create(device))
    }

    fn cuCtxCreate_v3(
        context: Out<Context>,
        _affinities: usize,
        _count: c_int,
        _flags: c_uint,
        device: c_int,
    ) -> Result {
        context.set_with(|| create(device))
    }

    fn cuCtxCreate_v4(context: Out<Context>, _parameters: usize, _flags: c_uint, device: c_int) -> Result {
        context.set_with(|| create(device))
    }

    #[aliases(cuCtxDestroy_v2)]
    fn cuCtxDestroy(context: Context) -> Result {
        destroy(context).and_then(|()| reset(context))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Context>, device: c_int) -> Result {
        context.set_with(|| Device::of(device).map(context::retain_primary))
    }

    #[aliases(cuDevicePrimaryCtxRelease_v2)]
    fn cuDevicePrimaryCtxRelease(device: c_int) -> Result {
        let device = Device::of(device)?;
        if context::release_primary(device)? { reset(Context::primary(device)) } else { Ok(()) }
    }

    #[aliases(cuDevicePrimaryCtxReset_v2)]
    fn cuDevicePrimaryCtxReset(device: c_int) -> Result {
        reset(Context::primary(Device::of(device)?))
    }

    #[aliases(cuDevicePrimaryCtxSetFlags_v2)]
    fn cuDevicePrimaryCtxSetFlags(device: c_int, flags: c_uint) -> Result {
        Device::of(device).map(|it| Context::primary(it).set_flags(flags))
    }

    #[aliases(cudaSetDeviceFlags)]
    fn cuCtxSetFlags(flags: c_uint) -> Result {
        Context::current().map(|it| it.set_flags(flags))
    }

    #[aliases(cudaGetDeviceFlags)]
    fn cuCtxGetFlags(flags: Out<c_uint>) -> Result {
        flags.set(Context::current()?.flags())
    }

    fn cuCtxGetId(context: Context, id: Out<u64>) -> Result {
        id.set(or_current(context)?.id())
    }

    fn cuCtxGetApiVersion(context: Context, version: Out<c_uint>) -> Result {
        or_current(context).and_then(|_| version.set(API_VERSION))
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<c_uint>, is_active: Out<c_int>) -> Result {
        let device = Device::of(device)?;
        flags.set(Context::primary(device).flags())?;
        is_active.set(context::is_primary_active(device).into())
    }

    fn cuCtxGetCurrent(context: Out<Context>) -> Result {
        device::initialized()?;
        context.set(on_top())
    }

    fn cuCtxSetCurrent(context: Context) -> Result {
        let new = if context == Context::NONE { None } else { Some(context.checked()?) };
        pop();
        if let Some(new) = new {
            new.push();
        }
        Ok(())
    }

    #[aliases(cuCtxPushCurrent_v2)]
    fn cuCtxPushCurrent(context: Context) -> Result {
        context.checked().map(Context::push)
    }

    #[aliases(cuCtxPopCurrent_v2)]
    fn cuCtxPopCurrent(context: Out<Context>) -> Result {
        context.set_optional(pop().ok_or(Error::InvalidContext)?);
        Ok(())
    }

    /// Unlike most of the runtime, this makes no context.
    fn cudaGetDevice(device: Out<c_int>) -> Result {
        device.set(if on_top() == Context::NONE { 0 } else { Context::current()?.device().ordinal()? })
    }

    fn cuCtxGetDevice(device: Out<c_int>) -> Result {
        device.set(Context::current()?.device().ordinal()?)
    }

    fn cuCtxGetDevice_v2(device: Out<c_int>, context: Context) -> Result {
        device.set(or_current(context)?.device().ordinal()?)
    }

    fn cudaSetDevice(device: c_int) -> Result {
        let context = Context::of_runtime(Device::of(device)?);
        pop();
        context.push();
        Ok(())
    }

    fn cudaDeviceReset() -> Result {
        reset(Context::current()?)
    }

    #[aliases(cudaDeviceSynchronize, cudaThreadSynchronize)]
    fn cuCtxSynchronize() -> Result {
        check_launches().and_then(|()| stream::finish_context(Context::current()?))
    }

    fn cuCtxSynchronize_v2(context: Context) -> Result {
        stream::finish_context(or_current(context)?)
    }

    /// A card's writes are visible as soon as they have landed, and there is no profiler to start.
    #[aliases(
        cudaDeviceFlushGPUDirectRDMAWrites,
        cuProfilerStart,
        cuProfilerStop,
        cudaProfilerStart,
        cudaProfilerStop
    )]
    fn cuFlushGPUDirectRDMAWrites() -> Result {
        Context::current().map(drop)
    }

    fn cuCtxEnablePeerAccess(peer: Context, flags: c_uint) -> Result {
        enable_peer(peer, flags)
    }

    fn cudaDeviceEnablePeerAccess(peer: c_int, flags: c_uint) -> Result {
        enable_peer(Context::of_runtime(Device::of(peer)?), flags)
    }

    fn cuCtxDisablePeerAccess(peer: Context) -> Result {
        disable_peer(peer)
    }

    fn cudaDeviceDisablePeerAccess(peer: c_int) -> Result {
        disable_peer(Context::primary(Device::of(peer)?))
    }
);
