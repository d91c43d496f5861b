//! The node's GPUs, and which of them CUDA sees.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use az::Az;
use softefa_device_model::profile::PciAddress;
use softefa_fabric::gpus::NodeGpus;
use softefa_os::stderr::say;

use crate::status::{Error, Result};

static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);

pub fn node() -> Result<&'static NodeGpus> {
    static GPUS: OnceLock<Option<NodeGpus>> = OnceLock::new();
    let find = || {
        NodeGpus::current().inspect_err(|error| say(format_args!("this process has no GPU: {error}"))).ok()
    };
    GPUS.get_or_init(find).as_ref().ok_or(Error::NoDevice)
}

/// Returns the position on the node of each GPU that CUDA sees, by its ordinal.
fn visible() -> Result<&'static [usize]> {
    static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();
    let node = node()?;
    Ok(VISIBLE.get_or_init(|| match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list.split(',').map_while(|word| node.find(word)).collect(),
        Err(_) => (0..node.addresses.len()).collect(),
    }))
}

/// Calls `prepare` once it is clear that there is a GPU, unless an earlier call has succeeded.
pub fn initialize(prepare: impl FnOnce(&NodeGpus) -> Result) -> Result {
    if !IS_INITIALIZED.load(Acquire) {
        visible()?.first().ok_or(Error::NoDevice)?;
        prepare(node()?)?;
        IS_INITIALIZED.store(true, Release);
    }
    Ok(())
}

/// Returns the visible GPUs, of which there is at least one, once `cuInit` has succeeded.
pub fn initialized() -> Result<&'static [usize]> {
    if IS_INITIALIZED.load(Acquire) { visible() } else { Err(Error::NotInitialized) }
}

/// A GPU, by its position on the node. `CUDA_VISIBLE_DEVICES` may give it another ordinal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub usize);

impl Device {
    pub fn of(ordinal: c_int) -> Result<Self> {
        let visible = initialized()?;
        let position = usize::try_from(ordinal).ok().and_then(|index| visible.get(index));
        position.copied().map(Self).ok_or(Error::InvalidDevice)
    }

    pub fn ordinal(self) -> Result<c_int> {
        initialized()?.iter().position(|&it| it == self.0).map(Az::az).ok_or(Error::InvalidDevice)
    }

    pub fn address(self) -> Result<PciAddress> {
        Ok(node()?.addresses[self.0])
    }
}
