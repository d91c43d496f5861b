//! Serves the CUDA stand-in, and leads a program that loads NVIDIA's libraries to it.

use std::ffi::CStr;
use std::ops::Range;

use softefa_fabric::gpus::shim::{CopyRanges, ProcessGpus, Route, Shim};
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_verbs::memory::gpu::has_stand_in;
use softefa_verbs::process::gpu;

use crate::ffi::ffi_guard;

/// The start of a file's name comes with the soname of its stand-in, which is loaded already.
const STAND_INS: [(&str, &CStr); 6] = [
    ("libcudart.so.11", c"libcudart.so.11.0"),
    ("libcudart.so.12", c"libcudart.so.12"),
    ("libcudart.so", c"libcudart.so.13"),
    ("libcuda.so", c"libcuda.so.1"),
    ("libnvidia-ml.so", c"libcuda.so.1"),
    ("libgdrapi.so", c"libcuda.so.1"),
];

/// Returns what `dlopen` should load in place of a file with this name.
pub fn stand_in_for(name: &[u8]) -> Option<&'static CStr> {
    let found = STAND_INS.iter().find(|(start, _)| has_stand_in() && name.starts_with(start.as_bytes()));
    found.map(|&(_, soname)| soname)
}

struct Calls;

#[unsafe(export_name = "softefa_gpus")]
static CALLS: &dyn Shim = &Calls;

impl Shim for Calls {
    fn loaded(&self) {
        gpu::loaded();
    }

    fn with_node(&self, use_node: &mut dyn FnMut(&FabricDir, &NodeName)) {
        if let Some((fabric, node)) = ffi_guard(gpu::node) {
            use_node(fabric, node);
        }
    }

    fn attach(&self, gpus: ProcessGpus) -> Option<bool> {
        ffi_guard(|| gpu::attach(gpus))
    }

    fn unmapped(&self, range: Range<u64>) {
        ffi_guard(|| gpu::unmapped(range));
    }

    fn queued(&self, number: u64, copy: &CopyRanges) {
        ffi_guard(|| gpu::queued(number, copy));
    }

    fn dequeued(&self, number: u64) {
        ffi_guard(|| gpu::dequeued(number));
    }

    fn copying(&self, copy: &CopyRanges, route: Route) {
        ffi_guard(|| gpu::copying(copy, route));
    }

    fn overtaking(&self, copy: &CopyRanges) {
        ffi_guard(|| gpu::overtaking(copy));
    }

    fn unsupported(&self, what: &str) {
        ffi_guard(|| gpu::unsupported(what));
    }
}
