//! What software and the card exchange. Each item names its upstream definition.

pub mod admin;
mod flags;
mod hw_counters;
mod id;
pub mod io;
pub mod regs;
mod status;

pub use self::flags::{Access, QpEvents};
pub use self::hw_counters::Counter;
pub use self::id::{
    AhNumber, CounterNumber, CqNumber, EqNumber, Gid, Key, Operation, PdNumber, QpNumber, QpState, Transport,
    UarNumber,
};
pub use self::status::Status;
