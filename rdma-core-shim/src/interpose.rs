//! Defines a libc function, and finds the definition that ours hides.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use softefa_os::loader::is_glibc;
use softefa_os::stderr::say;

use crate::ffi::set_errno;
use crate::substitutes;

/// Every version that the shim asks for is older than glibc's port to arm64, where they are all this one.
const FIRST_ON_ARM64: &str = "GLIBC_2.17\0";

/// The next definition of a symbol, which is libc's or that of another preloaded library.
pub struct Next {
    name: &'static str,
    /// This is empty unless `dlsym` would find a wrong version, or none.
    version: &'static str,
    address: AtomicPtr<c_void>,
    is_reported: AtomicBool,
}

impl Next {
    /// Both strings must end in NUL.
    pub const fn new(name: &'static str, version: &'static str) -> Self {
        assert!(matches!((name.as_bytes(), version.as_bytes()), ([.., 0], [.., 0])));
        Self { name, version, address: AtomicPtr::new(null_mut()), is_reported: AtomicBool::new(false) }
    }

    /// Returns null if no later library defines the symbol, and it has no substitute.
    pub fn address(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            address = self.look_up();
            self.address.store(address, Relaxed);
        }
        address
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let name = self.name.as_ptr().cast();
        if self.version != "\0" && is_glibc() {
            let version = if cfg!(target_arch = "aarch64") { FIRST_ON_ARM64 } else { self.version };
            // SAFETY: both strings end in NUL.
            let address = unsafe { libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr().cast()) };
            if !address.is_null() {
                return address;
            }
        }
        // musl's loader takes `open64` for `open`, and its `dlsym` does not.
        let mut plain = [0; 32];
        let name = match self.name.strip_suffix("64\0").filter(|_| !is_glibc()) {
            Some(stem) => {
                plain[..stem.len()].copy_from_slice(stem.as_bytes());
                plain.as_ptr().cast()
            }
            None => name,
        };
        // SAFETY: the name ends in NUL.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name) };
        if address.is_null() {
            // SAFETY: it has no precondition. The program must not find our error.
            unsafe { libc::dlerror() };
            return substitutes::of(self.name.trim_end_matches('\0'));
        }
        address
    }

    /// Sets errno for a call that has no definition to go to, and says so the first time.
    #[cold]
    pub fn report_missing(&self) {
        if !self.is_reported.swap(true, Relaxed) {
            let name = self.name.trim_end_matches('\0');
            say(format_args!("{name} fails with ENOSYS, because no library after softefa's defines it"));
        }
        set_errno(libc::ENOSYS);
    }
}

/// A type that libc functions return, with the value by which most of them report a failure.
pub trait ReturnType {
    const FAILURE: Self;
}

impl ReturnType for () {
    const FAILURE: Self = ();
}

impl ReturnType for c_int {
    const FAILURE: Self = -1;
}

impl ReturnType for libc::ssize_t {
    const FAILURE: Self = -1;
}

impl ReturnType for libc::sighandler_t {
    const FAILURE: Self = libc::SIG_ERR;
}

impl<T> ReturnType for *mut T {
    const FAILURE: Self = null_mut();
}

/// Exports each function under its own name. Its safety contract is that of libc's function.
///
/// The first parameter, `next: _`, is not part of the exported signature. It is the hidden definition, or
/// a function that fails with ENOSYS if there is none. These attributes are optional, in this order:
///
/// - `#[version = "GLIBC_2.3"]` picks a version of the hidden definition.
/// - `#[aliases(name, name = "GLIBC_2.3")]` exports the same body under more names, each with its own `next`.
/// - `#[fails_with(value)]` is for a function that does not fail with [`ReturnType::FAILURE`].
///
/// A function is declared with all the arguments that any of its names takes, variadic ones included, which
/// Linux's calling conventions allow. The ABI is `C-unwind` because a cancelled thread unwinds through
/// these frames. Call the macro with parentheses, since rustfmt skips what is in braces.
macro_rules! interpose {
    ($(
        $(#[doc = $doc:literal])*
        $(#[version = $version:literal])?
        $(#[aliases($($alias:ident $(= $alias_version:literal)?),+ $(,)?)])?
        $(#[fails_with($failure:expr)])?
        unsafe fn $name:ident $parameters:tt $(-> $result:ty)? $body:block
    )*) => {$(
        interpose!(
            @each [$name [$($version)?] $($($alias [$($alias_version)?])+)?]
            { $parameters [$($result)?] [$($failure)?] $body }
        );
    )*};
    (@each [$($name:ident $version:tt)+] $function:tt) => {
        $(interpose!(@one $name $version $function);)+
    };
    (@failure) => { $crate::interpose::ReturnType::FAILURE };
    (@failure $failure:expr) => { $failure };
    (@one $name:ident [$($version:literal)?] {
        ($next:ident: _, $($argument:ident: $type:ty),+ $(,)?) [$($result:ty)?] [$($failure:expr)?]
        $body:block
    }) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),+) $(-> $result)? {
            type Hidden = unsafe extern "C-unwind" fn($($type),+) $(-> $result)?;
            static NEXT: $crate::interpose::Next =
                $crate::interpose::Next::new(concat!(stringify!($name), "\0"), concat!($($version,)? "\0"));
            // After loading, `dlsym` could deadlock in a signal handler or beside `dlopen`.
            on_load!(NEXT.address());
            extern "C-unwind" fn missing($(_: $type),+) $(-> $result)? {
                NEXT.report_missing();
                interpose!(@failure $($failure)?)
            }
            let address = NEXT.address();
            // SAFETY: the address is null, or that of a function with this signature.
            let hidden = unsafe { std::mem::transmute::<*mut std::ffi::c_void, Option<Hidden>>(address) };
            let $next = hidden.unwrap_or(missing);
            $body
        }
    };
}

/// Evaluates an expression when the library is loaded.
macro_rules! on_load {
    ($work:expr) => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn() = {
            extern "C" fn constructor() {
                $work;
            }
            constructor
        };
    };
}
