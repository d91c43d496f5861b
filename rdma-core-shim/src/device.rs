//! `/dev/infiniband/uverbsN`: opening it, commanding it, and making it look like a character device.

use std::ffi::{c_int, c_ulong, c_void};

use softefa_fabric::topology::ibdev::device_number;
use softefa_verbs::node::Node;
use softefa_verbs::{Effect, Error, RDMA_VERBS_IOCTL, process};

use crate::descriptors::{self, Kind};
use crate::interpose::system_call;
use crate::libibverbs;

const MODE: u32 = libc::S_IFCHR | 0o666;

pub fn open(card: usize, flags: c_int) -> c_int {
    system_call(|| {
        let node = Node::current().ok_or(Error::NoSuchCard(card))?;
        let fd = process::open(node, card, flags & libc::O_CLOEXEC != 0)?;
        Ok(descriptors::hand_over(fd, Kind::Device { card: card as u8 }))
    })
}

pub fn card_of(fd: c_int) -> Option<usize> {
    let Kind::Device { card } = descriptors::kind_of(fd)? else { return None };
    Some(card.into())
}

/// What one of the `stat` functions fills in.
pub trait Status {
    fn show_as_device(&mut self, card: usize);
}

impl Status for libc::stat {
    fn show_as_device(&mut self, card: usize) {
        let (major, minor) = device_number(card);
        (self.st_mode, self.st_rdev, self.st_size) = (MODE, libc::makedev(major, minor), 0);
    }
}

impl Status for libc::statx {
    fn show_as_device(&mut self, card: usize) {
        (self.stx_mode, self.stx_size) = (MODE as u16, 0);
        (self.stx_rdev_major, self.stx_rdev_minor) = device_number(card);
    }
}

/// Corrects the `result` of a `stat` function, if it was of a card.
///
/// # Safety
///
/// `status` is what that function filled in.
pub unsafe fn patch_stat(result: c_int, status: *mut impl Status, card: Option<usize>) -> c_int {
    if let (0, Some(card)) = (result, card) {
        // SAFETY: the call succeeded, so the pointer is good.
        unsafe { (*status).show_as_device(card) };
    }
    result
}

interpose! {
    fn [fstat, fstat64](fd: c_int, status: *mut libc::stat) -> c_int, next {
        patch_stat(next(fd, status), status, card_of(fd))
    }

    fn [__fxstat @ "GLIBC_2.2.5", __fxstat64 @ "GLIBC_2.2.5"](abi: c_int, fd: c_int, status: *mut libc::stat) -> c_int, next {
        patch_stat(next(abi, fd, status), status, card_of(fd))
    }

    fn [ioctl](fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int, next {
        if request as u32 == RDMA_VERBS_IOCTL && let Some(file) = descriptors::borrow(fd) && is_device(fd) {
            system_call(|| {
                match process::ioctl(file, argument as u64)? {
                    Effect::None => {}
                    Effect::Channel(channel) => drop(descriptors::hand_over(channel, Kind::Channel)),
                    Effect::CqMade { cookie } => libibverbs::wrap_context_of(fd, cookie),
                    Effect::QpInUse { cookie, handle } => libibverbs::wrap_queue_pair(fd, cookie, handle),
                }
                Ok(0)
            })
        } else {
            next(fd, request, argument)
        }
    }
}

/// A duplicate, or a descriptor that came through `exec`, is not in the table.
fn is_device(fd: c_int) -> bool {
    let is_named_so = || {
        std::fs::read_link(format!("/proc/thread-self/fd/{fd}"))
            .is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:uverbs"))
    };
    card_of(fd).is_some() || is_named_so()
}
