//! The messages between the hub and its clients: one to a datagram, with descriptors attached.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use az::Az;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::{Key, QpNumber};
use softefa_device_model::error::Nak;
use softefa_device_model::profile::Resource;

use crate::ring::{RingSlots, RxPacket};
use crate::telemetry::Shortage;
use crate::topology::{
    CardId, CardInfo, NodeFileSet, NodeName, NodeSpec, NodeUse, PortId, PortIndex, ProcessId, RouteTable,
    RunId,
};

/// This version covers these messages and every layout in shared memory.
pub const VERSION: u32 = 6;
/// Keys are leased this many at a time.
pub const KEY_BLOCK: u32 = 1024;
const MAX_MESSAGE: usize = 16 << 10;
const MAX_DESCRIPTORS: usize = 7;

/// A message from a client to the hub. A `card` is a position on the process's node. The encoding goes by
/// order, so variants and fields must not be reordered.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Stays first and unchanged, so that any two versions can refuse each other.
    Hello {
        version: u32,
    },
    /// Keeps the hub serving until this connection closes.
    Hold,
    /// Undoes `Hold`.
    Release,
    /// Makes the node if it is new. Otherwise the node must match `spec`.
    Describe {
        node: NodeName,
        spec: NodeSpec,
    },
    /// Does what `Describe` does, and keeps the node until it is removed.
    AddNode {
        node: NodeName,
        spec: NodeSpec,
    },
    RemoveNode(NodeName),
    Nodes,
    Instance(NodeName),
    RefreshCounters(NodeName),
    /// Writes a node's files, if the hub has put that off.
    ProvideFiles(NodeName, NodeFileSet),
    /// Puts the library at [`FabricDir::shim`](crate::topology::FabricDir::shim).
    ProvideShim(NodeName),
    /// Puts the stand-ins for NVIDIA's software in [`FabricDir::gpus`](crate::topology::FabricDir::gpus).
    ProvideGpus(NodeName),
    /// Writes the node's files for programs that read them without the shim, and keeps its counters up to date.
    ProvideMounts(NodeName),
    /// The reply carries the node's [`GpuFile`](crate::gpus::GpuFile).
    GpuMemory(NodeName),
    /// The reply comes when the linked hosts have sent their counters, processes and findings.
    AskHosts,
    StatsSnapshot,
    Processes,
    Findings,
    Waits,
    /// Makes the hub keep a run's counters apart, while this client holds it.
    BeginRun(RunScope),
    RunSnapshot(RunId),
    RunFindings(RunId),
    ResTrack(NodeName),
    /// Turns on `--check` for processes that attach while this client holds the hub. If the client has begun
    /// a run, that is only for those of the run.
    Check,
    /// Carries the spool file, to which processes that attach while this client holds the hub append their
    /// packets.
    Capture,
    /// Carries a [trace](crate::telemetry::trace), which reaches processes as a spool file does.
    Trace,
    /// Adds a fault rule. If the client holds the hub, the rule ends with the connection.
    AddRule {
        rule: String,
        seed: u64,
    },
    RemoveRules(Vec<u64>),
    Rules,
    Attach {
        node: NodeName,
        node_use: NodeUse,
        program: String,
        runs: Vec<RunId>,
    },
    Take {
        card: usize,
        resource: Resource,
        amount: u64,
    },
    ClaimQp {
        card: usize,
        port: PortIndex,
    },
    ReleaseQp {
        card: usize,
        qp: QpNumber,
    },
    LeaseKeys,
    Peers,
    /// Carries a ring. This request and those below it get no reply.
    Offer {
        from: PortIndex,
        to: PortId,
        slots: RingSlots,
        serial: u64,
    },
    Decline {
        to: PortId,
        serial: u64,
    },
    /// Wakes the gateway, which sleeps on sockets and not on a futex.
    WakeGateway,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Stays first and unchanged, like [`Request::Hello`].
    Refused(String),
    Done,
    Released {
        is_stopping: bool,
    },
    Cards(Vec<CardInfo>),
    /// Carries a file that holds a reply which could be too large for a datagram.
    InFile,
    /// Carries the route table, the wakers, the process's counters, the fault table, the rules' counters
    /// and, if there are any, the spool file and the trace.
    Attached {
        process: ProcessId,
        is_checked: bool,
        is_captured: bool,
        is_traced: bool,
    },
    /// The shortage is missing if the whole fabric has run out, and not one card.
    Exhausted(Resource, Option<Box<Shortage>>),
    Qp(QpNumber),
    RuleId(u64),
    /// The node has these files now.
    Files(NodeFileSet),
    Keys {
        first: Key,
    },
    /// Carries a ring. This and the next are notices, which may come at any time.
    Offer {
        origin: Origin,
        to: PortIndex,
        slots: RingSlots,
        serial: u64,
    },
    Declined {
        by: ProcessId,
        to: PortIndex,
        serial: u64,
    },
}

impl Reply {
    pub fn is_notice(&self) -> bool {
        matches!(self, Self::Offer { .. } | Self::Declined { .. })
    }
}

/// What the hub needs in order to know a run's processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunScope {
    pub id: RunId,
    /// The run has this many numbered nodes, which would not fit in a message by name.
    pub numbered_nodes: u32,
    pub other_nodes: Vec<NodeName>,
    /// The run has started this hub.
    pub is_host: bool,
}

impl RunScope {
    pub fn names(&self, node: &NodeName) -> bool {
        node.number().is_some_and(|number| number < self.numbered_nodes) || self.other_nodes.contains(node)
    }
}

/// The producer of a ring, as the hub identifies it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub port: PortId,
    pub cards: Range<usize>,
}

impl Origin {
    /// Says whether the packet's source is this process and one of its cards. The gateway is trusted,
    /// because it has checked what it forwards.
    #[inline]
    pub fn may_send(&self, routes: &RouteTable, RxPacket { header, packet_id, .. }: &RxPacket) -> bool {
        self.port.process == ProcessId::GATEWAY
            || routes.card(header.source).is_some_and(|card| self.cards.contains(&card.index()))
                && packet_id.is_none_or(|it| it.sender == self.port.process.0)
    }

    /// Returns the NAK for a packet that this process may not send.
    #[cold]
    pub fn refusal(&self, routes: &RouteTable) -> Nak {
        let is_removed = |card: usize| routes.card(routes.gid(CardId(card.az()))).is_none();
        if self.cards.clone().any(is_removed) { Nak::NodeGone } else { Nak::Garbled }
    }
}

pub fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?)
}

pub fn send(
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
    if bytes.len() > MAX_MESSAGE {
        return Err(io::Error::other(format!("a message may have {MAX_MESSAGE} bytes")));
    }
    let flags = flags | SendFlags::NOSIGNAL;
    retry_on_intr(|| rustix::net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, flags))?;
    Ok(())
}

pub fn receive<T: DeserializeOwned>(socket: impl AsFd, flags: RecvFlags) -> io::Result<(T, Vec<OwnedFd>)> {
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
    if received.flags.contains(ReturnFlags::CTRUNC) {
        // Some descriptors were dropped, so the caller gets none.
        fds.clear();
    }
    let message = postcard::from_bytes(&bytes[..received.bytes]);
    Ok((message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?, fds))
}

/// Says whether the same send may succeed once the receiver has caught up.
pub fn is_congestion(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS))
}
