//! The statuses of CUDA.

use std::ffi::{CStr, c_int};

/// This is `CUDA_SUCCESS`, `cudaSuccess` and `NVML_SUCCESS`.
pub const SUCCESS: c_int = 0;

/// A failure, which `CUresult` (`cuda.h`) and `cudaError_t` (`driver_types.h`) number alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(i32)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidHandle = 400,
    NotFound = 500,
    NotReady = 600,
    PeerAlreadyEnabled = 704,
    PeerNotEnabled = 705,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    NotSupported = 801,
    Unknown = 999,
}

/// How NVIDIA's libraries name and describe a status.
pub struct StatusNames {
    pub driver: &'static CStr,
    pub runtime: &'static CStr,
    pub description: &'static CStr,
}

impl StatusNames {
    pub fn of(status: c_int) -> Option<Self> {
        let names = |driver, runtime, description| Self { driver, runtime, description };
        if status == SUCCESS {
            return Some(names(c"CUDA_SUCCESS", c"cudaSuccess", c"no error"));
        }
        Some(match Error::from_repr(status)? {
            Error::InvalidValue => {
                names(c"CUDA_ERROR_INVALID_VALUE", c"cudaErrorInvalidValue", c"invalid argument")
            }
            Error::OutOfMemory => {
                names(c"CUDA_ERROR_OUT_OF_MEMORY", c"cudaErrorMemoryAllocation", c"out of memory")
            }
            Error::NotInitialized => {
                names(c"CUDA_ERROR_NOT_INITIALIZED", c"cudaErrorInitializationError", c"initialization error")
            }
            Error::NoDevice => {
                names(c"CUDA_ERROR_NO_DEVICE", c"cudaErrorNoDevice", c"no CUDA-capable device is detected")
            }
            Error::InvalidDevice => {
                names(c"CUDA_ERROR_INVALID_DEVICE", c"cudaErrorInvalidDevice", c"invalid device ordinal")
            }
            Error::InvalidContext => names(
                c"CUDA_ERROR_INVALID_CONTEXT",
                c"cudaErrorDeviceUninitialized",
                c"invalid device context",
            ),
            Error::InvalidHandle => names(
                c"CUDA_ERROR_INVALID_HANDLE",
                c"cudaErrorInvalidResourceHandle",
                c"invalid resource handle",
            ),
            Error::NotFound => {
                names(c"CUDA_ERROR_NOT_FOUND", c"cudaErrorSymbolNotFound", c"named symbol not found")
            }
            Error::NotReady => names(c"CUDA_ERROR_NOT_READY", c"cudaErrorNotReady", c"device not ready"),
            Error::PeerAlreadyEnabled => names(
                c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED",
                c"cudaErrorPeerAccessAlreadyEnabled",
                c"peer access is already enabled",
            ),
            Error::PeerNotEnabled => names(
                c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED",
                c"cudaErrorPeerAccessNotEnabled",
                c"peer access has not been enabled",
            ),
            Error::AlreadyRegistered => names(
                c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
                c"cudaErrorHostMemoryAlreadyRegistered",
                c"the memory is already registered",
            ),
            Error::NotRegistered => names(
                c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
                c"cudaErrorHostMemoryNotRegistered",
                c"the memory is not registered",
            ),
            Error::NotSupported => {
                names(c"CUDA_ERROR_NOT_SUPPORTED", c"cudaErrorNotSupported", c"operation not supported")
            }
            Error::Unknown => names(c"CUDA_ERROR_UNKNOWN", c"cudaErrorUnknown", c"unknown error"),
        })
    }
}
