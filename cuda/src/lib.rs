//! A stand-in for the memory side of `libcuda`, `libcudart` and NVML: one library under all their names.
//!
//! No kernel runs, and all work is done when its call returns, so streams and events only keep time.

#![allow(unsafe_code, reason = "every function here is called from C")]

mod abi;
mod api;
mod arena;
mod context;
mod device;
mod memory;
mod shim;
mod status;
mod this_library;
