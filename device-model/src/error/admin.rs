//! Why the card refuses an admin command.

use thiserror::Error;

use super::completion::PageListError;
use crate::abi::{Gid, QpState};
use crate::profile::Resource;

/// Why the card refused a command.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum AdminError {
    #[error("the card's supply of {0} is used up")]
    Exhausted(Resource),
    #[error("the card lacks {0}")]
    Unsupported(&'static str),
    #[error("{0} does not exist")]
    NoSuchObject(String),
    #[error("{0} is still in use")]
    InUse(String),
    #[error("{value} is not a valid {what}")]
    OutOfRange { what: &'static str, value: u64 },
    #[error("a queue pair cannot go from {from} to {to}")]
    Transition { from: QpState, to: QpState },
    #[error("a counter can be attached in RESET or INIT, and the queue pair is in {0}")]
    WrongState(QpState),
    #[error("no card in this availability zone has the address {0}")]
    UnknownDestination(Gid),

    #[error(transparent)]
    PageList(#[from] PageListError),
    #[error("{0}")]
    Conflict(&'static str),
    #[error("an address in the command is unaligned, or outside the memory that the card may reach")]
    Unmapped,
    #[error("the fabric did not answer: {0}")]
    FabricDown(String),
    #[error("a fault rule made it fail with {0:?}")]
    Injected(Errno),
}

/// What a driver makes of each status with which the card can refuse a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, serde::Serialize, serde::Deserialize)]
#[strum(ascii_case_insensitive)]
pub enum Errno {
    ENOMEM,
    EINVAL,
    EOPNOTSUPP,
    /// The card has not answered in time.
    #[strum(disabled)]
    ETIME,
    /// The driver has given up on the card since.
    #[strum(disabled)]
    ENODEV,
}

pub(crate) fn require(valid: bool, what: &'static str, value: u32) -> Result<(), AdminError> {
    if valid { Ok(()) } else { Err(AdminError::OutOfRange { what, value: value.into() }) }
}

pub(crate) fn require_support(asked: bool, present: bool, what: &'static str) -> Result<(), AdminError> {
    if asked && !present { Err(AdminError::Unsupported(what)) } else { Ok(()) }
}

pub(crate) fn missing(object: impl ToString) -> AdminError {
    AdminError::NoSuchObject(object.to_string())
}

pub(crate) fn require_object(exists: bool, object: impl ToString) -> Result<(), AdminError> {
    if exists { Ok(()) } else { Err(missing(object)) }
}

pub(crate) fn require_unused(in_use: bool, object: impl ToString) -> Result<(), AdminError> {
    if in_use { Err(AdminError::InUse(object.to_string())) } else { Ok(()) }
}
