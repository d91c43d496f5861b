//! What the stand-in tells the preloaded library, which has the cards and the hub's ear.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;

fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the name ends in NUL.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Says whether the cards now know where GPU memory is.
pub fn announce_arena(start: u64, length: u64, is_reachable: bool) -> bool {
    // SAFETY: `rdma-core-shim/src/gpu.rs` gives it this signature.
    let function: Option<extern "C" fn(u64, u64, bool) -> bool> =
        unsafe { transmute(find(c"softefa_gpu_arena")) };
    function.is_some_and(|announce| announce(start, length, is_reachable))
}

pub fn count_nvlink(bytes: u64) {
    // SAFETY: as above.
    let function: Option<extern "C" fn(u64)> = unsafe { transmute(find(c"softefa_gpu_nvlink")) };
    function.inspect(|count| count(bytes));
}

pub fn report_unsupported(what: &CStr) {
    // SAFETY: as above.
    let function: Option<extern "C" fn(*const c_char)> =
        unsafe { transmute(find(c"softefa_gpu_unsupported")) };
    function.inspect(|report| report(what.as_ptr()));
}
