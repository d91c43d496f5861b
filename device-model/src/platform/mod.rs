//! All that the card needs from the world around it.

mod fault;
mod memory;
mod observer;
mod packet;

use std::time::Duration;

pub use self::fault::{AdminFault, Condition, DRIVERS_ADMIN_TIMEOUT, Mishap};
pub use self::memory::{
    Address, Backing, BufferId, Direction, DmaFault, Extent, LOAD_ORDER, Memory, MrUse, STORE_ORDER,
    SharedBytes, Stores, shared_bytes,
};
pub(crate) use self::memory::{publish, read_value};
pub use self::observer::{CardEvent, FetchedRequest, Observer, TxPacket};
pub use self::packet::{Ack, Attempt, FaultAction, FaultTrailer, Header, Overtaking, PacketId, TxContext};
pub(crate) use self::packet::{RequestId, UnackedId};
use crate::abi::admin::Opcode;
use crate::abi::{CqNumber, Gid, Key, Operation, QpNumber, Status};
use crate::error::{AccessError, AdminError, Nak};
use crate::profile::Resource;

/// The machine that the card is plugged into.
pub trait Platform {
    fn memory(&self) -> &impl Memory;
    /// Returns the time since any fixed moment. The data path asks only under faults or checks, after an
    /// RNR NAK, and while an AH is new.
    fn now(&self) -> Duration;
    /// Raises the completion event of an armed queue.
    fn interrupt(&self, cq: CqNumber);
    fn observer(&self) -> impl Observer;

    /// Returns the `wr_id` of a request, if the machine saw it being posted. The card asks once for each.
    fn wr_id(&self, _fetch: Fetch) -> Option<u64> {
        None
    }

    /// Says what is wrong with a key that the card does not know, if it is one of another context's.
    fn explain_key(&self, _key: Key) -> Option<AccessError> {
        None
    }
}

/// A WQE that the card is fetching.
#[derive(Clone, Copy)]
pub struct Fetch {
    pub qp: QpNumber,
    pub ordinal: u64,
    /// This is its place among the `posted` WQEs that the doorbell announces.
    pub position: u32,
    pub posted: u32,
}

/// One path through the fabric. Packets that wait for one route never delay another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route(pub u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// Every slot awaits its ACK.
    Full,
    /// One end has gone or the fabric itself has failed, and this says which.
    Broken(Nak),
}

/// The packets that a card has sent, and whose ACKs it has not been given.
pub trait Transit {
    /// Returns whether a packet that `matches` has certainly not been accepted by its destination. This can
    /// be known only of one that was sent with a trailer.
    fn is_on_its_way(&self, route: Route, matches: impl Fn(TxContext) -> bool) -> bool;
}

/// The fabric, as a requester uses it.
///
/// A packet travels in a slot, and its ACK comes back in the same slot, so a responder never waits for room.
/// Each [`TxContext`] comes back once, through [`Device::on_ack`](crate::card::Device::on_ack).
pub trait PacketPort: Transit {
    /// Returns the route to the owner of a QP, if `card` has such a QP.
    fn route(&self, card: Gid, qp: QpNumber) -> Option<Route>;
    /// Says whether a card for which an AH was once made has left the fabric.
    fn is_gone(&self, _card: Gid) -> bool {
        false
    }
    /// Returns the payload area of the next slot, which has [`MAX_PAYLOAD`](crate::profile::MAX_PAYLOAD)
    /// bytes. It also says how best to put `length` bytes there.
    fn next_slot(&mut self, route: Route, length: u32) -> Result<(&SharedBytes, Stores), Blocked>;
    /// Returns a number that changes whenever a route that was [full](Blocked::Full) may have got room.
    fn room_version(&mut self) -> Option<u32> {
        None
    }
    /// Sends the slot that [`PacketPort::next_slot`] has just offered.
    fn send(&mut self, route: Route, header: &Header, context: TxContext, trailer: Option<&FaultTrailer>);

    /// Returns whether packets for `card` may meet faults. If not, each arrives once, and the card calls none
    /// of the methods below.
    fn has_faults(&self, card: Gid) -> bool;
    /// Returns the id of one use of a tag, which differs from those of the card's other users.
    fn packet_id(&self, tag: u32, version: u32) -> PacketId;
    /// Returns the faults of a packet. The card asks once for each attempt.
    fn faults(&mut self, card: Gid, attempt: &Attempt) -> FaultAction;
    /// Returns the status with which a request must fail. The card asks once for each request.
    fn injected_status(&mut self, card: Gid, operation: Operation) -> Option<Status>;
    /// Returns how long packets to `card` may be lost before its requests fail.
    fn retry_timeout(&mut self, card: Gid) -> Duration;
}

/// Allocates the resources, QP numbers and keys that the users of one card share.
pub trait ResourceAllocator: Transit {
    fn take(&mut self, resource: Resource, amount: u64) -> Result<(), AdminError>;
    fn give_back(&mut self, resource: Resource, amount: u64);
    /// Takes one queue pair, and routes its number here.
    fn claim_qp(&mut self) -> Result<QpNumber, AdminError>;
    fn release_qp(&mut self, qp: QpNumber);
    fn claim_key(&mut self) -> Result<Key, AdminError>;
    fn release_key(&mut self, key: Key);
    /// Returns whether there is such a card in this one's availability zone.
    fn card_exists(&self, card: Gid) -> bool;
    /// Returns the fault of an admin command. The card asks once for each, before it executes it.
    fn admin_fault(&mut self, opcode: Opcode) -> AdminFault;
}
