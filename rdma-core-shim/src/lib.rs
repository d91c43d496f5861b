//! The preloaded library: interposed C symbols, and nothing else.
//!
//! It runs in other people's processes, so it does nothing until an RDMA path is touched, writes nothing
//! to stdout, and lets no panic into C. It must never export `mmap`, `munmap` or `madvise`, because
//! the memory hooks of Open MPI and libfabric would patch those in place of libc's.

#![allow(unsafe_code, reason = "every function here is called from C, or calls it")]

#[macro_use]
mod interpose;

mod abi;
mod bypasses;
mod conflicts;
mod descriptors;
mod device;
mod efadv;
mod ffi;
mod gpu;
mod heap;
mod hosts;
mod libfabric;
mod libibverbs;
mod linkage;
mod loaded_libfabric;
mod netlink;
mod paths;
mod refusals;
mod run;
mod signals;
mod substitutes;
mod system_calls;
mod trampoline;

/// ASan refuses to start after another library, which might hide `malloc` from it. This library does not.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
