//! Defining a function of the C interface.

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::status::{Error, Result};

/// Exports the body under each of the names. Only C calls these, and it keeps NVIDIA's contract.
macro_rules! api {
    ($(fn [$($name:ident),+] $arguments:tt $body:block)*) => { $($(api!(@one $name $arguments $body);)+)* };
    (@one $name:ident ($($argument:ident: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::api::call(stringify!($name), || $body)
        }
    };
}

/// The runtime starts by itself, and remembers its last error.
pub fn call(name: &str, body: impl FnOnce() -> Result) -> c_int {
    let is_runtime = name.starts_with("cuda");
    let run = || if is_runtime { crate::context::start_runtime().and_then(|()| body()) } else { body() };
    let Err(error) = catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(Error::Unknown)) else { return 0 };
    if is_runtime {
        crate::status::LAST_ERROR.set(error as c_int);
    }
    if name.starts_with("nvml") { error.in_nvml() } else { error as c_int }
}

/// An argument that is null, or points to the place for a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Result {
        // SAFETY: the caller gave it as the place for a `T`.
        (!self.is_null()).then(|| unsafe { self.0.write_unaligned(value) }).ok_or(Error::InvalidValue)
    }

    /// For a result that the caller may not want.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }

    /// Nothing is made if it could not be handed over.
    pub fn set_with(self, make: impl FnOnce() -> Result<T>) -> Result {
        if self.is_null() { Err(Error::InvalidValue) } else { self.set(make()?) }
    }
}

impl Out<()> {
    /// For a result whose type depends on another argument.
    pub fn cast<T>(self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl Out<c_char> {
    /// Cuts it to fit `room` bytes.
    pub fn set_text(self, room: c_int, text: &str) -> Result {
        let kept =
            usize::try_from(room).ok().and_then(|room| room.checked_sub(1)).ok_or(Error::InvalidValue)?;
        let bytes = text.bytes().take(kept).chain([0]);
        (0..)
            .zip(bytes)
            .filter(|_| !self.is_null())
            .try_for_each(|(at, byte)| Out(self.0.wrapping_add(at)).set(byte as c_char))
    }
}

/// An argument that is null, or points to one value or more.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn get(&self, index: usize) -> Result<T> {
        // SAFETY: the caller gave that many. What they hold is plain data, or pointers.
        (!self.0.is_null()).then(|| unsafe { self.0.add(index).read_unaligned() }).ok_or(Error::InvalidValue)
    }
}

impl In<u8> {
    pub fn text(&self) -> Result<String> {
        let bytes = (0..).map(|index| self.get(index)).take_while(|byte| *byte != Ok(0));
        String::from_utf8(bytes.collect::<Result<_>>()?).or(Err(Error::InvalidValue))
    }
}
