//! The shim's own memory.
//!
//! Rust aborts when an allocation fails, so there is a reserve for when `malloc` does. It lasts, because
//! verbs that make objects are refused by then.
//!
//! Memcheck calls a hash table "possibly lost", because the only pointer to it points inside it. So
//! under Valgrind the shim does not use `malloc`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, MutexGuard};

use dlmalloc::{Dlmalloc, GlobalDlmalloc};
use softefa_os::sync::locked;
use softefa_os::trycopy::is_under_valgrind;

/// Only the pages that are written take memory.
#[repr(align(4096))]
struct Reserve([AtomicU8; 16 << 20]);

static RESERVE: Reserve = Reserve([const { AtomicU8::new(0) }; 16 << 20]);
static RESERVE_HEAP: Mutex<Dlmalloc<WholeReserve>> =
    Mutex::new(Dlmalloc::new_with_allocator(WholeReserve { is_taken: AtomicBool::new(false) }));

struct WholeReserve {
    is_taken: AtomicBool,
}

// SAFETY: it hands out the reserve once, and never takes it back.
unsafe impl dlmalloc::Allocator for WholeReserve {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        match size <= RESERVE.0.len() && !self.is_taken.swap(true, Relaxed) {
            true => (RESERVE.0.as_ptr().cast_mut().cast(), RESERVE.0.len(), 0),
            false => (std::ptr::null_mut(), 0, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        std::ptr::null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        align_of::<Reserve>()
    }
}

fn reserve() -> MutexGuard<'static, Dlmalloc<WholeReserve>> {
    locked(&RESERVE_HEAP)
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

fn allocator() -> &'static dyn GlobalAlloc {
    if is_under_valgrind() { &GlobalDlmalloc } else { &System }
}

// SAFETY: a block goes back to the allocator that it came from, and each keeps the contract.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        unsafe {
            let block = allocator().alloc(layout);
            if block.is_null() { reserve().malloc(layout.size(), layout.align()) } else { block }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe {
            match RESERVE.0.as_ptr_range().contains(&block.cast_const().cast()) {
                true => reserve().free(block, layout.size(), layout.align()),
                false => allocator().dealloc(block, layout),
            }
        }
    }
}
