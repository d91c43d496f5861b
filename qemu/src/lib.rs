//! The card for QEMU guests.
//!
//! [`server`] is the PCI function. The rest makes a guest feel like a child process: a [`monitor`]
//! on the host boots it from a cached `image`, and talks to its [`init`] over a `channel`.

mod channel;
mod image;
pub mod init;
pub mod monitor;
pub mod process_tree;
pub mod server;

pub use image::KernelChoice;
