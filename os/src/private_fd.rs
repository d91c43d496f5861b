//! Descriptors that softefa keeps open inside someone else's program.
//!
//! The program does not know of them, and may close them or take their numbers. The shim asks here
//! before it lets that happen, in signal handlers too, so the table takes no lock. A raw system call
//! gets past the shim; each use therefore checks that the number still means the same file.

#![allow(unsafe_code, reason = "a descriptor's number lives in a table, where it can be changed")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use zerocopy::FromZeros;

use crate::lazy_table::LazyTable;
use crate::pid::own_pid;

/// This is above the numbers that programs choose for themselves, or expect to get next.
const PREFERRED_MINIMUM: RawFd = 256;
const FALLBACK_MINIMUM: RawFd = 3;

#[derive(FromZeros)]
struct Entry {
    /// This is the owning process, or zero if the entry is free. A child of `vfork` shares the table.
    owner: AtomicI32,
    number: AtomicI32,
    file: AtomicU64,
}

static ENTRIES: LazyTable<[Entry; 1 << 15]> = LazyTable::new();
/// No entry from here on was ever taken.
static END: AtomicUsize = AtomicUsize::new(0);

fn identify(fd: BorrowedFd) -> Result<u64, Errno> {
    rustix::fs::fstat(fd).map(|stat| stat.st_dev.rotate_right(24) ^ stat.st_ino)
}

fn duplicate(fd: BorrowedFd) -> Result<OwnedFd, Errno> {
    fcntl_dupfd_cloexec(fd, PREFERRED_MINIMUM).or_else(|_| fcntl_dupfd_cloexec(fd, FALLBACK_MINIMUM))
}

impl Entry {
    fn get(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the number is never negative, and only goes to system calls, which fail cleanly if
        // it is not open.
        let fd = unsafe { BorrowedFd::borrow_raw(self.number.load(SeqCst)) };
        (identify(fd) == Ok(self.file.load(SeqCst))).then_some(fd)
    }
}

pub struct PrivateFd(&'static Entry);

impl PrivateFd {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let file = identify(fd.as_fd())?;
        let pid = own_pid();
        let claim = |entry: &Entry| entry.owner.compare_exchange(0, pid, SeqCst, SeqCst).is_ok();
        let entries = ENTRIES.get_or_map()?;
        let index = entries.iter().position(claim).ok_or(Errno::MFILE)?;
        END.fetch_max(index + 1, SeqCst);
        entries[index].file.store(file, SeqCst);
        entries[index].number.store(duplicate(fd.as_fd()).unwrap_or(fd).into_raw_fd(), SeqCst);
        Ok(Self(&entries[index]))
    }

    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.get().ok_or_else(|| io::Error::other("the program has closed a descriptor of softefa's"))
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let is_open = self.0.get().is_some();
        let number = self.0.number.swap(RawFd::MAX, SeqCst);
        self.0.owner.store(0, SeqCst);
        if is_open {
            // SAFETY: it is still the file that `new` was given, and nothing else owns it.
            drop(unsafe { OwnedFd::from_raw_fd(number) });
        }
    }
}

fn entries_among(numbers: impl Fn(RawFd) -> bool) -> impl Iterator<Item = &'static Entry> {
    let used = ENTRIES.get().into_iter().flatten().take(END.load(SeqCst));
    let candidates = used.filter(move |it| numbers(it.number.load(SeqCst)));
    candidates.filter(|it| it.owner.load(SeqCst) == own_pid() && it.get().is_some())
}

pub fn is_private(number: RawFd) -> bool {
    entries_among(|it| it == number).next().is_some()
}

/// Returns the lowest private descriptor that is at least `first`.
pub fn next_private(first: u32) -> Option<u32> {
    entries_among(|it| it as u32 >= first).map(|it| it.number.load(SeqCst) as u32).min()
}

/// Moves a private descriptor to another number. The old one stays open, for the caller to replace.
pub fn relocate(number: RawFd) {
    for entry in entries_among(|it| it == number) {
        if let Some(Ok(moved)) = entry.get().map(duplicate) {
            entry.number.store(moved.into_raw_fd(), SeqCst);
        }
    }
}
