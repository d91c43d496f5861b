//! The RDMA netlink socket. In its place the program gets a Unix socket that is connected to itself:
//! a request is answered by sending the replies, and receiving only has to supply netlink addresses.

use std::ffi::{c_int, c_void};
use std::os::fd::OwnedFd;

use libc::{msghdr, size_t, sockaddr, socklen_t, ssize_t};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use softefa_verbs::discovery::netlink::{NETLINK_RDMA, answer};
use softefa_verbs::node::Node;

use crate::descriptors::{self, Kind};
use crate::interpose::{fail, ffi_guard};

fn is_netlink(fd: c_int) -> bool {
    descriptors::kind_of(fd) == Some(Kind::Netlink)
}

fn create(kind: c_int) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::from_bits_retain((kind & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)) as u32);
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
    // All replies to a request wait in it, and a list of resources can be long.
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 64 << 20)?;
    // The kernel picks an abstract name. Once connected, the socket hears nobody else.
    rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    rustix::net::connect(&socket, &rustix::net::getsockname(&socket)?)?;
    Ok(socket)
}

fn serve(fd: c_int, request: &[u8]) -> ssize_t {
    let serve = || {
        let (node, socket) = Node::current().zip(descriptors::borrow(fd)).ok_or(Errno::IO)?;
        let mut replies = answer(node, request).into_iter();
        replies.try_for_each(|reply| {
            rustix::net::send(socket, &reply, SendFlags::DONTWAIT).map(drop).or(Err(Errno::NOBUFS))
        })
    };
    ffi_guard(serve)
        .unwrap_or(Err(Errno::IO))
        .map_or_else(|errno| fail(errno) as ssize_t, |()| request.len() as ssize_t)
}

/// # Safety
///
/// As for [`std::slice::from_raw_parts`], except that an empty slice may be null.
unsafe fn slice<'a, T>(start: *const T, length: size_t) -> &'a [T] {
    // SAFETY: as the caller promises.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// Writes the netlink address of `port`, where the kernel is port 0.
///
/// # Safety
///
/// `address` is null, or has room for `room` bytes while `length` is writable.
unsafe fn write_address(port: u32, address: *mut sockaddr, room: socklen_t, length: *mut socklen_t) {
    let words = [libc::AF_NETLINK as u32, port, 0];
    if !address.is_null() {
        // SAFETY: as the caller promises.
        unsafe {
            address.cast::<u8>().copy_from(words.as_ptr().cast(), size_of_val(&words).min(room as usize));
            *length = size_of_val(&words) as socklen_t;
        }
    }
}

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
    // SAFETY: as the caller promises.
    unsafe {
        let room = *length;
        let received = next();
        write_address(0, address, room, length);
        received
    }
}

interpose! {
    fn [socket](family: c_int, kind: c_int, protocol: c_int) -> c_int, next {
        if (family, protocol) == (libc::AF_NETLINK, NETLINK_RDMA) && ffi_guard(Node::current).flatten().is_some() {
            create(kind).map_or_else(fail, |socket| descriptors::hand_over(socket, Kind::Netlink))
        } else {
            next(family, kind, protocol)
        }
    }

    fn [bind, connect](fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int, next {
        if is_netlink(fd) { 0 } else { next(fd, address, length) }
    }

    fn [setsockopt](fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int, next {
        if level == libc::SOL_NETLINK && is_netlink(fd) { 0 } else { next(fd, level, name, value, length) }
    }

    fn [getsockname](fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int, next {
        if is_netlink(fd) && !length.is_null() {
            write_address(std::process::id(), address, *length, length);
            0
        } else {
            next(fd, address, length)
        }
    }

    fn [send](fd: c_int, data: *const u8, length: size_t, flags: c_int) -> ssize_t, next {
        if is_netlink(fd) { serve(fd, slice(data, length)) } else { next(fd, data, length, flags) }
    }

    fn [sendto](fd: c_int, data: *const u8, length: size_t, flags: c_int, to: *const sockaddr, to_length: socklen_t) -> ssize_t, next {
        if is_netlink(fd) { serve(fd, slice(data, length)) } else { next(fd, data, length, flags, to, to_length) }
    }

    fn [sendmsg](fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t, next {
        if is_netlink(fd) && let Some(message) = message.as_ref() {
            let parts = slice(message.msg_iov, message.msg_iovlen).iter();
            serve(fd, &parts.map(|part| slice(part.iov_base.cast::<u8>(), part.iov_len)).collect::<Vec<_>>().concat())
        } else {
            next(fd, message, flags)
        }
    }

    fn [recvfrom](fd: c_int, into: *mut u8, length: size_t, flags: c_int, from: *mut sockaddr, from_length: *mut socklen_t) -> ssize_t, next {
        receive_with(fd, from, from_length, || next(fd, into, length, flags, from, from_length))
    }

    fn [recvmsg](fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t, next {
        if message.is_null() || !is_netlink(fd) {
            next(fd, message, flags)
        } else {
            receive_with(fd, (*message).msg_name.cast(), &raw mut (*message).msg_namelen, || next(fd, message, flags))
        }
    }
}
