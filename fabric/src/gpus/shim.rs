//! What the CUDA stand-in asks of the shim, which runs the cards and records findings.
//!
//! One cargo command builds both libraries, so they agree on Rust's ABI. Neither frees what the other
//! allocated.

use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::OwnedFd;

use crate::topology::{FabricDir, NodeName};

/// The shim exports a `&dyn Shim` under this name.
pub const SYMBOL: &CStr = c"softefa_gpus";

pub trait Shim: Sync {
    /// The stand-in says this as it is loaded, in every process.
    fn loaded(&self);

    /// Calls `use_node` with the node that this process is on, if there is one.
    fn with_node(&self, use_node: &mut dyn FnMut(&FabricDir, &NodeName));

    /// Tells the cards of the GPUs. Returns whether `--check` is on, or `None` if there is no fabric.
    fn attach(&self, gpus: ProcessGpus) -> Option<bool>;

    /// These addresses have lost their memory, and so have the MRs that were registered by them.
    fn unmapped(&self, range: Range<u64>);

    /// A copy waits on a stream, until [`Shim::dequeued`] is called with its number.
    fn queued(&self, number: u64, copy: &CopyRanges);

    fn dequeued(&self, number: u64);

    /// A copy into or out of a GPU is being made, whether it has waited or not.
    fn copying(&self, copy: &CopyRanges, route: Route);

    /// A copy is about to be made before those that are still queued.
    fn overtaking(&self, copy: &CopyRanges);

    fn unsupported(&self, what: &str);
}

pub struct ProcessGpus {
    /// All addresses of GPU memory are in this range.
    pub addresses: Range<u64>,
    pub gpudirect: bool,
    pub dmabuf_only: bool,
    /// Makes an [`Export`](super::Export) of a range of whole pages.
    pub export: fn(Range<u64>) -> Result<OwnedFd, Unreachable>,
}

/// Says why a card cannot have a range of GPU addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    NotAllocated,
    NotForRdma,
    OutOfResources,
}

/// The addresses that a copy or a fill uses.
#[derive(Clone)]
pub struct CopyRanges {
    /// This is the function of CUDA that asked for it.
    pub call: &'static str,
    pub target: Range<u64>,
    /// This is empty for a fill, and for a source that has been read already.
    pub source: Range<u64>,
}

#[derive(Clone, Copy)]
pub enum Route {
    BetweenGpus,
    /// It goes between a GPU and the host memory at this address, in either direction.
    Host(u64),
}
