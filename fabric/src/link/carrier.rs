//! Sends and receives on all links at once, and never waits.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::net::{RecvFlags, SendFlags};

use super::uring::Uring;
use crate::say;

pub(super) enum IoOp<'a> {
    Send(&'a [u8]),
    Receive(&'a mut [u8]),
}

pub(super) struct Transfer<'a> {
    pub socket: BorrowedFd<'a>,
    pub op: IoOp<'a>,
}

pub(super) enum IoBackend {
    /// One system call for all.
    Uring(Box<Uring>),
    /// One for each.
    Sockets,
}

impl IoBackend {
    pub fn new() -> Self {
        Uring::new().map(|uring| Self::Uring(uring.into())).unwrap_or_else(|error| {
            say(format_args!("links use plain system calls, since io_uring is not available: {error}"));
            Self::Sockets
        })
    }

    /// The bytes that each has moved.
    pub fn carry(&mut self, transfers: &mut [Transfer]) -> Vec<io::Result<usize>> {
        match self {
            Self::Uring(uring) => uring.carry(transfers),
            Self::Sockets => transfers.iter_mut().map(|it| Ok(carry(it)?)).collect(),
        }
    }
}

fn carry(Transfer { socket, op }: &mut Transfer) -> rustix::io::Result<usize> {
    match op {
        IoOp::Send([]) => Ok(0),
        IoOp::Send(bytes) => rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
        IoOp::Receive(space) => Ok(rustix::net::recv(socket, &mut **space, RecvFlags::DONTWAIT)?.0),
    }
}
