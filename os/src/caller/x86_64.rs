//! The stack pointer and the thread pointer of x86-64.

use std::arch::{asm, naked_asm};

use super::Thread;

#[inline(always)]
pub(super) fn own_thread() -> *const Thread {
    let thread;
    // SAFETY: it only reads the thread pointer and the variable's offset.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + softefa_thread@GOTTPOFF]",
            out(reg) thread,
            options(nostack, pure, readonly),
        );
    }
    thread
}

#[inline(always)]
pub(super) fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) pointer, options(nomem, nostack, preserves_flags)) };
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
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}
