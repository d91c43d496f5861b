//! The card for QEMU guests.
//!
//! [`server`] presents the cards as PCI functions. The rest makes a guest feel like a child process: a [`launcher`]
//! on the host boots it from a cached `image`, and talks to its [`init`] over a `channel`.

mod channel;
mod image;
pub mod init;
pub mod launcher;
pub mod server;

pub use image::{Arch, KernelChoice, Source};
