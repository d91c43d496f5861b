//! The calls that create and choose contexts.

use std::ffi::{c_int, c_uint};

use super::Out;
use crate::context::{Context, create, destroy, disable_peer, enable_peer, on_top, pop};
use crate::device::{self, Device};
use crate::memory;
use crate::status::{Error, Result};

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
        destroy(context)?;
        memory::with(|memory| memory.free_all_of(context))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Context>, device: c_int) -> Result {
        context.set(Context::primary(Device::of(device)?))
    }

    #[aliases(cuDevicePrimaryCtxRelease_v2)]
    fn cuDevicePrimaryCtxRelease(device: c_int) -> Result {
        Device::of(device).map(drop)
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<c_uint>, is_active: Out<c_int>) -> Result {
        Device::of(device).and(flags.set(0)).and(is_active.set(1))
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

    #[aliases(cudaGetDevice)]
    fn cuCtxGetDevice(device: Out<c_int>) -> Result {
        device.set(Context::current()?.device().ordinal()?)
    }

    fn cuCtxGetDevice_v2(device: Out<c_int>, context: Context) -> Result {
        let context = if context == Context::NONE { Context::current()? } else { context.checked()? };
        device.set(context.device().ordinal()?)
    }

    fn cudaSetDevice(device: c_int) -> Result {
        let context = Context::primary(Device::of(device)?);
        pop();
        context.push();
        Ok(())
    }

    fn cudaDeviceReset() -> Result {
        Context::current().and_then(|context| memory::with(|memory| memory.free_all_of(context)))
    }

    #[aliases(cudaDeviceSynchronize, cuFlushGPUDirectRDMAWrites, cudaDeviceFlushGPUDirectRDMAWrites)]
    fn cuCtxSynchronize() -> Result {
        Context::current().map(drop)
    }

    fn cuCtxEnablePeerAccess(peer: Context, flags: c_uint) -> Result {
        enable_peer(peer, flags)
    }

    fn cudaDeviceEnablePeerAccess(peer: c_int, flags: c_uint) -> Result {
        enable_peer(Context::primary(Device::of(peer)?), flags)
    }

    fn cuCtxDisablePeerAccess(peer: Context) -> Result {
        disable_peer(peer)
    }

    fn cudaDeviceDisablePeerAccess(peer: c_int) -> Result {
        disable_peer(Context::primary(Device::of(peer)?))
    }
);
