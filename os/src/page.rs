//! The size of a page, which on arm64 is the kernel's choice.

#![allow(unsafe_code, reason = "asks the C library")]

pub const LARGEST_PAGE: u64 = 64 << 10;

#[inline]
pub fn page_size() -> u64 {
    // SAFETY: it takes no pointer.
    if cfg!(target_arch = "x86_64") { 4096 } else { unsafe { libc::getauxval(libc::AT_PAGESZ) } }
}
