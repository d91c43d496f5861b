//! The guarded accesses on x86-64, whose ordinary stores become visible in order.

use az::WrappingAs;
use libc::{REG_RIP, REG_RSP, ucontext_t};

/// So far before its return address is a place within a call.
pub const CALL_STEP: u64 = 1;

// None of these touches the stack, so a fault anywhere in them can resume at the last label.
std::arch::global_asm!(
    ".pushsection .text.softefa_copy, \"ax\", @progbits",
    ".globl softefa_copy, softefa_copy_in_order, softefa_stream, softefa_store32, softefa_store64",
    ".hidden softefa_copy, softefa_copy_in_order, softefa_stream, softefa_store32, softefa_store64",
    ".globl softefa_faulted",
    ".hidden softefa_faulted",
    ".type softefa_copy, @function",
    "softefa_copy:",
    ".cfi_startproc",
    // A string instruction is slow to start, so short copies are moves that may overlap.
    "    mov eax, 1",
    "    cmp rdx, 16",
    "    jb 5f",
    "    cmp rdx, 32",
    "    jbe 20f",
    "    cmp rdx, 64",
    "    ja 21f",
    "    movups xmm0, [rsi + 16]",
    "    movups xmm1, [rsi + rdx - 32]",
    "    movups [rdi + 16], xmm0",
    "    movups [rdi + rdx - 32], xmm1",
    "20: movups xmm0, [rsi]",
    "    movups xmm1, [rsi + rdx - 16]",
    "    movups [rdi], xmm0",
    "    movups [rdi + rdx - 16], xmm1",
    "    ret",
    "21: cmp rdx, 512",
    "    ja 7f",
    "    lea rcx, [rdx - 16]",
    "    xor edx, edx",
    "    jmp 6f",
    "4:  movups xmm0, [rsi + rdx]",
    "    movups [rdi + rdx], xmm0",
    "    add rdx, 16",
    "6:  cmp rdx, rcx",
    "    jb 4b",
    "    movups xmm0, [rsi + rcx]",
    "    movups [rdi + rcx], xmm0",
    "    ret",
    "5:  cmp rdx, 8",
    "    jb 7f",
    "    mov rcx, [rsi]",
    "    mov r8, [rsi + rdx - 8]",
    "    mov [rdi], rcx",
    "    mov [rdi + rdx - 8], r8",
    "    ret",
    "7:  mov rcx, rdx",
    "    rep movsb",
    "    ret",
    // The stores of a string instruction may become visible in any order, and these may not.
    "softefa_copy_in_order:",
    "    cmp rdx, 16",
    "    jb 2f",
    "    test dil, 15",
    "    jnz 2f",
    "    movups xmm0, [rsi]",
    "    movaps [rdi], xmm0",
    "    add rsi, 16",
    "    add rdi, 16",
    "    sub rdx, 16",
    "    jmp softefa_copy_in_order",
    "2:  sub rdx, 1",
    "    jb 3f",
    "    movsb",
    "    jmp softefa_copy_in_order",
    "3:  mov eax, 1",
    "    ret",
    // Only whole cache lines bypass the cache well, so the ends are copied as usual.
    "softefa_stream:",
    "    mov rcx, rdi",
    "    neg rcx",
    "    and ecx, 63",
    "    cmp rdx, rcx",
    "    jb softefa_copy",
    "    sub rdx, rcx",
    "    rep movsb",
    "    jmp 9f",
    "8:  movups xmm0, [rsi]",
    "    movups xmm1, [rsi + 16]",
    "    movups xmm2, [rsi + 32]",
    "    movups xmm3, [rsi + 48]",
    "    movntps [rdi], xmm0",
    "    movntps [rdi + 16], xmm1",
    "    movntps [rdi + 32], xmm2",
    "    movntps [rdi + 48], xmm3",
    "    add rsi, 64",
    "    add rdi, 64",
    "    sub rdx, 64",
    "9:  cmp rdx, 64",
    "    jae 8b",
    "    sfence",
    "    jmp softefa_copy",
    "softefa_store32:",
    "    mov [rdi], esi",
    "    mov eax, 1",
    "    ret",
    "softefa_store64:",
    "    mov [rdi], rsi",
    "    mov eax, 1",
    "    ret",
    "softefa_faulted:",
    "    xor eax, eax",
    "    ret",
    ".cfi_endproc",
    ".size softefa_copy, . - softefa_copy",
    ".popsection",
);

pub fn instruction(context: &ucontext_t) -> u64 {
    context.uc_mcontext.gregs[REG_RIP as usize].wrapping_as()
}

pub fn set_instruction(context: &mut ucontext_t, address: u64) {
    context.uc_mcontext.gregs[REG_RIP as usize] = address.wrapping_as();
}

/// Takes back the call that the thread has just made, and returns its return address.
pub fn undo_call(context: &mut ucontext_t) -> Option<u64> {
    let (stack, mut next) = (&mut context.uc_mcontext.gregs[REG_RSP as usize], 0u64);
    // SAFETY: a guarded copy may read any address.
    unsafe { super::try_copy((&raw mut next).cast(), *stack as *const u8, 8) }.ok()?;
    *stack = stack.wrapping_add(8);
    Some(next)
}
