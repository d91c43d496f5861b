//! What the dynamic loader knows of this library, and of the C library.

#![allow(unsafe_code, reason = "asks the loader")]

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Returns the path of this library, as it was given to the loader.
pub fn own_path() -> Option<&'static Path> {
    // SAFETY: `dladdr` fills in the structure, whose name lasts as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(own_path as *const _, &mut found) != 0 && !found.dli_fname.is_null();
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).as_ref())
    }
}

/// The shim loads under musl too, but then only passes calls on.
pub fn is_glibc() -> bool {
    // SAFETY: every thread has an errno. Without a buffer, `confstr` only returns a length, or zero and an error.
    unsafe {
        let before = *libc::__errno_location();
        let length = libc::confstr(libc::_CS_GNU_LIBC_VERSION, std::ptr::null_mut(), 0);
        *libc::__errno_location() = before;
        length > 0
    }
}
