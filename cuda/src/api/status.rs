//! The calls that describe errors.

use std::ffi::{CStr, c_char, c_int};

use super::kernel::HAS_UNSEEN_LAUNCH;
use super::{IS_OUR_LIMIT, LAST_ERROR, Out};
use crate::abi::{SUCCESS, StatusNames};
use crate::status::{Error, Result};

const UNRECOGNIZED: &CStr = c"unrecognized error code";

/// A framework passes this text on in its exception, so it says whose limit the program has met.
fn description(code: c_int) -> Option<&'static CStr> {
    if code == Error::NotSupported as c_int && IS_OUR_LIMIT.get() {
        return Some(
            c"operation not supported: softefa emulates only the memory of a GPU, and runs no kernel",
        );
    }
    StatusNames::of(code).map(|names| names.description)
}

api!(
    fn cuGetErrorName(code: c_int, name: Out<*const c_char>) -> Result {
        name.set(StatusNames::of(code).ok_or(Error::InvalidValue)?.driver.as_ptr())
    }

    fn cuGetErrorString(code: c_int, text: Out<*const c_char>) -> Result {
        text.set(description(code).ok_or(Error::InvalidValue)?.as_ptr())
    }
);

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: c_int) -> *const c_char {
    StatusNames::of(code).map_or(UNRECOGNIZED, |names| names.runtime).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: c_int) -> *const c_char {
    description(code).unwrap_or(UNRECOGNIZED).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> c_int {
    HAS_UNSEEN_LAUNCH.set(false);
    LAST_ERROR.replace(SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> c_int {
    HAS_UNSEEN_LAUNCH.set(false);
    LAST_ERROR.get()
}
