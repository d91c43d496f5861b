//! Copies that turn a page fault into an error, as the kernel's `copy_from_user` does.
//!
//! Hardware pins pages and we cannot, so any DMA may meet one. There is one file of routines for each
//! architecture. [`signal`] has the handler that makes them return.

#![allow(unsafe_code, reason = "copies to addresses that a program chose, and handles SIGSEGV")]

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
pub mod signal;

use crate::valgrind::mark_defined;

/// One of the two ranges is not mapped with the rights that the copy needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageFault;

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

/// Copies so that no byte becomes visible before an earlier one.
///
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

/// Copies with stores that bypass the cache, where the CPU needs to be told. They are ordered like any others.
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
fn resume_after_fault(context: &mut libc::ucontext_t) -> bool {
    let guarded = softefa_copy as *const () as u64..&raw const softefa_faulted as u64;
    let is_ours = guarded.contains(&arch::instruction(context));
    if is_ours {
        arch::set_instruction(context, guarded.end);
    }
    is_ours
}

/// No unwinder gets past a call to an address that has no code, so such a call is undone while `unwind` runs.
fn from_caller_of_bad_code(context: &mut libc::ucontext_t, address: u64, unwind: impl FnOnce()) {
    let original = context.uc_mcontext;
    if arch::instruction(context) == address
        && let Some(next) = arch::undo_call(context)
    {
        arch::set_instruction(context, next.wrapping_sub(arch::CALL_STEP));
    }
    // The unwinder reads the registers from the signal's frame.
    std::hint::black_box(&mut *context);
    unwind();
    context.uc_mcontext = original;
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

    #[test]
    fn each_access_returns_an_error_at_a_fault() {
        signal::install(|_| ());
        let (mut buffer, nowhere) = ([0u8; 700], std::ptr::without_provenance_mut::<u8>(64));
        // SAFETY: the buffer is long enough, and nothing is mapped at the other address.
        unsafe {
            for copy in [try_copy, try_copy_in_order, try_stream] {
                for length in [1, 8, 16, 40, 100, 700] {
                    assert_eq!(copy(nowhere, buffer.as_ptr(), length), Err(PageFault));
                    assert_eq!(copy(buffer.as_mut_ptr(), nowhere, length), Err(PageFault));
                }
            }
            assert_eq!([try_store32(nowhere.cast(), 1), try_store64(nowhere.cast(), 1)], [Err(PageFault); 2]);
        }
    }
}
