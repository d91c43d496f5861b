//! Stands in for the RDMA netlink socket.
//!
//! The program gets a Unix socket that is connected to itself. A request is served by sending its replies
//! into that socket, so receiving only has to supply netlink addresses.

use std::ffi::{c_int, c_void};
use std::os::fd::OwnedFd;

use az::Az;
use libc::{msghdr, size_t, sockaddr, sockaddr_nl, socklen_t, ssize_t};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use softefa_verbs::Error;
use softefa_verbs::discovery::netlink::{NETLINK_RDMA, answer};
use softefa_verbs::node::Node;

use crate::descriptors::{self, Kind};
use crate::ffi::{fail, ffi_guard, system_call};

const KERNEL_PORT: u32 = 0;
/// All replies to a request wait in the socket, and a list of resources can be long.
const SEND_BUFFER_SIZE: usize = 64 << 20;

fn is_netlink(fd: c_int) -> bool {
    descriptors::kind_of(fd) == Some(Kind::Netlink)
}

fn create(kind: c_int) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::from_bits_retain((kind & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)) as u32);
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_SIZE)?;
    // The kernel picks an abstract name. Once connected, the socket receives from no other.
    rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    rustix::net::connect(&socket, &rustix::net::getsockname(&socket)?)?;
    Ok(socket)
}

fn send_replies(fd: c_int, request: &[u8]) -> Result<(), Errno> {
    let node = Node::current().ok_or(Errno::IO)?;
    let socket = descriptors::borrow(fd).ok_or(Errno::IO)?;
    for reply in answer(node, request) {
        rustix::net::send(socket, &reply, SendFlags::DONTWAIT).or(Err(Errno::NOBUFS))?;
    }
    Ok(())
}

/// Serves a request, and returns what `send` would.
fn serve(fd: c_int, request: &[u8]) -> ssize_t {
    match ffi_guard(|| send_replies(fd, request)) {
        Ok(()) => request.len().cast_signed(),
        Err(errno) => fail(errno) as ssize_t,
    }
}

/// # Safety
///
/// As for [`std::slice::from_raw_parts`], except that an empty slice may be null.
unsafe fn slice<'a, T>(start: *const T, length: size_t) -> &'a [T] {
    // SAFETY: as the caller promises.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// Writes the netlink address of `port`, or as much of it as fits.
///
/// # Safety
///
/// `address` is null, or has room for `room` bytes while `length` is writable.
unsafe fn write_address(port: u32, address: *mut sockaddr, room: socklen_t, length: *mut socklen_t) {
    if address.is_null() {
        return;
    }
    // SAFETY: all zeros is a valid address.
    let mut netlink: sockaddr_nl = unsafe { std::mem::zeroed() };
    netlink.nl_family = libc::AF_NETLINK.az();
    netlink.nl_pid = port;
    let size = size_of_val(&netlink);
    // SAFETY: the caller promises that much room.
    unsafe { address.cast::<u8>().copy_from((&raw const netlink).cast(), size.min(room as usize)) };
    // SAFETY: the caller promises that `length` is writable.
    unsafe { length.write(size.az()) };
}

/// Receives with `next`, and names the kernel as the sender if `fd` is a netlink socket.
///
/// # Safety
///
/// As for `recvfrom`.
unsafe fn receive_with(
    fd: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
    next: impl FnOnce() -> ssize_t,
) -> ssize_t {
    if address.is_null() || !is_netlink(fd) {
        return next();
    }
    // SAFETY: an address comes with its length.
    let room = unsafe { *length };
    let received = next();
    // SAFETY: `room` is the size of the caller's buffer.
    unsafe { write_address(KERNEL_PORT, address, room, length) };
    received
}

interpose!(
    unsafe fn socket(next: _, family: c_int, kind: c_int, protocol: c_int) -> c_int {
        if family == libc::AF_NETLINK && protocol == NETLINK_RDMA && ffi_guard(Node::current).is_some() {
            system_call(|| {
                descriptors::prepare()?;
                let failed =
                    |errno: Errno| Error::System { step: "make a netlink socket", cause: errno.into() };
                Ok(descriptors::hand_over(create(kind).map_err(failed)?, Kind::Netlink))
            })
        } else {
            // SAFETY: the arguments are the caller's own.
            unsafe { next(family, kind, protocol) }
        }
    }

    #[aliases(connect)]
    unsafe fn bind(next: _, fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        // SAFETY: the arguments are the caller's own.
        if is_netlink(fd) { 0 } else { unsafe { next(fd, address, length) } }
    }

    unsafe fn setsockopt(
        next: _,
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *const c_void,
        length: socklen_t,
    ) -> c_int {
        if level == libc::SOL_NETLINK && is_netlink(fd) {
            return 0;
        }
        // SAFETY: the arguments are the caller's own.
        unsafe { next(fd, level, name, value, length) }
    }

    unsafe fn getsockname(next: _, fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
        if is_netlink(fd) && !length.is_null() {
            // SAFETY: `length` holds the size of the caller's buffer.
            unsafe { write_address(std::process::id(), address, *length, length) };
            return 0;
        }
        // SAFETY: the arguments are the caller's own.
        unsafe { next(fd, address, length) }
    }

    unsafe fn send(next: _, fd: c_int, data: *const u8, length: size_t, flags: c_int) -> ssize_t {
        if is_netlink(fd) {
            // SAFETY: the caller passes that many bytes.
            return serve(fd, unsafe { slice(data, length) });
        }
        // SAFETY: the arguments are the caller's own.
        unsafe { next(fd, data, length, flags) }
    }

    unsafe fn sendto(
        next: _,
        fd: c_int,
        data: *const u8,
        length: size_t,
        flags: c_int,
        to: *const sockaddr,
        to_length: socklen_t,
    ) -> ssize_t {
        if is_netlink(fd) {
            // SAFETY: the caller passes that many bytes.
            return serve(fd, unsafe { slice(data, length) });
        }
        // SAFETY: the arguments are the caller's own.
        unsafe { next(fd, data, length, flags, to, to_length) }
    }

    unsafe fn sendmsg(next: _, fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t {
        if message.is_null() || !is_netlink(fd) {
            // SAFETY: the arguments are the caller's own.
            return unsafe { next(fd, message, flags) };
        }
        let mut request = Vec::new();
        // SAFETY: the caller passes a header, which lists that many buffers.
        for buffer in unsafe { slice((*message).msg_iov, (*message).msg_iovlen) } {
            // SAFETY: each buffer has that many bytes.
            request.extend_from_slice(unsafe { slice(buffer.iov_base.cast::<u8>(), buffer.iov_len) });
        }
        serve(fd, &request)
    }

    unsafe fn recvfrom(
        next: _,
        fd: c_int,
        into: *mut u8,
        length: size_t,
        flags: c_int,
        from: *mut sockaddr,
        from_length: *mut socklen_t,
    ) -> ssize_t {
        // SAFETY: the arguments are the caller's own.
        unsafe { receive_with(fd, from, from_length, || next(fd, into, length, flags, from, from_length)) }
    }

    unsafe fn recvmsg(next: _, fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t {
        // SAFETY: the arguments are the caller's own.
        let receive = move || unsafe { next(fd, message, flags) };
        if message.is_null() || !is_netlink(fd) {
            return receive();
        }
        // SAFETY: the caller's header has an address and its length, as `recvfrom` takes them.
        unsafe { receive_with(fd, (*message).msg_name.cast(), &raw mut (*message).msg_namelen, receive) }
    }
);
