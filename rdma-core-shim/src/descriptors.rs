//! Records which of the program's descriptors are ours.
//!
//! Every `close`, `fstat` and `recv` asks, in signal handlers too, so the table takes no lock. An
//! entry holds its file's inode, since a descriptor can be closed or replaced behind our back.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use az::{SaturatingAs, WrappingAs};
use softefa_os::caller::is_inside;
use softefa_os::file_id::FileId;
use softefa_os::lazy_table::LazyTable;
use softefa_os::pid::own_pid;
use softefa_os::private_fd;
use softefa_verbs::{Error, process};
use zerocopy::FromZeros;

use crate::ffi::ffi_guard;
use crate::heap::keep_reserve;
use crate::system_calls::own_close;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Netlink,
    /// The descriptor delivers completion events or asynchronous events.
    Channel,
    Device {
        card: u8,
    },
}

#[derive(FromZeros)]
struct Entry {
    /// This holds what [`encode`] returns, or zero if the descriptor is not ours.
    file: AtomicU64,
    opener: AtomicI32,
}

/// This is Linux's default limit on descriptors.
const MAX_DESCRIPTORS: usize = 1 << 20;
static ENTRIES: LazyTable<[Entry; MAX_DESCRIPTORS]> = LazyTable::new();
/// No descriptor above this one has ever been ours.
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

fn entry(fd: c_int) -> Option<&'static Entry> {
    ENTRIES.get()?.get(fd as usize)
}

/// Call this before a descriptor is made for the program.
pub fn prepare() -> Result<(), Error> {
    keep_reserve();
    let mapped = ENTRIES.get_or_map().map(drop);
    mapped.map_err(|cause| Error::System { step: "map the table of descriptors", cause })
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
        HIGHEST.fetch_max(fd, Relaxed);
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

pub fn card_of(fd: c_int) -> Option<usize> {
    let Kind::Device { card } = kind_of(fd)? else { return None };
    Some(card.into())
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

/// Closes those of our descriptors that lie in a range, one by one, so that they are released.
///
/// # Safety
///
/// The caller gives up the descriptors in the range.
unsafe fn close_ours(first: c_uint, last: c_uint) {
    // Closing a device may make any duplicate of it ours.
    let range = || first.saturating_as()..=HIGHEST.load(Relaxed).min(last.saturating_as());
    while let Some(fd) = range().find(|&fd| kind_of(fd).is_some()) {
        before_close(fd);
        // SAFETY: the caller gives it up.
        unsafe { own_close(fd) };
    }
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
        let close = || unsafe { if is_inside() { own_close(fd) } else { next(fd) } };
        if private_fd::is_private(fd) { 0 } else { close() }
    }

    unsafe fn close_range(next: _, first: c_uint, last: c_uint, flags: c_int) -> c_int {
        if flags == 0 {
            // SAFETY: the caller gives up the range.
            unsafe { close_ours(first, last) };
        }
        // SAFETY: each part lies within the range that the caller gives up.
        close_around_private(first, last, |first, last| unsafe { next(first, last, flags) })
    }

    unsafe fn closefrom(next: _, first: c_int) {
        let first = first.max(0).cast_unsigned();
        // SAFETY: the caller gives up the range.
        unsafe { close_ours(first, c_uint::MAX) };
        close_around_private(first, c_uint::MAX, |first, last| {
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
