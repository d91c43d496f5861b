//! The EFA card as a state machine.
//!
//! A [`Card`] holds the queues and memory regions that one process or guest owns on one card. It has no
//! threads, clock or I/O: the outside world comes in through the traits of [`platform`].
//!
//! Each module uses only those above it in this table.
//!
//! | Module | What it holds |
//! |---|---|
//! | [`abi`] | The structures and constants that software and the card exchange |
//! | [`profile`] | The capabilities and limits of a model of card, and the instance types |
//! | [`error`] | All that can go wrong, and the statuses and findings that result |
//! | [`platform`] | What the card needs from outside: memory, time, a fabric and an observer |
//! | [`objects`] | The state of each QP, CQ, MR, AH and outstanding request |
//! | [`card`] | The admin commands and the data path, which act on those objects |
//! | [`pci`] | The registers and the admin queue through which a real driver uses a card |
//!
//! The admin commands are methods of [`Card`]. Three more methods drive the data path:
//!
//! ```text
//!  requester                                     responder
//!  Card::step      doorbell -> WQE -> packet --> Device::respond    packet -> memory, ACK, CQE
//!  Device::on_ack  CQE <- memory <- ACK      <--
//! ```
//!
//! [`Card`]: card::Card

#![forbid(unsafe_code)]

pub mod abi;
pub mod card;
pub mod error;
pub mod objects;
pub mod pci;
pub mod platform;
pub mod profile;
