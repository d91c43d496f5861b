//! The kernel's side of the RDMA ABI, in userspace: what `ib_uverbs` and `efa.ko` would do.
//!
//! The preloaded library turns libc calls into calls of this crate. A module uses only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | [`process`] | Holds the process's state, and decides which thread steps an engine |
//! | `uverbs` | Serves the commands on an opened device |
//! | `engine` | Joins the node's cards to the process's memory and to the fabric |
//! | [`discovery`] | Lets a program find its cards, through netlink and sysfs |
//! | [`node`] | Knows which node the process is on |
//! | `diagnostics` | Turns errors into findings, with backtraces |
//! | [`memory`] | Reaches the process's memory, as the card and the kernel would |
//! | `error`, `abi` | Say why a call was refused, and hold shared definitions |

pub mod abi;
mod diagnostics;
pub mod discovery;
mod engine;
mod error;
pub mod memory;
pub mod node;
pub mod process;
mod uverbs;

pub use engine::{EngineId, calls};
pub use error::Error;
pub use uverbs::{Effect, RDMA_VERBS_IOCTL};
