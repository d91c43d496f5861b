//! What software did against the card's protocol. A real card would not say.

use thiserror::Error;

use super::admin::AdminError;
use super::completion::RequestName;
use crate::abi::admin::Opcode;
use crate::abi::regs::Register;
use crate::abi::{AhNumber, CqNumber, Key, QpNumber};

#[derive(Clone, Debug, PartialEq, Eq, Error, strum::IntoStaticStr)]
pub enum Violation {
    #[error(
        "the send doorbell of {qp} is past the ring: it announces {posted} requests, and there is room \
         for {room}. The queue pair is now in ERR"
    )]
    SendDoorbell { qp: QpNumber, posted: u32, room: u32 },
    #[error(
        "the receive doorbell of {qp} is past the ring: it announces {posted} descriptors, and there is \
         room for {room}"
    )]
    ReceiveDoorbell { qp: QpNumber, posted: u32, room: u32 },
    #[error(
        "the admin doorbell is past the ring: it announces {posted} commands, and there is room for {room}"
    )]
    AdminDoorbell { posted: u16, room: u16 },
    #[error("{what} at {address:#x} is outside the memory that the card may reach")]
    Unmapped { what: &'static str, address: u64 },
    #[error("{caps:#x} in {register} is not a depth, entry size and vector that this card has")]
    QueueShape { register: Register, caps: u32 },
    #[error("the admin doorbell was rung before both admin queues were set up")]
    NoAdminQueue,
    #[error("an admin command has the checksum {given:#06x}, and its bytes give {computed:#06x}")]
    Checksum { given: u16, computed: u16 },
    #[error("the admin doorbell announces a command whose phase bit is stale")]
    StaleCommand,
    #[error("{0} is not an admin opcode")]
    UnknownOpcode(u8),
    #[error("{0} was refused: {1}")]
    Refused(Opcode, AdminError),
    /// The command failed through no fault of the driver's.
    #[error("{0} was refused: {1}")]
    PassedOn(Opcode, AdminError),
    #[error("the card has no register at {0:#x} that can be written")]
    UnwritableRegister(u64),
    #[error("{length} bytes were written at {offset:#x} in BAR {bar}, which takes only whole words")]
    PartialWord { bar: u32, offset: u64, length: usize },
    #[error("{0} was armed, and does not exist")]
    ArmedNothing(String),
    #[error("the {length} bytes at {address:#x} changed while {request} on {qp} was sending them")]
    BufferChanged { qp: QpNumber, request: RequestName, length: u32, address: u64, key: Key },
    #[error(
        "{key} was deregistered while in use by {requests} of the outstanding requests, one of them on {qp}"
    )]
    EarlyDeregistration { key: Key, qp: QpNumber, requests: usize },
    #[error("{ah} was destroyed while in use by {requests} of the outstanding requests, one of them on {qp}")]
    EarlyAhDestruction { ah: AhNumber, qp: QpNumber, requests: usize },
    #[error("all {depth} entries of {cq} were unread, and a completion of {qp} overwrote the oldest")]
    CqOverflow { cq: CqNumber, qp: QpNumber, depth: u32 },
    #[error("reserved bits are set in the {field} on {qp}")]
    ReservedBits { qp: QpNumber, field: &'static str },
    #[error("two receives that are posted to {qp} share the byte at {address:#x}")]
    OverlappingReceives { qp: QpNumber, address: u64, key: Key },
    #[error("a write on {qp} and another in flight both cover {address:#x}, and may land in either order")]
    OverlappingWrites { qp: QpNumber, address: u64 },
    #[error(
        "more than {limit} WQEs were written to {qp} without a doorbell, and the card takes no more. The \
         queue pair is now in ERR"
    )]
    OverlongBatch { qp: QpNumber, limit: u32 },
    #[error(
        "{qp} {}, and AWS supports no EFA traffic between P4d and other types",
        if *is_from_p4d { "got a packet from a P4d" } else { "is on a P4d and got a packet from another type" }
    )]
    MixedGenerations { qp: QpNumber, is_from_p4d: bool },
    #[error("a write to {qp} landed twice, and its second copy undid a change to the byte at {address:#x}")]
    LandedTwice { qp: QpNumber, address: u64, key: Key },
    #[error("{ah} had only just been made, so a receive on {qp} reported its sender as unknown (0xffff)")]
    NewAh { qp: QpNumber, ah: AhNumber },
    #[error("the driver reset the card without destroying {0}")]
    LeftOnCard(Origin),
    #[error(
        "the driver unmapped the memory at {address:#x} before it destroyed {origin}, so the card could still use it"
    )]
    UnmappedInUse { address: u64, origin: Origin },
}

/// An object on the card, with the command that has made it.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{object}, which admin command {ordinal} ({opcode}) made")]
pub struct Origin {
    pub object: String,
    pub opcode: Opcode,
    /// Commands are counted from 1, since the card's last reset.
    pub ordinal: u64,
}

impl Violation {
    /// Says whether this is the card's own doing, with which correct software copes.
    pub fn is_hazard(&self) -> bool {
        matches!(self, Self::LandedTwice { .. } | Self::NewAh { .. })
    }

    /// Returns the key of the MR that the violation concerns.
    pub fn key(&self) -> Option<Key> {
        match *self {
            Self::BufferChanged { key, .. }
            | Self::EarlyDeregistration { key, .. }
            | Self::LandedTwice { key, .. }
            | Self::OverlappingReceives { key, .. } => Some(key),
            _ => None,
        }
    }
}
