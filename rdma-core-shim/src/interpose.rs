//! Defining a libc function, and finding the one that it hides.

use std::ffi::{CStr, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use softefa_os::stderr::say;
use softefa_verbs::Error;

/// The next definition of a symbol: libc's, or that of another preloaded library.
pub struct Next {
    /// Both end in NUL. The version is empty unless `dlsym` would find a wrong one, or none.
    name: &'static str,
    version: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static str, version: &'static str) -> Self {
        Self { name, version, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            let (name, version) = (self.name.as_ptr().cast(), self.version.as_ptr().cast());
            // SAFETY: both strings end in NUL.
            unsafe {
                if self.version.len() > 1 {
                    address = libc::dlvsym(libc::RTLD_NEXT, name, version);
                }
                if address.is_null() {
                    address = libc::dlsym(libc::RTLD_NEXT, name);
                }
            }
            self.address.store(address, Relaxed);
        }
        address
    }
}

/// Exports a function under each of the names, with the hidden definition in scope as `$next`.
///
/// A variadic function is declared with the arguments that we look at, which the x86-64 calling
/// convention allows. The ABI is `C-unwind` because a cancelled thread unwinds through these frames.
macro_rules! interpose {
    ($(fn [$($name:ident $(@ $version:literal)?),+] $arguments:tt -> $result:ty, $next:ident $body:block)*) => {
        $($(interpose!(@one $name [$($version)?] $arguments $result, $next $body);)+)*
    };
    (@one $name:ident [$($version:literal)?] ($($argument:ident: $type:ty),*) $result:ty, $next:ident $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            static NEXT: $crate::interpose::Next =
                $crate::interpose::Next::new(concat!(stringify!($name), "\0"), concat!($($version,)? "\0"));
            // Looked up at load time: later, `dlsym` could deadlock in a signal handler or beside `dlopen`.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static LOOK_UP: extern "C" fn() = {
                extern "C" fn look_up() {
                    NEXT.address();
                }
                look_up
            };
            type Hidden = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: the hidden definition has this signature, and the caller keeps its contract.
            unsafe {
                let $next = std::mem::transmute::<*mut std::ffi::c_void, Hidden>(NEXT.address());
                $body
            }
        }
    };
}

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

/// Runs our own code, leaving errno as it was and stopping any panic.
pub fn ffi_guard<T>(work: impl FnOnce() -> T) -> Option<T> {
    let before = errno();
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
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
    ffi_guard(explained).unwrap_or(Err(Errno::IO)).unwrap_or_else(fail)
}

/// # Safety
///
/// `text` is null or ends in NUL.
pub unsafe fn bytes<'a>(text: *const std::ffi::c_char) -> &'a [u8] {
    // SAFETY: as the caller promises.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}
