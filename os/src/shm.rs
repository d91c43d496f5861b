//! A value of atomics that lives in a sealed memfd.

#![allow(unsafe_code, reason = "turns a shared mapping into a reference")]

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU8;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use zerocopy::FromBytes;

/// `T` must consist of atomics, since other processes change it at will.
pub struct Shared<T> {
    mapping: MmapRaw,
    value: PhantomData<T>,
}

/// Says what the processes that receive the descriptor may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Others {
    Read,
    Write,
}

impl<T: FromBytes + Sync> Shared<T> {
    /// The value starts as zeros, and takes memory only for the pages that are touched.
    pub fn create(name: &str, others: Others) -> io::Result<(Self, OwnedFd)> {
        let fd = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        set_file_size(&fd, size_of::<T>() as u64)?;
        rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
        let shared = Self::map(&fd, Others::Write)?;
        let no_writes = if others == Others::Read { SealFlags::FUTURE_WRITE } else { SealFlags::empty() };
        rustix::fs::fcntl_add_seals(&fd, no_writes | SealFlags::SEAL)?;
        Ok((shared, fd))
    }

    /// Refuses a file that is too short or could become so: touching it would raise SIGBUS.
    pub fn map(fd: impl AsFd, access: Others) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(&fd)?.st_size != size_of::<T>() as i64 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "not a sealed memfd of the expected size",
            ));
        }
        let fd = fd.as_fd().as_raw_fd();
        let mut options = MmapOptions::new();
        options.len(size_of::<T>());
        let mapping = match access {
            Others::Read => options.map_raw_read_only(fd),
            Others::Write => options.map_raw(fd),
        };
        let mapping = mapping.map_err(blame_mlockall)?;
        // A forked child must not hold its parent's rings, and a core dump has no use for them.
        mapping.advise(Advice::DontFork)?;
        mapping.advise(Advice::DontDump)?;
        Ok(Self { mapping, value: PhantomData })
    }
}

impl<T: FromBytes + Sync> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, as large as `T`, sealed against shrinking, and lives as
        // long as `self`. Any bytes are a valid `T`, and its fields are atomics.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}

/// `mmap` fails with EAGAIN only if the memory would have to be locked.
pub(crate) fn blame_mlockall(error: io::Error) -> io::Error {
    const CAUSE: &str = "mlockall has locked all future memory, and softefa's exceeds `ulimit -l`";
    if error.kind() == io::ErrorKind::WouldBlock { io::Error::other(CAUSE) } else { error }
}

/// Fails past `ulimit -f`, which applies to a memfd too. `ftruncate` would kill the program with SIGXFSZ.
pub fn set_file_size(fd: impl AsFd, size: u64) -> rustix::io::Result<()> {
    let is_allowed = getrlimit(Resource::Fsize).current.is_none_or(|limit| size <= limit);
    if is_allowed { rustix::fs::ftruncate(fd, size) } else { Err(rustix::io::Errno::FBIG) }
}

pub fn copy_in(from: &[u8], to: &[AtomicU8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: the lengths are equal, and atomics may be written through a shared reference. Only another
    // process can touch them meanwhile, and would spoil nothing but its own packet.
    unsafe { to.as_ptr().cast_mut().cast::<u8>().copy_from_nonoverlapping(from.as_ptr(), from.len()) }
}

pub fn copy_out(from: &[AtomicU8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: as in `copy_in`, and any bytes are valid.
    unsafe { to.as_mut_ptr().copy_from_nonoverlapping(from.as_ptr().cast(), from.len()) }
}
