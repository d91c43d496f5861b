//! A copy that survives a page fault. Hardware pins pages and we cannot, so any DMA may meet one.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("softefa runs on x86-64 only");

use softefa_device_model::DmaFault;

std::arch::global_asm!(
    ".pushsection .text.softefa_copy, \"ax\", @progbits",
    ".globl softefa_copy, softefa_copy_access, softefa_copy_faulted",
    ".hidden softefa_copy, softefa_copy_access, softefa_copy_faulted",
    ".type softefa_copy, @function",
    "softefa_copy:",
    ".cfi_startproc",
    "    mov rcx, rdx",
    "softefa_copy_access:",
    "    rep movsb",
    "    mov eax, 1",
    "    ret",
    "softefa_copy_faulted:",
    "    xor eax, eax",
    "    ret",
    ".cfi_endproc",
    ".size softefa_copy, . - softefa_copy",
    ".popsection",
);

unsafe extern "C" {
    fn softefa_copy(to: *mut u8, from: *const u8, length: usize) -> bool;
    static softefa_copy_access: u8;
    static softefa_copy_faulted: u8;
}

/// # Safety
///
/// Whatever is mapped at `to` must be the caller's to overwrite. Either range may be unmapped.
pub(super) unsafe fn guarded_copy(to: *mut u8, from: *const u8, length: usize) -> Result<(), DmaFault> {
    // SAFETY: the caller vouches for the destination, and `resume_after_fault` deals with the rest.
    if unsafe { softefa_copy(to, from, length) } { Ok(()) } else { Err(DmaFault) }
}

/// If the fault is in [`guarded_copy`], makes that return an error, and says so.
pub(super) fn resume_after_fault(context: &mut libc::ucontext_t) -> bool {
    let instruction = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    let is_ours = *instruction == &raw const softefa_copy_access as i64;
    if is_ours {
        *instruction = &raw const softefa_copy_faulted as i64;
    }
    is_ours
}
