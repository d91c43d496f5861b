//! Contexts: which device a thread's calls mean.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_uint};
use std::sync::Mutex;

use softefa_os::sync::locked;

use crate::call;
use crate::device::{self, Device};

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
    /// A primary context is active while it has references. The runtime holds one.
    primary_references: BTreeMap<Device, u32>,
    used_by_runtime: BTreeSet<Device>,
    flags: BTreeMap<Context, c_uint>,
    peers: BTreeSet<PeerAccess>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PeerAccess {
    from: Context,
    to: Context,
}

static CONTEXTS: Mutex<Contexts> = Mutex::new(Contexts {
    last_serial: PRIMARY_SERIAL,
    created: BTreeSet::new(),
    primary_references: BTreeMap::new(),
    used_by_runtime: BTreeSet::new(),
    flags: BTreeMap::new(),
    peers: BTreeSet::new(),
});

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

    /// The runtime chooses the first GPU if the program has chosen none.
    pub fn current() -> Result<Self> {
        device::initialized()?;
        if on_top() == Self::NONE && call::is_runtime() {
            Self::of_runtime(Device::of(0)?).push();
        }
        on_top().checked()
    }

    pub fn of_runtime(device: Device) -> Self {
        if locked(&CONTEXTS).used_by_runtime.insert(device) {
            retain_primary(device);
        }
        Self::primary(device)
    }

    pub fn id(self) -> u64 {
        self.0 as u64
    }

    pub fn flags(self) -> c_uint {
        locked(&CONTEXTS).flags.get(&self).copied().unwrap_or(0)
    }

    pub fn set_flags(self, flags: c_uint) {
        locked(&CONTEXTS).flags.insert(self, flags);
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

    pub fn push(self) {
        // A thread that is ending has no stack left.
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(self));
    }
}

pub fn on_top() -> Context {
    STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(Context::NONE)
}

pub fn pop() -> Option<Context> {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok()?
}

pub fn retain_primary(device: Device) -> Context {
    *locked(&CONTEXTS).primary_references.entry(device).or_default() += 1;
    Context::primary(device)
}

/// Returns whether that was the last reference.
pub fn release_primary(device: Device) -> Result<bool> {
    let contexts = &mut locked(&CONTEXTS);
    let count = contexts.primary_references.entry(device).or_default();
    *count = count.checked_sub(1).ok_or(Error::InvalidContext)?;
    Ok(*count == 0)
}

pub fn is_primary_active(device: Device) -> bool {
    locked(&CONTEXTS).primary_references.get(&device).is_some_and(|&count| count > 0)
}

pub fn create(ordinal: c_int) -> Result<Context> {
    let device = Device::of(ordinal)?;
    let mut contexts = locked(&CONTEXTS);
    contexts.last_serial += 1;
    let context = Context::new(contexts.last_serial, device);
    contexts.created.insert(context);
    context.push();
    Ok(context)
}

pub fn destroy(context: Context) -> Result {
    require_or(locked(&CONTEXTS).created.remove(&context), Error::InvalidContext)?;
    if on_top() == context {
        pop();
    }
    Ok(())
}

pub fn enable_peer(peer: Context, flags: c_uint) -> Result {
    let access = PeerAccess { from: Context::current()?, to: peer.checked()? };
    require(flags == 0)?;
    if access.from.device() == peer.device() {
        return Err(Error::InvalidDevice);
    }
    require_or(locked(&CONTEXTS).peers.insert(access), Error::PeerAlreadyEnabled)
}

pub fn disable_peer(peer: Context) -> Result {
    let access = PeerAccess { from: Context::current()?, to: peer };
    require_or(locked(&CONTEXTS).peers.remove(&access), Error::PeerNotEnabled)
}

pub fn disable_all_peers(context: Context) {
    locked(&CONTEXTS).peers.retain(|it| it.from != context && it.to != context);
}
