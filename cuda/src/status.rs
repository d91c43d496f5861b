//! The errors that the calls return.

pub use crate::abi::Error;
use crate::abi::NvmlError;

pub type Result<T = ()> = std::result::Result<T, Error>;

impl From<Error> for NvmlError {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidValue | Error::InvalidDevice => Self::InvalidArgument,
            Error::NotSupported => Self::NotSupported,
            Error::NotFound => Self::NotFound,
            Error::NoDevice => Self::DriverNotLoaded,
            Error::OutOfMemory => Self::InsufficientSize,
            _ => Self::Unknown,
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(_: rustix::io::Errno) -> Self {
        Self::OutOfMemory
    }
}

impl From<std::io::Error> for Error {
    fn from(_: std::io::Error) -> Self {
        Self::OutOfMemory
    }
}

pub fn require(valid: bool) -> Result {
    require_or(valid, Error::InvalidValue)
}

pub fn require_or(valid: bool, error: Error) -> Result {
    if valid { Ok(()) } else { Err(error) }
}
