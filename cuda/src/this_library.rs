//! What the dynamic loader knows about this library.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

fn file_name() -> Option<&'static CStr> {
    // SAFETY: `dladdr` fills in the structure, whose name lasts for as long as this library is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(file_name as *const _, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// Returns the run's directory. The command writes this library into a folder directly under it.
pub fn run_directory() -> Option<&'static Path> {
    Path::new(OsStr::from_bytes(file_name()?.to_bytes())).parent()?.parent()
}

/// Returns this library's own definition of a symbol, or null.
pub fn symbol(name: &str) -> *mut c_void {
    let (Some(file), Ok(name)) = (file_name(), CString::new(name)) else { return null_mut() };
    // SAFETY: both names end in NUL. This library is loaded, so `dlopen` only returns its handle.
    unsafe { libc::dlsym(libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD), name.as_ptr()) }
}
