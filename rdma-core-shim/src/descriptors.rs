//! Which of the program's descriptors are ours.
//!
//! Every `close`, `fstat` and `recv` asks, in signal handlers too, so the table takes no lock. An
//! entry holds its file's inode, since a descriptor can be closed or replaced behind our back.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use softefa_os::file_id::FileId;
use softefa_os::pid::own_pid;
use softefa_os::private_fd;
use softefa_verbs::process;

use crate::interpose::ffi_guard;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Netlink,
    /// Of completion events, or of asynchronous ones.
    Channel,
    Device {
        card: u8,
    },
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    /// The inode above the kind; zero if the descriptor is not ours.
    file: &'a AtomicU64,
    opener: &'a AtomicI32,
}

/// Linux's default ceiling on descriptors. Only the pages that are written take memory.
const MAX_DESCRIPTORS: usize = 1 << 20;
static FILES: [AtomicU64; MAX_DESCRIPTORS] = [const { AtomicU64::new(0) }; MAX_DESCRIPTORS];
static OPENERS: [AtomicI32; MAX_DESCRIPTORS] = [const { AtomicI32::new(0) }; MAX_DESCRIPTORS];

fn entry(fd: c_int) -> Option<Entry<'static>> {
    Some(Entry { file: FILES.get(fd as usize)?, opener: OPENERS.get(fd as usize)? })
}

pub fn borrow<'a>(fd: c_int) -> Option<BorrowedFd<'a>> {
    // SAFETY: it is only passed to system calls, which fail cleanly if it is not open.
    (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
}

fn encode(file: FileId, kind: Kind) -> u64 {
    file.inode << 8
        | match kind {
            Kind::Netlink => 1,
            Kind::Channel => 2,
            Kind::Device { card } => 3 + u64::from(card),
        }
}

fn record(fd: c_int, kind: Kind) {
    if let (Some(entry), Some(Ok(file))) = (entry(fd), borrow(fd).map(FileId::of)) {
        entry.opener.store(own_pid(), Relaxed);
        entry.file.store(encode(file, kind), Relaxed);
    }
}

/// Gives the descriptor to the program.
pub fn hand_over(fd: OwnedFd, kind: Kind) -> c_int {
    let fd = fd.into_raw_fd();
    record(fd, kind);
    fd
}

pub fn kind_of(fd: c_int) -> Option<Kind> {
    let encoded = entry(fd)?.file.load(Relaxed);
    let kind = match encoded as u8 {
        0 => return None,
        1 => Kind::Netlink,
        2 => Kind::Channel,
        device => Kind::Device { card: device - 3 },
    };
    (encode(FileId::of(borrow(fd)?).ok()?, kind) == encoded).then_some(kind)
}

/// What the link at `path` in `/proc` would hold in place of `target`, were the kernel's driver real.
pub fn kernels_name(path: &[u8], target: &[u8]) -> Option<Vec<u8>> {
    if let Some(number) = target.strip_prefix(b"/memfd:uverbs") {
        return Some([b"/dev/infiniband/uverbs", number.strip_suffix(b" (deleted)")?].concat());
    }
    let inode = target.strip_prefix(b"pipe:[").or(target.strip_prefix(b"socket:["))?.strip_suffix(b"]")?;
    let fd = str::from_utf8(path.rsplit(|&byte| byte == b'/').next()?).ok()?.parse().ok()?;
    let is_ours = kind_of(fd)? == Kind::Channel
        && str::from_utf8(inode).ok()?.parse() == Ok(FileId::of(borrow(fd)?).ok()?.inode);
    is_ours.then(|| b"anon_inode:[infinibandevent]".into())
}

/// Whether another process opened it. Without a system call, given the caller's own id.
pub fn is_inherited(fd: c_int, own_pid: i32) -> bool {
    entry(fd).is_some_and(|entry| entry.opener.load(Relaxed) != own_pid)
}

/// Another descriptor of the same file.
fn duplicate_of(fd: BorrowedFd) -> Option<c_int> {
    use std::os::fd::AsRawFd;
    let file = FileId::of(fd).ok()?;
    let numbers = std::fs::read_dir("/proc/thread-self/fd")
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut others = numbers.filter(|&other| other != fd.as_raw_fd());
    others.find(|&other| borrow(other).is_some_and(|other| FileId::of(other) == Ok(file)))
}

/// The program is about to close or replace `fd`.
fn closing(fd: c_int) {
    // A child of `vfork` shares this memory, and must leave its parent's devices alone.
    let Some(kind) = kind_of(fd).filter(|_| !is_inherited(fd, own_pid())) else { return };
    let (Some(entry), Some(fd)) = (entry(fd), borrow(fd)) else { return };
    entry.file.store(0, Relaxed);
    ffi_guard(|| match kind {
        Kind::Netlink => {}
        Kind::Channel => process::release(fd),
        Kind::Device { .. } => match duplicate_of(fd) {
            Some(survivor) => record(survivor, kind),
            None => process::release(fd),
        },
    });
}

/// Calls `close` for each part of the range between the descriptors that softefa keeps.
fn close_around_kept(mut first: c_uint, last: c_uint, close: impl Fn(c_uint, c_uint) -> c_int) -> c_int {
    while let Some(kept) = private_fd::next_private(first).filter(|&kept| kept <= last) {
        if kept > first && close(first, kept - 1) != 0 {
            return -1;
        } else if kept == last {
            return 0;
        }
        first = kept + 1;
    }
    close(first, last)
}

interpose! {
    fn [close](fd: c_int) -> c_int, next {
        closing(fd);
        if private_fd::is_private(fd) { 0 } else { next(fd) }
    }

    fn [close_range](first: c_uint, last: c_uint, flags: c_int) -> c_int, next {
        close_around_kept(first, last, |first, last| next(first, last, flags))
    }

    fn [closefrom](first: c_int) -> (), next {
        close_around_kept(first.max(0) as c_uint, c_uint::MAX, |first, last| {
            match last {
                c_uint::MAX => next(first as c_int),
                _ => (first..=last).for_each(|fd| _ = close(fd as c_int)),
            }
            0
        });
    }

    fn [dup2, dup3](from: c_int, to: c_int, flags: c_int) -> c_int, next {
        let is_replaced = || from != to && borrow(from).is_some_and(|from| FileId::of(from).is_ok());
        if kind_of(to).is_some() && is_replaced() {
            closing(to);
        } else if private_fd::is_private(to) && is_replaced() {
            ffi_guard(|| process::relocate(to));
        }
        next(from, to, flags)
    }
}
