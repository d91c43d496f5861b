//! Keeps the shim's own memory out of a program's leak report.
//!
//! Memcheck calls a hash table "possibly lost", because the only pointer to it points inside it. So
//! under Valgrind the shim does not use `malloc`.

use std::alloc::{GlobalAlloc, Layout, System};

use dlmalloc::GlobalDlmalloc;
use softefa_verbs::memory::is_under_valgrind;

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

fn allocator() -> &'static dyn GlobalAlloc {
    if is_under_valgrind() { &GlobalDlmalloc } else { &System }
}

// SAFETY: a process gets the same allocator for every call, and both keep the contract.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        unsafe { allocator().alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { allocator().dealloc(block, layout) }
    }
}
