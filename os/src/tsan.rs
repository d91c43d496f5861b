//! What softefa tells ThreadSanitizer, in a program that was built with it.
//!
//! The sanitizer sees softefa's calls of `malloc` and `memcpy`, but not its locks, so those calls are hidden
//! from it. It is shown a device instead: a thread of its own, which every post comes before and every
//! completion comes after. As with sockets, which the sanitizer treats in the same way, that orders more than
//! it must. A race may therefore be missed, but none is made up.

#![allow(unsafe_code, reason = "calls the sanitizer's runtime")]

use std::ffi::{c_char, c_int, c_uint};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::sync::locked;

/// This is `__tsan_switch_to_fiber_no_sync`.
const NO_SYNC: c_uint = 1;

macro_rules! runtime {
    ($($field:ident = $symbol:literal: $type:ty,)*) => {
        /// These are from `sanitizer/tsan_interface.h`, and from the runtime's `tsan_interface.h` and
        /// `tsan_interface_ann.cpp`. A fiber is an address.
        #[repr(C)]
        struct Runtime { $($field: $type,)* }

        // The loader fills in weak references, or leaves them null, so no program pays for a look-up.
        std::arch::global_asm!(
            ".pushsection .data.rel.ro.softefa_tsan, \"aw\", %progbits",
            ".balign 8",
            ".globl softefa_tsan",
            ".hidden softefa_tsan",
            "softefa_tsan:",
            $(concat!(".weak ", $symbol), concat!(".quad ", $symbol),)*
            ".popsection",
        );
    };
}

runtime! {
    create_fiber = "__tsan_create_fiber": unsafe extern "C" fn(c_uint) -> usize,
    current_fiber = "__tsan_get_current_fiber": unsafe extern "C" fn() -> usize,
    switch_to_fiber = "__tsan_switch_to_fiber": unsafe extern "C" fn(usize, c_uint),
    set_fiber_name = "__tsan_set_fiber_name": unsafe extern "C" fn(usize, *const c_char),
    acquire = "__tsan_acquire": unsafe extern "C" fn(&AtomicBool),
    release = "__tsan_release": unsafe extern "C" fn(&AtomicBool),
    read_range = "__tsan_read_range": unsafe extern "C" fn(u64, usize),
    write_range = "__tsan_write_range": unsafe extern "C" fn(u64, usize),
    begin_ignoring = "AnnotateIgnoreReadsBegin": unsafe extern "C" fn(*const c_char, c_int),
    end_ignoring = "AnnotateIgnoreReadsEnd": unsafe extern "C" fn(*const c_char, c_int),
}

unsafe extern "C" {
    static softefa_tsan: usize;
}

/// Says whether a post has been seen. Its address stands for the device in the sanitizer's ordering.
static HAS_POSTED: AtomicBool = AtomicBool::new(false);
static IS_DMA_HIDDEN: AtomicBool = AtomicBool::new(false);
static DEVICE_FIBER: Mutex<Option<usize>> = Mutex::new(None);

#[inline(always)]
fn runtime() -> Option<&'static Runtime> {
    // SAFETY: the table never changes. A runtime that has fibers, the newest of these functions, has them all.
    unsafe { (softefa_tsan != 0).then(|| &*(&raw const softefa_tsan).cast()) }
}

#[inline(always)]
pub fn is_present() -> bool {
    runtime().is_some()
}

/// Hides the memory accesses of `work`. What it locks and unlocks is still seen.
pub fn unseen<T>(work: impl FnOnce() -> T) -> T {
    let Some(runtime) = runtime() else { return work() };
    // SAFETY: the arguments only name a place in the source.
    unsafe { (runtime.begin_ignoring)(c"softefa".as_ptr(), 0) };
    let result = work();
    // SAFETY: as above.
    unsafe { (runtime.end_ignoring)(c"softefa".as_ptr(), 0) };
    result
}

/// Orders what this thread has done before what the device does next.
#[inline(always)]
pub fn before_post() {
    if let Some(runtime) = runtime() {
        HAS_POSTED.store(true, Relaxed);
        // SAFETY: the address is only a key.
        unsafe { (runtime.release)(&HAS_POSTED) };
    }
}

/// Orders all posts, and what the device has done, before what this thread does next.
#[inline(always)]
pub fn after_completion() {
    if let Some(runtime) = runtime() {
        // SAFETY: the address is only a key.
        unsafe { (runtime.acquire)(&HAS_POSTED) };
    }
}

/// Stops showing DMA, because the program may post or learn of completions where softefa cannot see it.
pub fn hide_dma() {
    IS_DMA_HIDDEN.store(true, Relaxed);
}

/// Shows that the device has read or written a buffer that the program has posted.
pub fn show_dma(address: u64, length: usize, is_write: bool) {
    let is_shown = HAS_POSTED.load(Relaxed) && !IS_DMA_HIDDEN.load(Relaxed);
    let Some(runtime) = runtime().filter(|_| is_shown) else { return };
    let mut fiber = locked(&DEVICE_FIBER);
    // SAFETY: the lock lets one thread at a time be the fiber, and the range has just been reached.
    unsafe {
        let device = *fiber.get_or_insert_with(|| {
            let device = (runtime.create_fiber)(0);
            (runtime.set_fiber_name)(device, c"EFA card".as_ptr());
            device
        });
        let own = (runtime.current_fiber)();
        (runtime.switch_to_fiber)(device, NO_SYNC);
        (runtime.acquire)(&HAS_POSTED);
        (if is_write { runtime.write_range } else { runtime.read_range })(address, length);
        (runtime.release)(&HAS_POSTED);
        (runtime.switch_to_fiber)(own, NO_SYNC);
    }
}
