//! A small userspace driver for EFA. Read it in this order:
//!
//! 1. `platform`: the [`Backing`] that it runs on, and its DMA memory.
//! 2. `admin`: reset, register reads and the admin queue.
//! 3. `endpoint`: a queue pair, and requests on it.
//!
//! [`probe`] uses it to send a card what Linux's driver never does.

mod admin;
mod endpoint;
mod platform;
pub mod probe;
pub mod vfio;

pub use admin::Driver;
pub use endpoint::Endpoint;
pub use platform::{Backing, DMA_BASE, DMA_BYTES, Platform};
