//! The stack pointer and the thread pointer of x86-64.

use std::arch::{asm, global_asm, naked_asm};

use super::Thread;

// A library's `thread_local!` goes through `__tls_get_addr`, which may allocate and so is not safe in a signal
// handler. This variable uses the initial-exec model, which a preloaded library may.
global_asm!(
    ".pushsection .tbss.softefa_thread, \"awT\", @nobits",
    ".balign {align}",
    ".globl softefa_thread",
    ".hidden softefa_thread",
    ".type softefa_thread, @object",
    "softefa_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

#[inline(always)]
pub(super) fn with_own_thread<T>(act: impl FnOnce(&Thread) -> T) -> T {
    let thread: *const Thread;
    // SAFETY: this is the address of the calling thread's variable, for which all zeros is a valid value.
    act(unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + softefa_thread@GOTTPOFF]",
            out(reg) thread,
            options(nostack, pure, readonly),
        );
        &*thread
    })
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
