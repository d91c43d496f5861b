//! Error codes, which the driver and the runtime number alike, and their names.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use crate::api::Out;

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($error:ident = $code:literal, $driver:literal, $runtime:literal, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Error { $($error = $code),* }

        /// The driver's name, the runtime's, and a description.
        fn names(code: c_int) -> Option<[&'static CStr; 3]> {
            match code {
                0 => Some([c"CUDA_SUCCESS", c"cudaSuccess", c"no error"]),
                $($code => Some([$driver, $runtime, $text]),)*
                _ => None,
            }
        }
    };
}

errors! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"cudaErrorInvalidValue", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"cudaErrorMemoryAllocation", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"cudaErrorInitializationError", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"cudaErrorNoDevice", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"cudaErrorInvalidDevice", c"invalid device ordinal";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"cudaErrorDeviceUninitialized", c"invalid device context";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"cudaErrorInvalidResourceHandle", c"invalid resource handle";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"cudaErrorSymbolNotFound", c"named symbol not found";
    PeerAlreadyEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", c"cudaErrorPeerAccessAlreadyEnabled", c"peer access is already enabled";
    PeerNotEnabled = 705, c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED", c"cudaErrorPeerAccessNotEnabled", c"peer access has not been enabled";
    AlreadyRegistered = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"cudaErrorHostMemoryAlreadyRegistered", c"the memory is already registered";
    NotRegistered = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"cudaErrorHostMemoryNotRegistered", c"the memory is not registered";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"cudaErrorNotSupported", c"operation not supported";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"cudaErrorUnknown", c"unknown error";
}

impl Error {
    pub fn in_nvml(self) -> c_int {
        match self {
            Self::InvalidValue | Self::InvalidDevice => 2,
            Self::NotSupported => 3,
            Self::NotFound => 6,
            Self::NoDevice => 9,
            _ => 999,
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(_: rustix::io::Errno) -> Self {
        Self::OutOfMemory
    }
}

pub fn require(valid: bool) -> Result {
    if valid { Ok(()) } else { Err(Error::InvalidValue) }
}

thread_local! {
    pub static LAST_ERROR: Cell<c_int> = const { Cell::new(0) };
}

api! {
    fn [cuGetErrorName](code: c_int, name: Out<*const c_char>) {
        name.set(names(code).ok_or(Error::InvalidValue)?[0].as_ptr())
    }
    fn [cuGetErrorString](code: c_int, text: Out<*const c_char>) {
        text.set(names(code).ok_or(Error::InvalidValue)?[2].as_ptr())
    }
}

fn runtime_text(code: c_int, which: usize) -> *const c_char {
    names(code).map_or(c"unrecognized error code", |names| names[which]).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: c_int) -> *const c_char {
    runtime_text(code, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: c_int) -> *const c_char {
    runtime_text(code, 2)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> c_int {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> c_int {
    LAST_ERROR.get()
}
