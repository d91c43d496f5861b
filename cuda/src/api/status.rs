//! The calls that describe errors.

use std::ffi::{CStr, c_char, c_int};

use super::{LAST_ERROR, Out};
use crate::abi::{SUCCESS, StatusNames};
use crate::status::{Error, Result};

const UNRECOGNIZED: &CStr = c"unrecognized error code";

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
