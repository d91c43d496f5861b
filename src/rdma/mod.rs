//! Uses an EFA card as any program would, through the machine's own libibverbs and libefa.
//!
//! These calls let a caller name any key and address, since the questions are about mistakes. The card can
//! still write only to a [`Region`], whose bytes are atomics.

pub mod abi;
mod device;
mod library;
mod queues;

pub use self::device::{Device, Pd, Region};
pub use self::library::{Absent, Refused};
pub use self::queues::{Cq, Qp, QpOptions, RawQueues, Target, Work};
