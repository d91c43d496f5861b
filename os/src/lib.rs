//! Helpers for the operating system. They know nothing of EFA, and depend on no other crate of softefa.
//!
//! Most of them run inside other people's programs. They therefore make raw system calls, which do not
//! re-enter the symbols that the shim interposes.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("softefa runs only on Linux, on x86-64 and arm64");

mod abi;
pub mod atomic;
pub mod caller;
pub mod clock;
pub mod fifo;
pub mod file_id;
pub mod interfaces;
pub mod lazy_table;
pub mod loader;
pub mod namespace;
pub mod overlay;
pub mod page;
pub mod panic;
pub mod pid;
pub mod private_fd;
pub mod process_state;
pub mod process_tree;
pub mod public_files;
pub mod quantity;
pub mod scheduling;
pub mod shm;
pub mod spelling;
pub mod stderr;
pub mod sync;
pub mod thread;
pub mod trycopy;
pub mod tsan;
pub mod valgrind;
