//! What the stand-in tells the preloaded library, which runs the cards and records findings.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;

use softefa_device_model::profile::Gpu;

fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the name ends in NUL.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Tells the cards where GPU memory is. Returns false if there is no shim, or if it refuses.
pub fn register_arena(start: u64, length: u64, gpu: &Gpu) -> bool {
    // SAFETY: `rdma-core-shim/src/gpu.rs` gives it this signature.
    let function: Option<extern "C" fn(u64, u64, bool, bool) -> bool> =
        unsafe { transmute(find(c"softefa_gpu_arena")) };
    function.is_some_and(|register| register(start, length, gpu.gpudirect, gpu.dmabuf_only))
}

pub fn count_nvlink(bytes: u64) {
    // SAFETY: as above.
    let function: Option<extern "C" fn(u64)> = unsafe { transmute(find(c"softefa_gpu_nvlink")) };
    if let Some(count) = function {
        count(bytes);
    }
}

pub fn report_unsupported(what: &CStr) {
    // SAFETY: as above.
    let function: Option<extern "C" fn(*const c_char)> =
        unsafe { transmute(find(c"softefa_gpu_unsupported")) };
    if let Some(report) = function {
        report(what.as_ptr());
    }
}
