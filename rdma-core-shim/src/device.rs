//! Opens `/dev/infiniband/uverbsN`, serves its ioctls, and makes it look like a character device.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

use az::{Az, WrappingAs};
use softefa_fabric::topology::ibdev::device_number;
use softefa_verbs::node::Node;
use softefa_verbs::{Effect, Error, RDMA_VERBS_IOCTL, process};

use crate::descriptors::{self, Kind, card_of};
use crate::ffi::system_call;
use crate::linkage::load_unwinder;
use crate::{libfabric, libibverbs};

const MODE: u32 = libc::S_IFCHR | 0o666;

pub fn open(card: usize, flags: c_int) -> c_int {
    system_call(|| {
        let node = Node::current().ok_or(Error::NoSuchCard(card))?;
        descriptors::prepare()?;
        load_unwinder();
        let fd = process::open(node, card, flags & libc::O_CLOEXEC != 0)?;
        if node.callers_make_progress() {
            libfabric::hook_providers();
        }
        Ok(descriptors::hand_over(fd, Kind::Device { card: card.az() }))
    })
}

/// A structure that one of the `stat` functions fills in.
pub trait Status {
    fn show_as_device(&mut self, card: usize);
}

impl Status for libc::stat {
    fn show_as_device(&mut self, card: usize) {
        let (major, minor) = device_number(card);
        self.st_mode = MODE;
        self.st_rdev = libc::makedev(major, minor);
        self.st_size = 0;
    }
}

impl Status for libc::statx {
    fn show_as_device(&mut self, card: usize) {
        self.stx_mode = MODE.az();
        self.stx_size = 0;
        (self.stx_rdev_major, self.stx_rdev_minor) = device_number(card);
    }
}

/// Corrects `status` if a `stat` function has succeeded on a card, and passes its `result` on.
///
/// # Safety
///
/// `status` is what that function filled in.
pub unsafe fn patch_stat(result: c_int, status: *mut impl Status, card: Option<usize>) -> c_int {
    if result == 0
        && let Some(card) = card
    {
        // SAFETY: the call succeeded, so the pointer is good.
        unsafe { (*status).show_as_device(card) };
    }
    result
}

interpose!(
    #[aliases(fstat64)]
    unsafe fn fstat(next: _, fd: c_int, status: *mut libc::stat) -> c_int {
        // SAFETY: the arguments are the caller's own, and `next` fills in `status`.
        unsafe { patch_stat(next(fd, status), status, card_of(fd)) }
    }

    #[version = "GLIBC_2.2.5"]
    #[aliases(__fxstat64 = "GLIBC_2.2.5")]
    unsafe fn __fxstat(next: _, abi: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
        // SAFETY: the arguments are the caller's own, and `next` fills in `status`.
        unsafe { patch_stat(next(abi, fd, status), status, card_of(fd)) }
    }

    unsafe fn ioctl(next: _, fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        // The kernel, too, reads only the low half of the request.
        if u64::from(request.wrapping_as::<u32>()) == RDMA_VERBS_IOCTL
            && let Some(file) = descriptors::borrow(fd)
            && is_device(fd)
        {
            // SAFETY: the caller lets the kernel write to every address in the request.
            system_call(|| unsafe { verbs_ioctl(file, argument) })
        } else {
            // SAFETY: the arguments are the caller's own.
            unsafe { next(fd, request, argument) }
        }
    }
);

/// # Safety
///
/// The requirements are those of [`process::ioctl`].
unsafe fn verbs_ioctl(file: BorrowedFd, header: *mut c_void) -> Result<c_int, Error> {
    let fd = file.as_raw_fd();
    // SAFETY: the caller makes the same promise.
    match unsafe { process::ioctl(file, header as u64) }? {
        Effect::None => {}
        Effect::Channel(channel) => {
            descriptors::hand_over(channel, Kind::Channel);
        }
        Effect::CqMade { cookie } => libibverbs::wrap_context_of(fd, cookie),
        Effect::QpInUse { cookie, handle, engine } => {
            libfabric::note_engine(engine);
            libibverbs::wrap_queue_pair(fd, cookie, handle, engine);
        }
    }
    Ok(0)
}

/// Also checks the file's name, because the table lacks duplicates and what came through `exec`.
fn is_device(fd: c_int) -> bool {
    let has_device_name = || {
        std::fs::read_link(format!("/proc/thread-self/fd/{fd}"))
            .is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:uverbs"))
    };
    card_of(fd).is_some() || has_device_name()
}
