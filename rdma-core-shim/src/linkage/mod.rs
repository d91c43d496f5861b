//! Decides what the shim's own code, `std` included, gets when it calls the C library or the unwinder.
//!
//! - A thread with a pending `pthread_cancel` must not be cancelled within softefa. So the functions that
//!   are cancellation points are replaced by plain system calls.
//! - The shim must load into any dynamic program, and bring no library into it. So what only glibc has is
//!   referred to weakly, and the unwinder is loaded when it is needed.

mod symbols;
mod unwinder;

use std::ffi::{c_int, c_void};

pub use self::unwinder::load as load_unwinder;
use crate::ffi::errno;
use crate::system_calls::system_call;

unsafe extern "C" fn clock_nanosleep(clock: usize, flags: usize, time: usize, left: usize) -> c_int {
    // SAFETY: the arguments are those of the function that this stands in for.
    let result = unsafe { system_call::<{ libc::SYS_clock_nanosleep }>(clock, flags, time, left, 0) };
    if result == 0 { 0 } else { errno() }
}

/// glibc's own is a static function with a strong reference to this one, which is from the Linux Standard Base.
unsafe extern "C" fn pthread_atfork(prepare: usize, parent: usize, child: usize) -> c_int {
    unsafe extern "C" {
        fn __register_atfork(prepare: usize, parent: usize, child: usize, library: *mut c_void) -> c_int;
    }
    // SAFETY: the handlers are the caller's own, and this library is never unloaded.
    unsafe { __register_atfork(prepare, parent, child, std::ptr::null_mut()) }
}
