//! The messages between the hub and its clients: one to a datagram, with descriptors attached.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softefa_device_model::{Key, QpNumber, Resource};

use crate::directory::ProcessId;
use crate::fault::Rule;
use crate::{CardInfo, Equipment, NodeName, RingSlots, Tenancy};

/// Covers these messages and every shared layout.
pub(crate) const VERSION: u32 = 1;
/// Keys are leased this many at a time.
pub(crate) const KEY_BLOCK: u32 = 1024;
const MAX_MESSAGE: usize = 16 << 10;
const MAX_DESCRIPTORS: usize = 6;

/// `card` is a position on the process's node.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Stays first and unchanged, so that any two versions can refuse each other.
    Hello {
        version: u32,
    },
    /// Keeps the hub serving until this connection closes.
    Hold,
    /// Makes the node if it is new. Otherwise it must have the equipment.
    Describe {
        node: NodeName,
        equipment: Equipment,
    },
    Instance(NodeName),
    RefreshCounters(NodeName),
    /// Puts the library at [`FabricDir::shim`](crate::FabricDir::shim).
    ProvideShim(NodeName),
    Tally,
    Tenants,
    Findings,
    Inventory(NodeName),
    /// Processes that attach while this holder stays look for misuse.
    Check,
    /// Carries the spool to which processes that attach while this holder stays append their packets.
    Capture,
    /// The rule of a holder ends with its connection.
    AddRule {
        rule: Box<Rule>,
        seed: u64,
    },
    RemoveRules(Vec<u64>),
    Rules,
    Attach {
        node: NodeName,
        tenancy: Tenancy,
        program: String,
    },
    Take {
        card: usize,
        resource: Resource,
        amount: u64,
    },
    ClaimQp {
        card: usize,
    },
    ReleaseQp {
        card: usize,
        qp: QpNumber,
    },
    LeaseKeys,
    /// Carries a ring. The only request without a reply.
    Offer {
        to: ProcessId,
        slots: RingSlots,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Stays first and unchanged, like [`Request::Hello`].
    Refused(String),
    Done,
    Cards(Vec<CardInfo>),
    /// Carries what can outgrow a datagram.
    InFile,
    /// Carries the directory, the bells, the account, the faults, their scores, and any spool.
    Attached {
        process: ProcessId,
        is_checked: bool,
    },
    Exhausted(Resource),
    Qp(QpNumber),
    RuleId(u64),
    Keys {
        first: Key,
    },
    /// Carries a ring, and may come at any time.
    Offer {
        from: ProcessId,
        slots: RingSlots,
    },
}

pub(crate) fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?)
}

pub(crate) fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    fds: &[BorrowedFd],
    flags: SendFlags,
) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let flags = flags | SendFlags::NOSIGNAL;
    retry_on_intr(|| rustix::net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, flags))?;
    Ok(())
}

pub(crate) fn receive<T: DeserializeOwned>(
    socket: impl AsFd,
    flags: RecvFlags,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut bytes = vec![0; MAX_MESSAGE];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let message = postcard::from_bytes(&bytes[..received.bytes]);
    Ok((message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?, fds))
}

/// Whether the same send may succeed once the receiver has caught up.
pub(crate) fn is_congestion(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS))
}
