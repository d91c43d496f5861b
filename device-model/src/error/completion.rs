//! Why a request failed. The status that software sees derives from the cause.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::abi::{AhNumber, Gid, Key, Operation, QpNumber, QpState, Status, Transport};

/// Why a key did not open a range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
pub enum AccessError {
    #[error("{0} names no MR")]
    UnknownKey(Key),
    #[error("{key} was deregistered {ago:.1?} earlier")]
    Deregistered { key: Key, ago: Duration },
    #[error("{0} belongs to another protection domain")]
    ForeignKey(Key),
    #[error("{0} was registered without the right to do this")]
    Forbidden(Key),
    #[error(
        "{length} bytes at {address:#x} {} the {size} bytes at {iova:#x} that {key} covers",
        describe_miss(*address, *length, *iova, *size)
    )]
    OutOfBounds { key: Key, address: u64, length: u32, iova: u64, size: u64 },
    #[error("the memory at {address:#x} was unmapped or protected after {key} was registered")]
    Unmapped { key: Key, address: u64 },
    #[error("the fast MR of {0} must be invalidated first")]
    StillRegistered(Key),
}

fn describe_miss(address: u64, length: u32, iova: u64, size: u64) -> String {
    match address.checked_sub(iova) {
        Some(offset) if offset <= size => {
            format!("run {} bytes past the end of", u64::from(length).saturating_sub(size - offset))
        }
        None if iova - address <= length.into() => format!("start {} bytes before", iova - address),
        _ => "lie outside".into(),
    }
}

impl AccessError {
    pub fn key(self) -> Key {
        use AccessError::*;
        let (UnknownKey(key)
        | Deregistered { key, .. }
        | ForeignKey(key)
        | Forbidden(key)
        | OutOfBounds { key, .. }
        | Unmapped { key, .. }
        | StillRegistered(key)) = self;
        key
    }
}

/// What is wrong with a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum WqeError {
    #[error("its control bits are {ctrl1:#04x} {ctrl2:#04x}")]
    ControlBits { ctrl1: u8, ctrl2: u8 },
    #[error("it has {count} buffers, and the limit is {limit}")]
    BufferCount { count: u16, limit: u16 },
    #[error("it has {length} inline bytes, and there is room for {limit}")]
    InlineLength { length: u16, limit: u16 },
    #[error("a read can have neither inline nor immediate data")]
    ReadWithData,
    #[error("none of its descriptors is marked as the last")]
    Unterminated,
    #[error(transparent)]
    PageList(#[from] PageListError),
    #[error("its ring is not mapped")]
    Unreadable,
}

/// Why a responder did not execute a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
pub enum Nak {
    #[error("the destination has no {0}")]
    NoSuchQp(QpNumber),
    #[error("the process that owned the destination is gone")]
    ProcessGone,
    #[error("the destination is in state {0}")]
    QpNotReceiving(QpState),
    #[error("the destination is a {0} queue pair")]
    WrongTransport(Transport),
    #[error("qkey {0:#x} is not the destination's")]
    WrongQkey(u32),
    #[error("the destination has no receive posted")]
    ReceiverNotReady,
    #[error("the message needs {length} bytes, and the destination's receive has {capacity}")]
    ReceiveTooShort { length: u32, capacity: u32 },
    #[error("the destination's receive is malformed or names memory that it may not write")]
    BadReceive,
    #[error("at the target, {0}")]
    Access(AccessError),
    #[error("the target's protection domain has no address handle for the sender")]
    UnknownPeer,
    #[error("only one of the two queue pairs has unsolicited write-receive")]
    UnsolicitedMismatch,
    #[error("the packet or its ACK was garbled")]
    Garbled,
    /// No ACK or NAK came, so the requester tries again.
    #[error("the link to the destination's host is down")]
    Lost,
    #[error("softefa's hub is gone, and without it the destination cannot be reached")]
    HubGone,
    #[error("softefa is out of descriptors or memory at one end, and cannot connect the two")]
    NoRing,
    #[error("the node at one end has been removed from the fabric")]
    NodeGone,
    #[error("all {depth} entries of the target's CQ were unread")]
    CqFull { depth: u32 },
    #[error("the card of a P4d cannot read from a later one")]
    ReadByP4d,
    /// A silent card has dropped the packet. It gives [`Nak::SILENT`], which stray bytes are unlikely to spell.
    #[error("the destination card is silent")]
    Silent(u32),
}

impl Nak {
    pub const SILENT: Self = Self::Silent(0x5113_e47d);

