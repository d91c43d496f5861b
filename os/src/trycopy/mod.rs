//! Copies that turn a page fault into an error, as the kernel's `copy_from_user` does.
//!
//! There is one file of routines for each architecture. [`signal`] has the handler that makes them return.

#![allow(unsafe_code, reason = "copies to addresses that a program chose, and handles SIGSEGV")]

pub mod signal;
mod x86_64;

pub use self::x86_64::{
    is_under_valgrind, keep_thread_out_of_leak_reports, try_copy, try_copy_in_order, try_store32,
    try_store64, try_stream,
};

/// One of the two ranges is not mapped with the rights that the copy needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageFault;
