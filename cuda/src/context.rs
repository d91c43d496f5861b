//! Contexts: which device a thread's calls mean.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::sync::Mutex;

use softefa_os::sync::locked;

use crate::api::Out;
use crate::device::{self, Device};
use crate::memory;
use crate::status::{Error, Result, require, require_or};

const DEVICE_BITS: u32 = 8;
const PRIMARY_SERIAL: usize = 1;

/// A `CUcontext`. Its low bits are the position of its device, and the rest are a serial number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Context(usize);

struct Contexts {
    last_serial: usize,
    created: BTreeSet<Context>,
    peers: BTreeSet<PeerAccess>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PeerAccess {
    from: Context,
    to: Context,
}

static CONTEXTS: Mutex<Contexts> =
    Mutex::new(Contexts { last_serial: PRIMARY_SERIAL, created: BTreeSet::new(), peers: BTreeSet::new() });

thread_local! {
    static STACK: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
}

impl Context {
    pub const NONE: Self = Self(0);

    fn new(serial: usize, device: Device) -> Self {
        Self(serial << DEVICE_BITS | device.0)
    }

    pub fn primary(device: Device) -> Self {
        Self::new(PRIMARY_SERIAL, device)
    }

    pub fn current() -> Result<Self> {
        device::initialized()?;
        on_top().checked()
    }

    pub fn device(self) -> Device {
        Device(self.0 & ((1 << DEVICE_BITS) - 1))
    }

    pub fn checked(self) -> Result<Self> {
        let is_primary = self.0 >> DEVICE_BITS == PRIMARY_SERIAL && self.device().ordinal().is_ok();
        if is_primary || locked(&CONTEXTS).created.contains(&self) {
            Ok(self)
        } else {
            Err(Error::InvalidContext)
        }
    }

    fn push(self) {
        // A thread that is ending has no stack left.
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(self));
    }
}

fn on_top() -> Context {
    STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(Context::NONE)
}

fn pop() -> Option<Context> {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok()?
}

pub fn start_runtime() -> Result {
    device::initialize()?;
    if on_top() == Context::NONE {
        Context::primary(Device::of(0)?).push();
    }
    Ok(())
}

fn create(ordinal: c_int) -> Result<Context> {
    let device = Device::of(ordinal)?;
    let mut contexts = locked(&CONTEXTS);
    contexts.last_serial += 1;
    let context = Context::new(contexts.last_serial, device);
    contexts.created.insert(context);
    context.push();
    Ok(context)
}

fn enable_peer(peer: Context, flags: c_uint) -> Result {
    let access = PeerAccess { from: Context::current()?, to: peer.checked()? };
    require(flags == 0)?;
    if access.from.device() == peer.device() {
        return Err(Error::InvalidDevice);
    }
    require_or(locked(&CONTEXTS).peers.insert(access), Error::PeerAlreadyEnabled)
}

fn disable_peer(peer: Context) -> Result {
    let access = PeerAccess { from: Context::current()?, to: peer };
    require_or(locked(&CONTEXTS).peers.remove(&access), Error::PeerNotEnabled)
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
        require_or(locked(&CONTEXTS).created.remove(&context), Error::InvalidContext)?;
        if on_top() == context {
            pop();
        }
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
