//! Sends and receives on all links at once, and never waits.

#![allow(unsafe_code, reason = "lends buffers to the kernel")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use az::{Az, SaturatingAs};
use io_uring::types::Fd;
use io_uring::{IoUring, Probe, opcode};
use rustix::net::{RecvFlags, SendFlags};
use softefa_fabric::topology::MAX_HOSTS;
use softefa_os::stderr::say;

pub(crate) enum IoOp<'a> {
    Send(&'a [u8]),
    Receive(&'a mut [u8]),
}

pub(crate) struct Transfer<'a> {
    pub socket: BorrowedFd<'a>,
    pub op: IoOp<'a>,
}

pub(crate) enum IoBackend {
    /// One system call serves all links.
    Uring(Box<Uring>),
    /// Each transfer is a system call.
    Sockets,
}

impl IoBackend {
    pub fn new() -> Self {
        Uring::new().map(|uring| Self::Uring(uring.into())).unwrap_or_else(|error| {
            say(format_args!("links use plain system calls, since io_uring is not available: {error}"));
            Self::Sockets
        })
    }

    /// Returns the number of bytes that each transfer has moved.
    pub fn transfer(&mut self, transfers: &mut [Transfer]) -> Vec<io::Result<usize>> {
        match self {
            Self::Uring(uring) => uring.transfer(transfers),
            Self::Sockets => transfers.iter_mut().map(|it| Ok(transfer(it)?)).collect(),
        }
    }
}

fn transfer(Transfer { socket, op }: &mut Transfer) -> rustix::io::Result<usize> {
    match op {
        IoOp::Send([]) => Ok(0),
        IoOp::Send(bytes) => rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
        IoOp::Receive(space) => Ok(rustix::net::recv(socket, &mut **space, RecvFlags::DONTWAIT)?.0),
    }
}

const ENTRIES: usize = 2 * MAX_HOSTS;

/// Transfers a batch through `io_uring`. No transfer may wait, so no buffer is lent beyond the call.
pub(crate) struct Uring(IoUring);

impl Uring {
    /// A seccomp filter may block any of the three system calls, so each is tried.
    pub fn new() -> io::Result<Self> {
        let (ring, mut probe) = (IoUring::new(ENTRIES.az())?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        ring.submit()?;
        let is_enough = probe.is_supported(opcode::Send::CODE) && probe.is_supported(opcode::Recv::CODE);
        if is_enough { Ok(Self(ring)) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    pub fn transfer(&mut self, transfers: &mut [Transfer]) -> Vec<io::Result<usize>> {
        let mut results: Vec<_> = transfers.iter().map(|_| Ok(0)).collect();
        for (transfers, results) in transfers.chunks_mut(ENTRIES).zip(results.chunks_mut(ENTRIES)) {
            self.transfer_batch(transfers, results);
        }
        results
    }

    fn transfer_batch(&mut self, transfers: &mut [Transfer], results: &mut [io::Result<usize>]) {
        let mut outstanding = 0;
        for (index, Transfer { socket, op }) in transfers.iter_mut().enumerate() {
            let (fd, flags) = (Fd(socket.as_raw_fd()), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
            let entry = match op {
                IoOp::Send([]) => continue,
                IoOp::Send(bytes) => {
                    opcode::Send::new(fd, bytes.as_ptr(), bytes.len().saturating_as()).flags(flags).build()
                }
                IoOp::Receive(space) => {
                    opcode::Recv::new(fd, space.as_mut_ptr(), space.len().saturating_as())
                        .flags(flags)
                        .build()
                }
            };
            // SAFETY: the socket and the buffer are borrowed for this call, which neither returns nor
            // unwinds until the entry has completed.
            outstanding +=
                usize::from(unsafe { self.0.submission().push(&entry.user_data(index as u64)) }.is_ok());
        }
        while outstanding > 0 {
            // Its failures, such as EINTR and EAGAIN, are temporary.
            let _ = self.0.submit_and_wait(outstanding);
            for done in self.0.completion() {
                let moved = usize::try_from(done.result());
                results[done.user_data().az::<usize>()] =
                    moved.map_err(|_| io::Error::from_raw_os_error(-done.result()));
                outstanding -= 1;
            }
        }
    }
}
