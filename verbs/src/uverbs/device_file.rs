//! The file behind an opened device.
//!
//! It is a memfd, and an mmap key is an offset in it. So libefa's `mmap` needs no wrapper, which
//! matters because Open MPI, UCX and libfabric all patch or bypass one.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use softefa_device_model::platform::{Address, Backing, BufferId};
use softefa_os::page::page_size;

use crate::Error;
use crate::error::Step;
use crate::memory::ProcessMemory;

pub(crate) fn create(card: usize, close_on_exec: bool) -> Result<OwnedFd, Error> {
    let flags = if close_on_exec { MemfdFlags::CLOEXEC } else { MemfdFlags::empty() };
    let create = || {
        let fd = rustix::fs::memfd_create(format!("uverbs{card}"), flags | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL)?;
        // At this position a stray `write` fails with EINVAL, and does not land in a ring.
        rustix::fs::seek(&fd, SeekFrom::Start(i64::MAX as u64)).map(|_| fd)
    };
    create().step("make the device file")
}

/// The pages of one queue. Offsets are never used twice, so a stale mapping reaches no new queue.
#[derive(Clone, Copy)]
pub(crate) struct Area {
    offset: u64,
    length: u64,
    buffer: BufferId,
}

impl Area {
    pub fn allocate(file: BorrowedFd, memory: &mut ProcessMemory, length: u64) -> Result<Self, Error> {
        let size = rustix::fs::fstat(file).step("size the device file")?.st_size as u64;
        let offset = size.max(1).next_multiple_of(page_size());
        softefa_os::shm::set_file_size(file, offset + length).step("grow the device file")?;
        Ok(Self { offset, length, buffer: memory.map(file, offset, length, true)? })
    }

    pub fn free(self, file: BorrowedFd, memory: &mut ProcessMemory) {
        memory.unmap(self.buffer);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the pages go when the file does.
        let _ = rustix::fs::fallocate(file, punch, self.offset, self.length);
    }

    /// Returns where the card finds the byte at `offset`.
    pub fn address(self, offset: u64) -> Address {
        Address { backing: Backing::Buffer(self.buffer), offset }
    }

    /// Returns the key with which the program maps the page at `offset`.
    pub fn mmap_key(self, offset: u64) -> u64 {
        self.offset + offset
    }
}
