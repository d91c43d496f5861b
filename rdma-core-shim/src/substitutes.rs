//! Stands in for the functions that the shim exports and that a C library may lack.
//!
//! A program that looks for one of them finds ours, and then expects it to work. glibc has had `statx` since
//! 2.28, the `stat` family since 2.33, and `close_range` and `closefrom` since 2.34. musl lacks the last two.

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};
use std::ptr::null_mut;

use az::SaturatingAs;
use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, syscall};
use rustix::process::{Resource, getrlimit};

use crate::system_calls::{own_close, system_call};

/// Returns null for any other function.
pub fn of(name: &str) -> *mut c_void {
    match name.trim_end_matches("64") {
        "stat" => stat::<0> as _,
        "lstat" => stat::<AT_SYMLINK_NOFOLLOW> as _,
        "fstat" => system_call::<{ libc::SYS_fstat }> as _,
        "fstatat" => system_call::<{ libc::SYS_newfstatat }> as _,
        "statx" => system_call::<{ libc::SYS_statx }> as _,
        "close_range" => system_call::<{ libc::SYS_close_range }> as _,
        "closefrom" => closefrom as _,
        _ => null_mut(),
    }
}

unsafe extern "C" fn stat<const FLAGS: c_int>(path: *const c_char, status: *mut libc::stat) -> c_long {
    // SAFETY: the arguments are those of `stat`, whose structure is the kernel's on both architectures.
    unsafe { syscall(libc::SYS_newfstatat, AT_FDCWD, path, status, FLAGS) }
}

unsafe extern "C" fn closefrom(first: c_int) {
    // SAFETY: the caller gives up these descriptors.
    unsafe {
        if syscall(libc::SYS_close_range, first, c_uint::MAX, 0) != 0 {
            for fd in first..getrlimit(Resource::Nofile).current.unwrap_or_default().saturating_as() {
                own_close(fd);
            }
        }
    }
}
