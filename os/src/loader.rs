//! What the dynamic loader knows of this library, of the others, and of the C library.

#![allow(unsafe_code, reason = "asks the loader")]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};

use az::Az;

/// glibc holds a lock while it lists the modules, and does not reset it in a forked child.
static LISTING: RwLock<()> = RwLock::new(());
/// A listing waits no longer for a fork, which may be its own thread's.
const FORK_PATIENCE: Duration = Duration::from_secs(1);

/// Keeps other threads from listing the modules. Hold it across `fork`, and take it after any other lock.
pub fn exclude_listings() -> RwLockWriteGuard<'static, ()> {
    LISTING.write().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `visit` with each module and its program headers, until it returns true.
pub fn find_module(mut visit: impl FnMut(&CStr, usize, &[libc::Elf64_Phdr]) -> bool) {
    type Visitor<'a> = &'a mut dyn FnMut(&CStr, usize, &[libc::Elf64_Phdr]) -> bool;
    unsafe extern "C" fn pass_on(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes the visitor below, and a valid entry, which points to a C string and to that
        // many program headers.
        unsafe {
            let libc::dl_phdr_info { dlpi_name, dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *info;
            let headers = std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
            (*visitor.cast::<Visitor>())(CStr::from_ptr(dlpi_name), dlpi_addr.az(), headers).into()
        }
    }
    let _listing = LISTING.try_read().ok().or_else(|| {
        let started = Instant::now();
        let mut tries =
            std::iter::from_fn(|| (started.elapsed() < FORK_PATIENCE).then(std::thread::yield_now));
        tries.find_map(|()| LISTING.try_read().ok())
    });
    let mut visitor: Visitor = &mut visit;
    // SAFETY: `pass_on` takes the visitor that it is given here.
    unsafe { libc::dl_iterate_phdr(Some(pass_on), (&raw mut visitor).cast()) };
}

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
    let mut result = None;
    find_module(|name, base, headers| {
        let within = address.wrapping_sub(base) as u64;
        let has_it = headers
            .iter()
            .any(|it| it.p_type == libc::PT_LOAD && within.wrapping_sub(it.p_vaddr) < it.p_memsz);
        result = has_it.then(|| act(name, base));
        has_it
    });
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
