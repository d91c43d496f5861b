//! How much stack a thread has, and spare stacks for those that have too little.
//!
//! Threads with room stay on their own, because garbage collectors and debugging tools expect them there.

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::arch::call_on_stack;
use crate::valgrind::is_under_valgrind;

/// The deepest call fits in this, with the frame of a signal on top.
const NEEDED: usize = 64 << 10;
const SPARE_SIZE: usize = 256 << 10;
/// The kernel rounds this up to a page.
const GUARD_SIZE: usize = 1;

/// Holds spare stacks that are not in use. It needs no lock, and so no care across `fork`.
static SPARES: [AtomicPtr<u8>; 16] = [const { AtomicPtr::new(null_mut()) }; _];

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Bounds {
    start: usize,
    length: usize,
}

impl Bounds {
    pub const EMPTY: Self = Self { start: 0, length: 0 };
    const ANYWHERE: Self = Self { start: 1, length: usize::MAX - 1 };

    /// A stack of unknown size counts as large. So does any under Valgrind, which would warn of a switch.
    pub fn of_this_thread() -> Self {
        let (mut attributes, mut start, mut length) = (MaybeUninit::uninit(), null_mut(), 0);
        // SAFETY: the attributes are read only once they have been filled in.
        unsafe {
            if is_under_valgrind()
                || libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0
            {
                return Self::ANYWHERE;
            }
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut length);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
        Self { start: start.addr(), length }
    }

    #[inline(always)]
    pub fn contains(self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.length
    }

    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// Returns the part below which there is enough room. A coroutine's stack lies outside it.
    pub fn roomy_part(self) -> Self {
        Self { start: self.start + NEEDED, length: self.length.saturating_sub(NEEDED) }
    }
}

fn map_spare() -> Option<*mut u8> {
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
    // SAFETY: the kernel chooses the address, and the guard page is within the mapping.
    unsafe {
        let stack = mmap_anonymous(null_mut(), SPARE_SIZE, rights, flags).ok()?;
        let _ = mprotect(stack, GUARD_SIZE, MprotectFlags::empty());
        Some(stack.cast())
    }
}

/// Runs `work` on a spare stack, or where it is if there is no memory for one.
pub(super) fn on_spare(mut work: &mut dyn FnMut()) {
    extern "C" fn call(work: *mut ()) {
        // SAFETY: it is the reference below, which outlives this call.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }
    let idle = SPARES.iter().map(|slot| slot.swap(null_mut(), Acquire)).find(|stack| !stack.is_null());
    let Some(stack) = idle.or_else(map_spare) else { return work() };
    // SAFETY: the stack is this thread's alone, and its end is aligned to a page.
    unsafe { call_on_stack((&raw mut work).cast(), call, stack.add(SPARE_SIZE)) };
    if !SPARES.iter().any(|slot| slot.compare_exchange(null_mut(), stack, Release, Relaxed).is_ok()) {
        // SAFETY: nothing runs on it any more.
        let _ = unsafe { munmap(stack.cast(), SPARE_SIZE) };
    }
}
