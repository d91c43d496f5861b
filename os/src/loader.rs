//! What the dynamic loader knows of this library, of the others, and of the C library.

#![allow(unsafe_code, reason = "asks the loader")]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use az::Az;

/// Returns the path of this library, as it was given to the loader.
pub fn own_path() -> Option<&'static Path> {
    // SAFETY: `dladdr` fills in the structure, whose name lasts as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(own_path as *const _, &mut found) != 0 && !found.dli_fname.is_null();
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).as_ref())
    }
}

/// Calls `act` with the path and the base of the module that has this address. The program's own path is empty.
///
/// This avoids `dladdr`, whose lock is held while a constructor runs, because that may be calling a verb.
pub fn with_module<T>(address: usize, mut act: impl FnMut(&CStr, usize) -> T) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the visitor below.
        unsafe { (*visitor.cast::<Visitor>())(&*info) }.into()
    }
    let mut result = None;
    let mut visitor: Visitor = &mut |info| {
        // SAFETY: the entry points to that many program headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let within = (address as u64).wrapping_sub(info.dlpi_addr);
        if headers.iter().any(|it| it.p_type == libc::PT_LOAD && within.wrapping_sub(it.p_vaddr) < it.p_memsz)
        {
            // SAFETY: the entry's name is a C string.
            result = Some(act(unsafe { CStr::from_ptr(info.dlpi_name) }, info.dlpi_addr.az()));
        }
        result.is_some()
    };
    // SAFETY: `visit` takes the visitor that it is given here.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
    result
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
