//! The EFA card as a state machine.
//!
//! A [`Card`] holds the queues and regions that one process or guest owns on one card. It has no
//! threads, clock or I/O: the outside world comes in through [`Platform`], [`PacketPort`] and [`ResourceAllocator`].
//!
//! Admin commands are its methods. Three more drive the data path:
//!
//! ```text
//!  requester                                     responder
//!  Card::step      doorbell -> WQE -> packet --> Card::respond    packet -> memory, answer, CQE
//!  Card::answered  CQE <- memory <- answer   <--
//! ```
//!
//! [`function::PciDevice`] puts a card behind registers and an admin queue, for a real driver.

#![forbid(unsafe_code)]

mod address_handle;
pub mod admin;
mod attention;
mod card;
mod cause;
mod completion_queue;
mod counter;
mod event_counter;
mod fast_region;
mod finding;
pub mod function;
mod id;
mod instance;
pub mod layout;
mod memory;
mod mistake;
mod packet;
mod page_list;
mod platform;
mod profile;
mod queue_pair;
mod region;
mod reliability;
mod requester;
mod responder;
mod rnr;
mod scrutiny;
mod work_request;

pub use attention::{ActiveSet, Scan};
pub use card::Card;
pub use cause::{AccessError, FailedWr, Nak, Status, WcError, WqeError, WrKind};
pub use counter::Counter;
pub use event_counter::{CounterChange, QpEvents};
pub use finding::{FindingKind, Severity};
pub use id::{AhNumber, CounterNumber, CqNumber, EqNumber, Gid, Key, PdNumber, QpNumber, UarNumber};
pub use instance::{Gpu, Instance, PciAddress, PciGroup, PcieLink};
pub use memory::{
    Address, Backing, BufferId, Direction, DmaFault, Extent, Memory, SharedBytes, shared_bytes,
};
pub use mistake::Violation;
pub use packet::{
    Ack, Attempt, FaultAction, FaultTrailer, Header, MAX_PAYLOAD, Operation, PacketId, TxContext,
};
pub use page_list::PageListError;
pub use platform::{Blocked, PacketPort, Platform, ResourceAllocator, Route, TxPacket};
pub use profile::{Capabilities, Profile, Resource};
pub use queue_pair::{QpState, Transport};
pub use region::Access;
