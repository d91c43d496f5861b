//! Makes a panic in the shim end the process, and tell the run that the process belongs to.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use softefa_os::panic::{self, PanicFifo};

/// The run's directory is the one that holds this library. It is looked up in advance, because `dladdr`
/// takes the loader's lock, which another thread may hold while it waits for the one that panics.
static RUN_DIRECTORY: OnceLock<Option<&Path>> = OnceLock::new();

on_load!(install_hook());

/// Runs in every program, so it neither allocates nor makes a system call. Only the first call counts.
#[inline]
pub fn install_hook() {
    RUN_DIRECTORY.get_or_init(|| {
        panic::install_hook();
        panic::set_cleanup(report_to_run);
        own_path()?.parent()
    });
}

fn report_to_run() {
    if let Some(Some(directory)) = RUN_DIRECTORY.get() {
        PanicFifo::report(directory);
    }
}

/// Returns this library's path, as it was given to the loader.
fn own_path() -> Option<&'static Path> {
    // SAFETY: all zeros is a valid `Dl_info`.
    let mut found: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: `dladdr` only fills in the structure.
    if unsafe { libc::dladdr(own_path as *const _, &mut found) } == 0 || found.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the name is a C string, which lasts as long as the library.
    Some(OsStr::from_bytes(unsafe { CStr::from_ptr(found.dli_fname) }.to_bytes()).as_ref())
}