    pub fn status(self) -> Status {
        match self {
            Self::NoSuchQp(_)
            | Self::ProcessGone
            | Self::QpNotReceiving(_)
            | Self::WrongTransport(_)
            | Self::WrongQkey(_) => Status::RemoteErrorBadDestQpn,
            Self::ReceiverNotReady => Status::RemoteErrorRnr,
            Self::ReceiveTooShort { .. } => Status::RemoteErrorBadLength,
            Self::BadReceive | Self::CqFull { .. } => Status::RemoteErrorAbort,
            Self::Access(_) => Status::RemoteErrorBadAddress,
            Self::UnknownPeer => Status::RemoteErrorUnknownPeer,
            Self::UnsolicitedMismatch => Status::RemoteErrorFeatureMismatch,
            Self::Garbled | Self::ReadByP4d => Status::RemoteErrorBadStatus,
            Self::Lost | Self::Silent(_) | Self::HubGone | Self::NoRing | Self::NodeGone => {
                Status::LocalErrorUnrespRemote
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum WcError {
    #[error("the queue pair is in state ERR")]
    QpInError,
    #[error("its queue pair was destroyed, so libefa fails the poll that finds this CQE")]
    QpDestroyed,
    #[error("{0} was destroyed while the request was outstanding")]
    AhDestroyed(AhNumber),
    #[error("the request is malformed: {0}")]
    Malformed(#[from] WqeError),
    #[error("this {transport} queue pair has no operation {opcode}")]
    UnsupportedOperation { opcode: u8, transport: Transport },
    #[error("the queue pair's protection domain has no {0}")]
    InvalidAh(AhNumber),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error("{length} bytes are more than the limit of {limit}")]
    TooLong { length: u64, limit: u32 },
    #[error("the message needs {length} bytes, and the receive has {capacity}")]
    ReceiveTooShort { length: u32, capacity: u32 },
    #[error(transparent)]
    Rejected(#[from] Nak),
    #[error("part-way through the operation, {0}")]
    Aborted(Nak),
    #[error("the destination sent ACKs before, and now every packet or ACK is lost")]
    Unresponsive,
    #[error("the destination has never sent an ACK")]
    Unreachable,
    #[error("a fault rule chose this status")]
    Injected(Status),
}

impl WcError {
    pub fn status(self) -> Status {
        match self {
            Self::QpInError | Self::QpDestroyed | Self::AhDestroyed(_) => Status::Flushed,
            Self::Malformed(_) => Status::LocalErrorQpInternalError,
            Self::UnsupportedOperation { .. } => Status::LocalErrorUnsupportedOp,
            Self::InvalidAh(_) => Status::LocalErrorInvalidAh,
            Self::Access(_) => Status::LocalErrorInvalidLkey,
            Self::TooLong { .. } | Self::ReceiveTooShort { .. } => Status::LocalErrorBadLength,
            Self::Rejected(nak) => nak.status(),
            Self::Aborted(_) => Status::RemoteErrorAbort,
            Self::Unresponsive => Status::LocalErrorUnrespRemote,
            Self::Unreachable => Status::LocalErrorUnreachRemote,
            Self::Injected(status) => status,
        }
    }
}

/// Names a request to its user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestName {
    /// This counts the queue pair's requests from 1.
    pub ordinal: u64,
    pub wr_id: Option<u64>,
}

impl fmt::Display for RequestName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request {}", self.ordinal)?;
        match self.wr_id {
            None => Ok(()),
            // So large an id is a pointer, or has several fields.
            Some(id) if id > u32::MAX.into() => write!(f, " (wr_id {id:#x})"),
            Some(id) => write!(f, " (wr_id {id})"),
        }
    }
}

/// What completed in error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrKind {
    Receive,
    Request { name: RequestName, operation: Option<Operation>, length: u32, to: QpNumber },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedWr {
    pub qp: QpNumber,
    pub subject: WrKind,
    /// This is the card at the other end, if it is known.
    pub peer: Option<Gid>,
    pub cause: WcError,
}

impl fmt::Display for FailedWr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { qp, cause, .. } = self;
        match self.subject {
            WrKind::Receive => write!(f, "a receive on {qp}"),
            WrKind::Request { name, operation: None, .. } => write!(f, "{name} on {qp}"),
            WrKind::Request { name, operation: Some(operation), length, to } => {
                write!(f, "{name} on {qp}, a {operation} of {length} bytes for {to},")
            }
        }?;
        write!(f, " failed with vendor_err {}: {cause}", cause.status() as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum PageListError {
    #[error("the page list at {0:#x} is outside the memory that the card may reach")]
    Unmapped(u64),
    #[error("the MR spans {needed} pages, and its list has room for {room}")]
    TooShort { needed: u64, room: u64 },
    #[error("the listed address {0:#x} is not the start of a page")]
    Misaligned(u64),
    #[error("the card has no pages of 2^{0} bytes")]
    PageSize(u8),
    #[error("the MR is empty or wraps around the address space")]
    Range,
}
