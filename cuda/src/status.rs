//! Errors, the runtime's last error, and the calls that describe them.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

pub use crate::abi::Error;
use crate::abi::{NvmlError, SUCCESS, StatusNames};
use crate::api::Out;

pub type Result<T = ()> = std::result::Result<T, Error>;

const UNRECOGNIZED: &CStr = c"unrecognized error code";

impl From<Error> for NvmlError {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidValue | Error::InvalidDevice => Self::InvalidArgument,
            Error::NotSupported => Self::NotSupported,
            Error::NotFound => Self::NotFound,
            Error::NoDevice => Self::DriverNotLoaded,
            _ => Self::Unknown,
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(_: rustix::io::Errno) -> Self {
        Self::OutOfMemory
    }
}

pub fn require(valid: bool) -> Result {
    require_or(valid, Error::InvalidValue)
}

pub fn require_or(valid: bool, error: Error) -> Result {
    if valid { Ok(()) } else { Err(error) }
}

thread_local! {
    pub static LAST_ERROR: Cell<c_int> = const { Cell::new(SUCCESS) };
}

api!(
    fn cuGetErrorName(code: c_int, name: Out<*const c_char>) -> Result {
        name.set(StatusNames::of(code).ok_or(Error::InvalidValue)?.driver.as_ptr())
    }

    fn cuGetErrorString(code: c_int, text: Out<*const c_char>) -> Result {
        text.set(StatusNames::of(code).ok_or(Error::InvalidValue)?.description.as_ptr())
    }
);

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: c_int) -> *const c_char {
    StatusNames::of(code).map_or(UNRECOGNIZED, |names| names.runtime).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: c_int) -> *const c_char {
    StatusNames::of(code).map_or(UNRECOGNIZED, |names| names.description).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> c_int {
    LAST_ERROR.replace(SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> c_int {
    LAST_ERROR.get()
}
