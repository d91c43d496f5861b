//! Exports the functions that the CUDA stand-in calls. They are no interface for anything else.

use std::ffi::c_char;

use softefa_os::stderr::say;
use softefa_verbs::memory::gpu::Arena;
use softefa_verbs::node::Node;
use softefa_verbs::process::gpu;

use crate::ffi::{bytes, ffi_guard};

#[unsafe(no_mangle)]
extern "C" fn softefa_gpu_arena(start: u64, length: u64, is_reachable: bool, needs_dmabuf: bool) -> bool {
    let set = || {
        gpu::set_arena(Node::current()?, Arena { start, length, is_reachable, needs_dmabuf })
            .map_err(say)
            .ok()
    };
    ffi_guard(set).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn softefa_gpu_nvlink(bytes: u64) {
    ffi_guard(|| gpu::count_nvlink(bytes));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softefa_gpu_unsupported(what: *const c_char) {
    // SAFETY: the stand-in passes a C string.
    let what = String::from_utf8_lossy(unsafe { bytes(what) });
    ffi_guard(|| gpu::report_unsupported(&what));
}
