//! Allocates the shim's own memory.
//!
//! Rust aborts when an allocation fails, so there is a reserve for when `malloc` does. The reserve is
//! enough, because verbs that create objects are refused by then.
//!
//! Memcheck calls a hash table "possibly lost", because the only pointer to it points inside it. So
//! under Valgrind the shim does not use `malloc`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, MutexGuard};

use dlmalloc::{Dlmalloc, GlobalDlmalloc};
use softefa_os::lazy_table::LazyTable;
use softefa_os::sync::locked;
use softefa_os::valgrind::is_under_valgrind;

const RESERVE_SIZE: usize = 16 << 20;
/// The reserve never grows or shrinks, so this need not be the kernel's.
const PAGE_SIZE: usize = 4096;

static RESERVE: LazyTable<[AtomicU8; RESERVE_SIZE]> = LazyTable::new();
static RESERVE_HEAP: Mutex<Dlmalloc<WholeReserve>> =
    Mutex::new(Dlmalloc::new_with_allocator(WholeReserve { is_taken: AtomicBool::new(false) }));

struct WholeReserve {
    is_taken: AtomicBool,
}

// SAFETY: it hands out the reserve once, and never takes it back.
unsafe impl dlmalloc::Allocator for WholeReserve {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        match RESERVE.get().filter(|_| size <= RESERVE_SIZE && !self.is_taken.swap(true, Relaxed)) {
            Some(reserve) => (reserve.as_ptr().cast_mut().cast(), RESERVE_SIZE, 0),
            None => (std::ptr::null_mut(), 0, 0),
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
        PAGE_SIZE
    }
}

/// Call this when the program turns out to use cards. If there is no room, the shim does without.
pub fn keep_reserve() {
    let _ = RESERVE.get_or_map();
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
        // SAFETY: the caller promises that the layout is not empty.
        let block = unsafe { allocator().alloc(layout) };
        // SAFETY: the size and alignment are those of a valid layout.
        if block.is_null() { unsafe { reserve().malloc(layout.size(), layout.align()) } } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if RESERVE.get().is_some_and(|reserve| reserve.as_ptr_range().contains(&block.cast_const().cast())) {
            // SAFETY: the block came from the reserve, with this layout.
            unsafe { reserve().free(block, layout.size(), layout.align()) }
        } else {
            // SAFETY: the block came from the allocator, with this layout.
            unsafe { allocator().dealloc(block, layout) }
        }
    }
}
