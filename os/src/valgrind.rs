//! What softefa asks of Valgrind, and tells it.

#![allow(unsafe_code, reason = "makes client requests, and reads the thread's control block")]

use std::arch::asm;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::abi::{MAKE_MEM_DEFINED_IF_ADDRESSABLE, RUNNING_ON_VALGRIND};

/// Makes a client request, as `VALGRIND_DO_CLIENT_REQUEST_EXPR` in `valgrind.h` does. Without Valgrind
/// these instructions change nothing, and the result is zero.
fn ask_valgrind(request: usize, [first, second]: [usize; 2]) -> usize {
    let block = [request, first, second, 0, 0, 0];
    let mut result = 0;
    // SAFETY: the rotations add up to two whole turns.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &block, inout("rdx") result, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ror x12, x12, 3", "ror x12, x12, 13", "ror x12, x12, 51", "ror x12, x12, 61", "orr x10, x10, x10",
            in("x4") &block, inout("x3") result, options(nostack),
        );
    }
    result
}

pub fn is_under_valgrind() -> bool {
    ask_valgrind(RUNNING_ON_VALGRIND, [0, 0]) != 0
}

/// Memcheck follows a copy, and would carry undefined padding across the card.
#[inline]
pub(crate) fn mark_defined(start: *mut u8, length: usize) {
    static MAY_BE_UNDER_MEMCHECK: AtomicBool = AtomicBool::new(true);

    #[cold]
    fn ask(start: *mut u8, length: usize) {
        // Only Memcheck answers this request with anything but zero.
        if ask_valgrind(MAKE_MEM_DEFINED_IF_ADDRESSABLE, [start as usize, length]) == 0 {
            MAY_BE_UNDER_MEMCHECK.store(false, Ordering::Relaxed);
        }
    }
    if MAY_BE_UNDER_MEMCHECK.load(Ordering::Relaxed) {
        ask(start, length);
    }
}

/// glibc points into the middle of a thread's table of thread-local storage, so memcheck calls it
/// "possibly lost" if the thread still runs at exit. This keeps a pointer to its start.
pub fn keep_thread_out_of_leak_reports() {
    #[used]
    static TABLE: AtomicUsize = AtomicUsize::new(0);
    /// This is the size of glibc's `dtv_t`, in `sysdeps/generic/dl-dtv.h`.
    const DTV_ENTRY_SIZE: usize = 16;
    let second_entry: usize;
    // SAFETY: it only reads `dtv` in the thread's control block, glibc's `tcbhead_t`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:[8]", out(reg) second_entry, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {0}, tpidr_el0", "ldr {0}, [{0}]", out(reg) second_entry, options(nostack, readonly));
    }
    TABLE.store(second_entry.wrapping_sub(DTV_ENTRY_SIZE), Ordering::Relaxed);
}
