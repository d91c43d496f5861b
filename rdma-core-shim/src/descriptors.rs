//! Records which of the program's descriptors are ours.
//!
//! Every `close`, `fstat` and `recv` asks, in signal handlers too, so the table takes no lock. An
//! entry holds its file's inode, since a descriptor can be closed or replaced behind our back.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use az::WrappingAs;
use softefa_os::file_id::FileId;
use softefa_os::pid::own_pid;
use softefa_os::private_fd;
use softefa_verbs::process;

use crate::ffi::ffi_guard;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Netlink,
    /// The descriptor delivers completion events or asynchronous events.
    Channel,
    Device {
        card: u8,
    },
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    /// This holds what [`encode`] returns, or zero if the descriptor is not ours.
    file: &'a AtomicU64,
    opener: &'a AtomicI32,
}

/// This is Linux's default limit on descriptors. Only the pages that are written take memory.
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

const CODE_NONE: u8 = 0;
const CODE_NETLINK: u8 = 1;
const CODE_CHANNEL: u8 = 2;
const CODE_FIRST_DEVICE: u8 = 3;

/// Packs the inode and a byte for the kind into one word, so that they change together.
fn encode(file: FileId, kind: Kind) -> u64 {
    let code = match kind {
        Kind::Netlink => CODE_NETLINK,
        Kind::Channel => CODE_CHANNEL,
        Kind::Device { card } => CODE_FIRST_DEVICE + card,
    };
    file.inode << u8::BITS | u64::from(code)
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
    let kind = match encoded.wrapping_as::<u8>() {
        CODE_NONE => return None,
        CODE_NETLINK => Kind::Netlink,
        CODE_CHANNEL => Kind::Channel,
        device => Kind::Device { card: device - CODE_FIRST_DEVICE },
    };
    (encode(FileId::of(borrow(fd)?).ok()?, kind) == encoded).then_some(kind)
}

/// Returns what the link at `path` in `/proc` would hold in place of `target` with a real driver.
pub fn real_link_target(path: &[u8], target: &[u8]) -> Option<Vec<u8>> {
    if let Some(number) = target.strip_prefix(b"/memfd:uverbs") {
        return Some([b"/dev/infiniband/uverbs", number.strip_suffix(b" (deleted)")?].concat());
    }
    let inode = target.strip_prefix(b"pipe:[").or(target.strip_prefix(b"socket:["))?.strip_suffix(b"]")?;
    let fd = str::from_utf8(path.rsplit(|&byte| byte == b'/').next()?).ok()?.parse().ok()?;
    let is_ours = kind_of(fd)? == Kind::Channel
        && str::from_utf8(inode).ok()?.parse() == Ok(FileId::of(borrow(fd)?).ok()?.inode);
    is_ours.then(|| b"anon_inode:[infinibandevent]".into())
}

/// Says whether another process opened `fd`. The caller passes its own id, which saves a system call.
pub fn is_inherited(fd: c_int, own_pid: i32) -> bool {
    entry(fd).is_some_and(|entry| entry.opener.load(Relaxed) != own_pid)
}

/// Finds another descriptor of the same file.
fn duplicate_of(fd: BorrowedFd) -> Option<c_int> {
    let file = FileId::of(fd).ok()?;
    let numbers = std::fs::read_dir("/proc/thread-self/fd")
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut others = numbers.filter(|&other| other != fd.as_raw_fd());
    others.find(|&other| borrow(other).is_some_and(|other| FileId::of(other) == Ok(file)))
}

/// Releases what `fd` stands for, because the program is about to close or replace it.
fn before_close(fd: c_int) {
    // A child of `vfork` shares this memory, and must leave its parent's devices alone.
    let Some(kind) = kind_of(fd).filter(|_| !is_inherited(fd, own_pid())) else { return };
    let (Some(entry), Some(fd)) = (entry(fd), borrow(fd)) else { return };
    entry.file.store(0, Relaxed);
    ffi_guard(|| match kind {
        Kind::Netlink => {}
        Kind::Channel => process::release(fd),
        Kind::Device { .. } => match duplicate_of(fd) {
            Some(duplicate) => record(duplicate, kind),
            None => process::release(fd),
        },
    });
}

/// Calls `close` for each part of the range between the descriptors that are private to softefa.
fn close_around_private(mut first: c_uint, last: c_uint, close: impl Fn(c_uint, c_uint) -> c_int) -> c_int {
    while let Some(private) = private_fd::next_private(first).filter(|&private| private <= last) {
        if private > first && close(first, private - 1) != 0 {
            return -1;
        } else if private == last {
            return 0;
        }
        first = private + 1;
    }
    close(first, last)
}

interpose!(
    unsafe fn close(next: _, fd: c_int) -> c_int {
        before_close(fd);
        // SAFETY: the arguments are the caller's own.
        if private_fd::is_private(fd) { 0 } else { unsafe { next(fd) } }
    }

    unsafe fn close_range(next: _, first: c_uint, last: c_uint, flags: c_int) -> c_int {
        // SAFETY: each part lies within the range that the caller gives up.
        close_around_private(first, last, |first, last| unsafe { next(first, last, flags) })
    }

    unsafe fn closefrom(next: _, first: c_int) {
        close_around_private(first.max(0).cast_unsigned(), c_uint::MAX, |first, last| {
            if last == c_uint::MAX {
                // SAFETY: the caller gives up these descriptors.
                unsafe { next(first.cast_signed()) };
            } else {
                for fd in first..=last {
                    // SAFETY: the caller gives up this descriptor.
                    unsafe { close(fd.cast_signed()) };
                }
            }
            0
        });
    }

    #[aliases(dup3)]
    unsafe fn dup2(next: _, from: c_int, to: c_int, flags: c_int) -> c_int {
        let is_replaced = || from != to && borrow(from).is_some_and(|from| FileId::of(from).is_ok());
        if kind_of(to).is_some() && is_replaced() {
            before_close(to);
        } else if private_fd::is_private(to) && is_replaced() {
            ffi_guard(|| process::relocate(to));
        }
        // SAFETY: the arguments are the caller's own.
        unsafe { next(from, to, flags) }
    }
);
