//! The parts of Linux's memory ABI that `libc` lacks. All have their upstream names.

/// This is from `linux/mempolicy.h`.
pub const MPOL_F_ADDR: usize = 1 << 1;

// The rest is from `linux/fs.h`.
pub const PROCMAP_QUERY: u64 = 0xc068_6611;
pub const PROCMAP_QUERY_VMA_READABLE: u64 = 1 << 0;
pub const PROCMAP_QUERY_VMA_WRITABLE: u64 = 1 << 1;
pub const PROCMAP_QUERY_VMA_SHARED: u64 = 1 << 3;

/// This is the head of `struct procmap_query`. The kernel reads and writes only `size` bytes.
#[derive(Default)]
#[repr(C)]
pub struct ProcmapQuery {
    pub size: u64,
    pub query_flags: u64,
    pub query_addr: u64,
    pub vma_start: u64,
    pub vma_end: u64,
    pub vma_flags: u64,
    pub vma_page_size: u64,
    pub vma_offset: u64,
    pub inode: u64,
    pub dev_major: u32,
    pub dev_minor: u32,
}
