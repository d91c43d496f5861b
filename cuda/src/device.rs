//! The node's GPUs, and which of them CUDA sees.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use az::Az;
use softefa_device_model::profile::PciAddress;
use softefa_fabric::control::Client;
use softefa_fabric::gpus::NodeGpus;
use softefa_fabric::topology::NodeName;
use softefa_os::stderr::say;

use crate::shim;
use crate::status::{Error, Result, require_or};

static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// Says why, and returns `None`, if there is no answer.
pub fn ask_hub<T>(
    ask: impl Fn(&mut Client, &NodeName) -> std::result::Result<T, Box<dyn std::error::Error>>,
) -> Option<T> {
    let mut answer = Err("it is not under `softefa run`".into());
    if let Ok(shim) = shim::get() {
        shim.with_node(&mut |fabric, node| {
            answer = Client::connect(fabric).map_err(Into::into).and_then(|mut hub| ask(&mut hub, node))
        });
    }
    answer.inspect_err(|error| say(format_args!("this process has no GPU: {error}"))).ok()
}

pub fn node() -> Result<&'static NodeGpus> {
    static GPUS: OnceLock<Option<NodeGpus>> = OnceLock::new();
    let find = || ask_hub(NodeGpus::of);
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
    check_not_forked()?;
    if !IS_INITIALIZED.load(Acquire) {
        visible()?.first().ok_or(Error::NoDevice)?;
        prepare(node()?)?;
        IS_INITIALIZED.store(true, Release);
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
    }
    Ok(())
}

extern "C" fn after_fork_in_child() {
    IS_FORKED.store(true, Release);
    IS_INITIALIZED.store(false, Release);
}

/// As with NVIDIA's driver, a child cannot use CUDA if its parent had initialized it.
pub fn check_not_forked() -> Result {
    require_or(!IS_FORKED.load(Acquire), Error::NotInitialized)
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
