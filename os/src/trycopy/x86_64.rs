//! Accesses that survive a page fault, and Valgrind's client requests, on x86-64.
//!
//! Hardware pins pages and we cannot, so any DMA may meet one.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("softefa runs on x86-64 only");

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::PageFault;
use crate::abi::{MAKE_MEM_DEFINED_IF_ADDRESSABLE, RUNNING_ON_VALGRIND};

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

unsafe extern "C" {
    fn softefa_copy(to: *mut u8, from: *const u8, length: usize) -> bool;
    fn softefa_copy_in_order(to: *mut u8, from: *const u8, length: usize) -> bool;
    fn softefa_stream(to: *mut u8, from: *const u8, length: usize) -> bool;
    fn softefa_store32(to: *mut u32, value: u32) -> bool;
    fn softefa_store64(to: *mut u64, value: u64) -> bool;
    static softefa_faulted: u8;
}

/// # Safety
///
/// Whatever is mapped at `to` must be the caller's to overwrite. Either range may be unmapped.
#[inline(always)]
pub unsafe fn try_copy(to: *mut u8, from: *const u8, length: usize) -> Result<(), PageFault> {
    // SAFETY: the caller vouches for the destination, and `resume_after_fault` deals with the rest.
    if !unsafe { softefa_copy(to, from, length) } {
        return Err(PageFault);
    }
    mark_defined(to, length);
    Ok(())
}

/// # Safety
///
/// As for [`try_copy`].
pub unsafe fn try_copy_in_order(to: *mut u8, from: *const u8, length: usize) -> Result<(), PageFault> {
    // SAFETY: as for a copy.
    if !unsafe { softefa_copy_in_order(to, from, length) } {
        return Err(PageFault);
    }
    mark_defined(to, length);
    Ok(())
}

/// Copies with stores that bypass the cache. They become visible before any later store.
///
/// # Safety
///
/// As for [`try_copy`].
pub unsafe fn try_stream(to: *mut u8, from: *const u8, length: usize) -> Result<(), PageFault> {
    // SAFETY: as for a copy.
    if !unsafe { softefa_stream(to, from, length) } {
        return Err(PageFault);
    }
    mark_defined(to, length);
    Ok(())
}

/// Makes a client request, as `VALGRIND_DO_CLIENT_REQUEST_EXPR` in `valgrind.h` does. Without Valgrind
/// these instructions change nothing, and the result is zero.
fn ask_valgrind(request: usize, [first, second]: [usize; 2]) -> usize {
    let block = [request, first, second, 0, 0, 0];
    let mut result = 0;
    // SAFETY: the rotations add up to two whole turns.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &block, inout("rdx") result, options(nostack),
        );
    }
    result
}

pub fn is_under_valgrind() -> bool {
    ask_valgrind(RUNNING_ON_VALGRIND, [0, 0]) != 0
}

/// Memcheck follows a copy, and would carry undefined padding across the card.
#[inline]
fn mark_defined(start: *mut u8, length: usize) {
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
    unsafe { std::arch::asm!("mov {}, fs:[8]", out(reg) second_entry, options(nostack, readonly)) };
    TABLE.store(second_entry.wrapping_sub(DTV_ENTRY_SIZE), Ordering::Relaxed);
}

/// Makes one store, which becomes visible after all earlier ones.
///
/// # Safety
///
/// As for [`try_copy`].
#[inline(always)]
pub unsafe fn try_store32(to: *mut u32, value: u32) -> Result<(), PageFault> {
    // SAFETY: as for a copy.
    (to.is_aligned() && unsafe { softefa_store32(to, value) }).then_some(()).ok_or(PageFault)
}

/// # Safety
///
/// As for [`try_copy`].
pub unsafe fn try_store64(to: *mut u64, value: u64) -> Result<(), PageFault> {
    // SAFETY: as for a copy.
    (to.is_aligned() && unsafe { softefa_store64(to, value) }).then_some(()).ok_or(PageFault)
}

/// If the fault is in a guarded access, makes that return an error, and says so.
pub(super) fn resume_after_fault(context: &mut libc::ucontext_t) -> bool {
    let instruction = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    let guarded = softefa_copy as *const () as i64..&raw const softefa_faulted as i64;
    let is_ours = guarded.contains(instruction);
    if is_ours {
        *instruction = guarded.end;
    }
    is_ours
}

/// No unwinder gets past a call to an address that has no code, so such a call is undone while `unwind` runs.
pub(super) fn from_caller_of_bad_code(context: &mut libc::ucontext_t, address: u64, unwind: impl FnOnce()) {
    let registers = &mut context.uc_mcontext.gregs;
    let (original, [instruction, stack]) = (*registers, [libc::REG_RIP, libc::REG_RSP].map(|it| it as usize));
    let mut caller = 0i64;
    // SAFETY: a guarded copy may read any address.
    let mut pop = || unsafe { try_copy((&raw mut caller).cast(), original[stack] as *const u8, 8) };
    if original[instruction].cast_unsigned() == address && pop().is_ok() {
        registers[instruction] = caller.wrapping_sub(1);
        registers[stack] = original[stack].wrapping_add(8);
    }
    // The unwinder reads the registers from the signal's frame.
    std::hint::black_box(&mut *registers);
    unwind();
    *registers = original;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_at_every_length_and_alignment() {
        let from: Vec<u8> = (1..=251).cycle().take(600).collect();
        for (start, length) in (0..64).flat_map(|start| (0..530).map(move |length| (start, length))) {
            for copy in [try_copy, try_copy_in_order, try_stream] {
                let mut to = [0; 600];
                // SAFETY: both ranges lie within their arrays.
                unsafe { copy(to[start..].as_mut_ptr(), from[3..].as_ptr(), length) }.unwrap();
                assert_eq!(to[start..][..length], from[3..][..length]);
                assert!(to[..start].iter().chain(&to[start + length..]).all(|&byte| byte == 0));
            }
        }
    }
}
