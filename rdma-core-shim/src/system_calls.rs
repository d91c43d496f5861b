//! Plain system calls, which are no cancellation points and reach none of the symbols that the shim exports.

use std::ffi::{c_char, c_int, c_long};

use az::WrappingAs;

/// Makes a system call whose result libc's function of the same name passes on as it is.
///
/// # Safety
///
/// The arguments are those of that function.
pub unsafe extern "C" fn system_call<const NUMBER: c_long>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> c_long {
    // SAFETY: the arguments are those of the function that this stands in for.
    unsafe { libc::syscall(NUMBER, a, b, c, d, e) }
}

/// The shim exports `open` and `close`, so those choose these two for themselves.
///
/// # Safety
///
/// `path` is a C string.
pub unsafe fn own_open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller promises a C string.
    unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, flags, mode) }.wrapping_as()
}

/// # Safety
///
/// The caller owns `fd`.
pub unsafe fn own_close(fd: c_int) -> c_int {
    // SAFETY: the caller gives the descriptor up.
    unsafe { libc::syscall(libc::SYS_close, fd) }.wrapping_as()
}
