//! Handles errno and C strings where the program calls into our code.

use std::ffi::{CStr, c_char, c_int};

use rustix::io::Errno;
use softefa_os::caller;
use softefa_os::stderr::say;
use softefa_verbs::Error;

use crate::run;

pub fn errno() -> c_int {
    // SAFETY: every thread has an errno.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: every thread has an errno.
    unsafe { *libc::__errno_location() = value };
}

pub fn fail(errno: Errno) -> c_int {
    set_errno(errno.raw_os_error());
    -1
}

/// Runs our own code, and leaves errno as it was. A panic in it ends the process.
#[inline(always)]
pub fn ffi_guard<T>(work: impl FnOnce() -> T) -> T {
    let before = errno();
    // Another library's constructor may call us before ours has run.
    run::install_panic_hook();
    let result = caller::enter(work);
    set_errno(before);
    result
}

/// Runs our own code as a system call, with the result that libc would give.
pub fn system_call(work: impl FnOnce() -> Result<c_int, Error>) -> c_int {
    let explained = || {
        work().map_err(|error| {
            if error.is_ours() {
                say(&error);
            }
            error.errno()
        })
    };
    ffi_guard(explained).unwrap_or_else(fail)
}

/// Returns the bytes of a C string, or none for a null pointer.
///
/// # Safety
///
/// `text` is null or ends in NUL.
pub unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller promises a C string.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}
