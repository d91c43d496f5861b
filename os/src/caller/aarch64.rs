//! The stack pointer and the thread pointer of arm64.

use std::arch::{asm, naked_asm};

use super::Thread;

#[inline(always)]
pub(super) fn own_thread() -> *const Thread {
    let thread;
    // SAFETY: it only reads the thread pointer and the variable's offset.
    unsafe {
        asm!(
            "adrp {0}, :gottprel:softefa_thread",
            "ldr {0}, [{0}, :gottprel_lo12:softefa_thread]",
            "mrs {1}, tpidr_el0",
            "add {0}, {0}, {1}",
            out(reg) thread,
            out(reg) _,
            options(nostack, pure, readonly, preserves_flags),
        );
    }
    thread
}

#[inline(always)]
pub(super) fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) pointer, options(nomem, nostack, preserves_flags)) };
    pointer
}

/// Calls `function` with `argument` on another stack. A backtrace goes on into the caller's.
///
/// # Safety
///
/// `top` is the end of enough unused memory, and is aligned to 16 bytes.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_on_stack(
    argument: *mut (),
    function: extern "C" fn(*mut ()),
    top: *mut u8,
) {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        "mov x29, sp",
        ".cfi_def_cfa x29, 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}
