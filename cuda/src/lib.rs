//! A stand-in for the memory side of `libcuda`, `libcudart` and NVML: one library under all their names.
//!
//! No kernel runs, and all work is done when its call returns, so streams and events only keep time.

#![allow(unsafe_code, reason = "every function here is called from C")]

#[macro_use]
mod api;

mod abi;
mod arena;
mod context;
mod device;
mod lookup;
mod memory;
mod nvml;
mod pointer;
mod sharing;
mod shim;
mod status;
mod stream;
mod this_library;
mod transfer;
mod virtual_memory;
