//! The kernel's side of the RDMA ABI, in userspace: what `ib_uverbs` and `efa.ko` would do.
//!
//! The preloaded library turns libc calls into calls of this crate:
//!
//! | The program | Here |
//! |---|---|
//! | lists devices | [`netlink`], [`sysfs`] |
//! | opens, commands and closes a device | [`kernel`], then `uverbs` |
//! | posts and polls | [`progress`], which steps the `engine` |

mod channel;
mod context;
mod device_file;
mod engine;
mod error;
pub mod gpu;
mod history;
pub mod host;
pub mod kernel;
pub mod memory;
pub mod netlink;
pub mod node;
pub mod progress;
pub mod sysfs;
mod trace;
mod uverbs;

pub use softefa_fabric::{kept, say};

pub use error::Error;
pub use uverbs::{Effect, RDMA_VERBS_IOCTL};

const PAGE_SIZE: u64 = 4096;
