//! Passes calls on to `libgcc_s`, which is loaded on first use.
//!
//! As a dependency of the shim, the system's copy would take the place of any newer one that the program loads
//! later. A copy within the shim would not do either, since glibc cancels threads with the shared one.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

/// These are the functions of `unwind.h` that `std` and our backtraces call. None has more than three arguments.
const NAMES: [&CStr; 11] = [
    c"_Unwind_Backtrace",
    c"_Unwind_GetDataRelBase",
    c"_Unwind_GetIP",
    c"_Unwind_GetIPInfo",
    c"_Unwind_GetLanguageSpecificData",
    c"_Unwind_GetRegionStart",
    c"_Unwind_GetTextRelBase",
    c"_Unwind_RaiseException",
    c"_Unwind_Resume",
    c"_Unwind_SetGR",
    c"_Unwind_SetIP",
];

static FUNCTIONS: [AtomicPtr<c_void>; NAMES.len()] = [const { AtomicPtr::new(null_mut()) }; _];

/// This takes the loader's lock, so call it before any backtrace is taken under a lock of ours.
pub fn load() {
    static IS_TRIED: AtomicBool = AtomicBool::new(false);
    if IS_TRIED.load(Acquire) {
        return;
    }
    // SAFETY: the names are C strings, and the library is never unloaded.
    unsafe {
        let library = libc::dlopen(c"libgcc_s.so.1".as_ptr(), libc::RTLD_NOW);
        for (function, name) in FUNCTIONS.iter().zip(NAMES).filter(|_| !library.is_null()) {
            function.store(libc::dlsym(library, name.as_ptr()), Relaxed);
        }
    }
    IS_TRIED.store(true, Release);
}

/// Without the library, backtraces are empty, and nothing else unwinds.
pub(super) unsafe extern "C-unwind" fn forward<const INDEX: usize>(a: usize, b: usize, c: usize) -> usize {
    type Function = unsafe extern "C-unwind" fn(usize, usize, usize) -> usize;
    load();
    // SAFETY: it is null, or the function to which these arguments belong.
    unsafe {
        transmute::<*mut c_void, Option<Function>>(FUNCTIONS[INDEX].load(Relaxed)).map_or(0, |it| it(a, b, c))
    }
}
