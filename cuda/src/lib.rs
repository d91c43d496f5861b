//! A stand-in for the memory side of `libcuda`, `libcudart`, NVML and GDRCopy: one library, to which a stub
//! for each of their other sonames leads.
//!
//! No kernel runs. All work is done when its call returns, except that under `--check` it waits on its
//! stream.

#![allow(unsafe_code, reason = "every function here is called from C")]

mod abi;
mod api;
mod arena;
mod call;
mod context;
mod device;
mod export;
mod memory;
mod pages;
mod pinned;
mod shim;
mod status;
mod stream;
mod this_library;
mod transfer;
