//! The guarded accesses on arm64, where only a release store waits for earlier accesses.

use libc::ucontext_t;

/// So far before its return address is a place within a call.
pub const CALL_STEP: u64 = 4;
const LINK_REGISTER: usize = 30;

// None of these touches the stack or the link register, so a fault anywhere in them can resume at the last label.
std::arch::global_asm!(
    ".pushsection .text.softefa_copy, \"ax\", %progbits",
    ".balign 16",
    ".globl softefa_copy, softefa_copy_in_order, softefa_stream, softefa_store32, softefa_store64",
    ".hidden softefa_copy, softefa_copy_in_order, softefa_stream, softefa_store32, softefa_store64",
    ".globl softefa_faulted",
    ".hidden softefa_faulted",
    ".type softefa_copy, %function",
    // These CPUs notice a stream of stores by themselves.
    "softefa_stream:",
    "softefa_copy:",
    ".cfi_startproc",
    "1:  cmp x2, 32",
    "    b.lo 2f",
    "    ldp q0, q1, [x1], 32",
    "    stp q0, q1, [x0], 32",
    "    sub x2, x2, 32",
    "    b 1b",
    "2:  cmp x2, 8",
    "    b.lo 3f",
    "    ldr x3, [x1], 8",
    "    str x3, [x0], 8",
    "    sub x2, x2, 8",
    "    b 2b",
    "3:  cbz x2, 5f",
    "    ldrb w3, [x1], 1",
    "    strb w3, [x0], 1",
    "    sub x2, x2, 1",
    "    b 3b",
    "softefa_copy_in_order:",
    "    cmp x2, 8",
    "    b.lo 4f",
    "    tst x0, 7",
    "    b.ne 4f",
    "    ldr x3, [x1], 8",
    "    stlr x3, [x0]",
    "    add x0, x0, 8",
    "    sub x2, x2, 8",
    "    b softefa_copy_in_order",
    "4:  cbz x2, 5f",
    "    ldrb w3, [x1], 1",
    "    stlrb w3, [x0]",
    "    add x0, x0, 1",
    "    sub x2, x2, 1",
    "    b softefa_copy_in_order",
    "softefa_store32:",
    "    stlr w1, [x0]",
    "    b 5f",
    "softefa_store64:",
    "    stlr x1, [x0]",
    "5:  mov w0, 1",
    "    ret",
    "softefa_faulted:",
    "    mov w0, 0",
    "    ret",
    ".cfi_endproc",
    ".size softefa_copy, . - softefa_copy",
    ".popsection",
);

pub fn instruction(context: &ucontext_t) -> u64 {
    context.uc_mcontext.pc
}

pub fn set_instruction(context: &mut ucontext_t, address: u64) {
    context.uc_mcontext.pc = address;
}

/// Takes back the call that the thread has just made, and returns its return address.
pub fn undo_call(context: &mut ucontext_t) -> Option<u64> {
    Some(context.uc_mcontext.regs[LINK_REGISTER])
}
