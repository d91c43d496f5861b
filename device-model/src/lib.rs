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

pub mod abi;
pub mod card;
pub mod error;
pub mod objects;
pub mod pci;
pub mod platform;
pub mod profile;
