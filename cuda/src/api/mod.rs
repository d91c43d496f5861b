//! The C interface. This module says how a function is exported, and which pointers it takes.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use az::WrappingAs;
use softefa_device_model::profile::Gpu;
use softefa_fabric::gpus::shim::ProcessGpus;
use softefa_os::fifo::Topic;
use softefa_os::panic;

use crate::abi::{NvmlError, SUCCESS};
use crate::status::{Error, Result, require};
use crate::stream::IS_CHECKED;
use crate::{export, shim, this_library};

/// Exports each function under its own name and its `#[aliases]`, with its result as a status code.
///
/// Only C calls these functions, and it keeps NVIDIA's contract. A function may omit trailing arguments
/// that it ignores. Invoke the macro with parentheses, because rustfmt skips what is in braces.
macro_rules! api {
    ($(
        $(#[doc = $doc:literal])*
        $(#[aliases($($alias:ident),+ $(,)?)])?
        fn $name:ident $arguments:tt -> $result:ty $body:block
    )*) => {$(
        api!(@export $name $arguments -> $result $body);
        $($(api!(@export $alias $arguments -> $result $body);)+)?
    )*};
    (@export $name:ident ($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            let body = || -> $result { $body };
            $crate::api::call(stringify!($name), body)
        }
    };
}

mod context;
mod device;
mod event;
mod gdrcopy;
mod kernel;
mod lookup;
mod memory;
mod nvml;
mod pointer;
mod sharing;
mod status;
mod stream;
mod transfer;
mod unsupported;
mod virtual_memory;

thread_local! {
static LAST_ERROR: Cell<c_int> = const { Cell::new(SUCCESS) };
/// The last call of this thread that failed would have worked on a real GPU.
static IS_OUR_LIMIT: Cell<bool> = const { Cell::new(false) };
}

fn initialize() -> Result {
    crate::device::initialize(|node| {
        let Gpu { gpudirect, dmabuf_only, .. } = node.model;
        let gpus = ProcessGpus {
            addresses: crate::memory::initialize()?,
            gpudirect,
            dmabuf_only,
            export: export::dmabuf,
        };
        IS_CHECKED.store(shim::get()?.attach(gpus).ok_or(Error::NoDevice)?, Relaxed);
        Ok(())
    })
}

/// Records that the program needs more than the stand-in has.
fn refuse(what: &str) -> Result {
    initialize()?;
    shim::get()?.unsupported(what);
    IS_OUR_LIMIT.set(true);
    Err(Error::NotSupported)
}

/// Runs the body of an exported function, whose name says which of the libraries it belongs to.
pub fn call(name: &'static str, body: impl FnOnce() -> Result) -> c_int {
    install_panic_hook();
    crate::call::within(name, || {
        let is_runtime = crate::call::is_runtime();
        let was_our_limit = IS_OUR_LIMIT.take();
        let result = if is_runtime { initialize().and_then(|()| body()) } else { body() };
        let Err(error) = result else {
            IS_OUR_LIMIT.set(was_our_limit);
            return SUCCESS;
        };
        match name {
            _ if name.starts_with("nvml") => NvmlError::from(error) as c_int,
            _ if name.starts_with("gdr_") => libc::EINVAL,
            _ => {
                if is_runtime && error != Error::NotReady {
                    LAST_ERROR.set(error as c_int);
                }
                error as c_int
            }
        }
    })
}

/// This library has its own copy of `std`, which the shim's hook does not cover.
fn install_panic_hook() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        panic::install_hook();
        if let Some(directory) = this_library::run_directory() {
            panic::set_cleanup(move || Topic::Panics.post(directory, [b"!"]));
        }
    });
}

/// Returns `text` as a C array of characters, which zeros fill up.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

/// An argument that is null, or points to the place for a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Result {
        require(!self.is_null())?;
        // SAFETY: the caller gave it as the place for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// Stores a result for which the caller may pass null.
    pub fn set_optional(self, value: T) {
        let _ = self.set(value);
    }

    /// Calls `make` only if the result can be stored, so that nothing leaks.
    pub fn set_with(self, make: impl FnOnce() -> Result<T>) -> Result {
        if self.is_null() { Err(Error::InvalidValue) } else { self.set(make()?) }
    }

    /// Returns the place of another element of an array.
    pub fn at(&self, index: usize) -> Self {
        Self(if self.is_null() { self.0 } else { self.0.wrapping_add(index) })
    }

    /// Reads an argument that is both given and returned.
    pub fn get(&self) -> Result<T> {
        In(self.0).get(0)
    }
}

impl Out<()> {
    /// Gives a type to a result whose type depends on another argument.
    pub fn cast<T>(self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl Out<c_char> {
    /// Stores a C string, truncated to fit `capacity` bytes.
    pub fn set_text(self, capacity: c_int, text: &str) -> Result {
        let Ok(capacity @ 1..) = usize::try_from(capacity) else { return Err(Error::InvalidValue) };
        if !self.is_null() {
            for (index, byte) in text.bytes().take(capacity - 1).chain([0]).enumerate() {
                Out(self.0.wrapping_add(index)).set(byte.wrapping_as())?;
            }
        }
        Ok(())
    }
}

/// An argument that is null, or points to one value or more.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn get(&self, index: usize) -> Result<T> {
        require(!self.0.is_null())?;
        // SAFETY: the caller gave that many values, which are plain data or pointers.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl In<u8> {
    pub fn text(&self) -> Result<String> {
        let bytes = (0..).map(|index| self.get(index)).take_while(|byte| *byte != Ok(0));
        String::from_utf8(bytes.collect::<Result<_>>()?).or(Err(Error::InvalidValue))
    }
}
