//! Contexts: which device a thread's calls mean.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::sync::Mutex;

use softefa_os::sync::locked;

use crate::api::Out;
use crate::device::{self, Device};
use crate::memory;
use crate::status::{Error, Result, require};

/// A serial number, which is 1 for a primary context, above the device. Zero is none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Context(usize);

struct Contexts {
    last_serial: usize,
    created: BTreeSet<Context>,
    /// From a context to the peer that it may reach.
    peers: BTreeSet<[Context; 2]>,
}

static CONTEXTS: Mutex<Contexts> =
    Mutex::new(Contexts { last_serial: 1, created: BTreeSet::new(), peers: BTreeSet::new() });

thread_local! {
    static STACK: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
}

impl Context {
    pub const NONE: Self = Self(0);

    pub fn primary(device: Device) -> Self {
        Self(1 << 8 | device.0)
    }

    pub fn current() -> Result<Self> {
        Device::of(0)?;
        on_top().checked()
    }

    pub fn device(self) -> Device {
        Device(self.0 & 0xff)
    }

    pub fn checked(self) -> Result<Self> {
        let is_primary = self.0 >> 8 == 1 && self.device().ordinal().is_ok();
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
    let (device, mut contexts) = (Device::of(ordinal)?, locked(&CONTEXTS));
    contexts.last_serial += 1;
    let context = Context(contexts.last_serial << 8 | device.0);
    contexts.created.insert(context);
    context.push();
    Ok(context)
}

fn enable_peer(peer: Context, flags: c_uint) -> Result {
    let pair = [Context::current()?, peer.checked()?];
    require(flags == 0)?;
    if pair[0].device() == peer.device() {
        return Err(Error::InvalidDevice);
    }
    locked(&CONTEXTS).peers.insert(pair).then_some(()).ok_or(Error::PeerAlreadyEnabled)
}

fn disable_peer(peer: Context) -> Result {
    let pair = [Context::current()?, peer];
    locked(&CONTEXTS).peers.remove(&pair).then_some(()).ok_or(Error::PeerNotEnabled)
}

api! {
    fn [cuCtxCreate_v2](context: Out<Context>, _flags: c_uint, device: c_int) {
        context.set_with(|| create(device))
    }
    fn [cuCtxCreate_v3](context: Out<Context>, _affinities: usize, _count: c_int, _flags: c_uint, device: c_int) {
        context.set_with(|| create(device))
    }
    fn [cuCtxCreate_v4](context: Out<Context>, _parameters: usize, _flags: c_uint, device: c_int) {
        context.set_with(|| create(device))
    }
    fn [cuCtxDestroy, cuCtxDestroy_v2](context: Context) {
        locked(&CONTEXTS).created.remove(&context).then_some(()).ok_or(Error::InvalidContext)?;
        (on_top() == context).then(pop);
        memory::with(|memory| memory.free_all_of(context))
    }
    fn [cuDevicePrimaryCtxRetain](context: Out<Context>, device: c_int) {
        context.set(Context::primary(Device::of(device)?))
    }
    fn [cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2](device: c_int) {
        Device::of(device).map(drop)
    }
    fn [cuDevicePrimaryCtxGetState](device: c_int, flags: Out<c_uint>, is_active: Out<c_int>) {
        Device::of(device).and(flags.set(0)).and(is_active.set(1))
    }
    fn [cuCtxGetCurrent](context: Out<Context>) {
        context.set(Device::of(0).map(|_| on_top())?)
    }
    fn [cuCtxSetCurrent](context: Context) {
        let new = Some(context).filter(|&it| it != Context::NONE).map(Context::checked).transpose()?;
        pop();
        new.into_iter().for_each(Context::push);
        Ok(())
    }
    fn [cuCtxPushCurrent, cuCtxPushCurrent_v2](context: Context) {
        context.checked().map(Context::push)
    }
    fn [cuCtxPopCurrent, cuCtxPopCurrent_v2](context: Out<Context>) {
        pop().map(|popped| context.offer(popped)).ok_or(Error::InvalidContext)
    }
    fn [cuCtxGetDevice, cudaGetDevice](device: Out<c_int>) {
        device.set(Context::current()?.device().ordinal()?)
    }
    fn [cuCtxGetDevice_v2](device: Out<c_int>, context: Context) {
        device.set(if context == Context::NONE { Context::current() } else { context.checked() }?.device().ordinal()?)
    }
    fn [cudaSetDevice](device: c_int) {
        Device::of(device).inspect(|_| _ = pop()).map(|device| Context::primary(device).push())
    }
    fn [cudaDeviceReset]() {
        Context::current().and_then(|context| memory::with(|memory| memory.free_all_of(context)))
    }
    fn [cuCtxSynchronize, cudaDeviceSynchronize, cuFlushGPUDirectRDMAWrites, cudaDeviceFlushGPUDirectRDMAWrites]() {
        Context::current().map(drop)
    }
    fn [cuCtxEnablePeerAccess](peer: Context, flags: c_uint) {
        enable_peer(peer, flags)
    }
    fn [cudaDeviceEnablePeerAccess](peer: c_int, flags: c_uint) {
        enable_peer(Context::primary(Device::of(peer)?), flags)
    }
    fn [cuCtxDisablePeerAccess](peer: Context) {
        disable_peer(peer)
    }
    fn [cudaDeviceDisablePeerAccess](peer: c_int) {
        disable_peer(Context::primary(Device::of(peer)?))
    }
}
