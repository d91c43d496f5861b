//! A connection to the hub.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use az::SaturatingAs;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use serde::de::DeserializeOwned;
use softefa_device_model::profile::Instance;
use softefa_os::private_fd::PrivateFd;
use softefa_os::sync::locked;

use super::protocol;
use super::protocol::{Origin, Reply, Request, RunScope, VERSION};
use crate::fault::{ListedRule, Rule};
use crate::ring::{Consumer, RingSlots};
use crate::telemetry::waits::FabricWaits;
use crate::telemetry::{CardSnapshot, Finding, ResRow, StatsSnapshot};
use crate::topology::{
    CardInfo, FabricDir, NodeFileSet, NodeInfo, NodeName, NodeSpec, Peer, PortId, PortIndex, ProcessId,
    ProcessInfo, RunId,
};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no hub answers in {}: {cause}", .fabric.display())]
    Connect { fabric: PathBuf, cause: io::Error },
    #[error("lost the connection to the hub: {0}")]
    Connection(io::Error),
    #[error("the hub refused: {0}")]
    Refused(String),
    #[error("the hub's reply makes no sense")]
    Unexpected,
    #[error("cannot map the fabric's memory: {0}")]
    Map(io::Error),
}

impl From<io::Error> for ClientError {
    fn from(cause: io::Error) -> Self {
        Self::Connection(cause)
    }
}

impl ClientError {
    pub fn no_descriptors() -> Self {
        Self::Map(Errno::MFILE.into())
    }

    /// Returns the errno if the cause is that this process has run out of descriptors or memory.
    pub fn shortage(&self) -> Option<Errno> {
        let (Self::Connect { cause, .. } | Self::Connection(cause) | Self::Map(cause)) = self else {
            return None;
        };
        Errno::from_io_error(cause).filter(|it| matches!(*it, Errno::MFILE | Errno::NFILE | Errno::NOMEM))
    }
}

/// A ring that another process wants to send through.
pub struct Offer {
    pub origin: Origin,
    pub slots: RingSlots,
    serial: u64,
    /// The ring is missing if this process or the hub is out of descriptors.
    pub ring: Option<OwnedFd>,
}

/// A message that the hub sends without being asked.
pub enum Notice {
    Offer(Offer),
    /// A process could not map the ring that this one offered to it.
    Declined {
        by: ProcessId,
        serial: u64,
    },
}

/// Each notice comes with the port that it is for.
type Notices = Vec<(PortIndex, Notice)>;

pub struct Client {
    socket: PrivateFd,
    /// Holds the notices that have been read and not taken. Whoever reads the socket has this lock.
    notices: Mutex<Notices>,
    offers_made: AtomicU64,
    has_had_offer: AtomicBool,
}

impl Client {
    pub fn connect(fabric: &FabricDir) -> Result<Self, ClientError> {
        let connect = || {
            let socket = protocol::socket(SocketFlags::empty())?;
            fabric.with_socket_address(|address| rustix::net::connect(&socket, address))?;
            Self::over(socket)
        };
        let client =
            connect().map_err(|cause| ClientError::Connect { fabric: fabric.path().into(), cause })?;
        match client.call(&Request::Hello { version: VERSION }) {
            // A hub that is out of descriptors says so and hangs up, without reading.
            Err(error @ ClientError::Connection(_)) => {
                match client.next_reply(&mut Notices::new(), RecvFlags::DONTWAIT) {
                    Ok(Some((Reply::Refused(reason), _))) => Err(ClientError::Refused(reason)),
                    _ => Err(error),
                }
            }
            result => result.map(|_| client),
        }
    }

    pub fn socket(&self) -> io::Result<BorrowedFd<'_>> {
        self.socket.get()
    }

    /// Wraps a socket that is already connected, and skips the exchange of versions.
    pub fn over(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            socket: PrivateFd::new(socket)?,
            notices: Mutex::default(),
            offers_made: 0.into(),
            has_had_offer: false.into(),
        })
    }

    /// Keeps the hub serving while this connection lasts, even if the run that hosts it has ended.
    pub fn hold(&mut self) -> Result<(), ClientError> {
        self.call(&Request::Hold).map(drop)
    }

    /// Undoes [`Client::hold`], and says whether the hub is stopping because nobody else holds it.
    pub fn release(&mut self) -> Result<bool, ClientError> {
        match self.call(&Request::Release)? {
            (Reply::Released { is_stopping }, _) => Ok(is_stopping),
            _ => Err(ClientError::Unexpected),
        }
    }

    /// Returns the node's cards. The hub makes a node on first use.
    pub fn describe(&mut self, node: &NodeName) -> Result<Vec<CardInfo>, ClientError> {
        self.make_node(node, NodeSpec::default())
    }

    /// Works like [`Client::describe`], but fails if the node exists and does not match `spec`.
    pub fn make_node(&mut self, node: &NodeName, spec: NodeSpec) -> Result<Vec<CardInfo>, ClientError> {
        match self.call(&Request::Describe { node: node.clone(), spec })? {
            (Reply::Cards(cards), _) => Ok(cards),
            _ => Err(ClientError::Unexpected),
        }
    }

    /// Works like [`Client::make_node`], and keeps the node until it is removed.
    pub fn add_node(&mut self, node: &NodeName, spec: NodeSpec) -> Result<(), ClientError> {
        self.call(&Request::AddNode { node: node.clone(), spec }).map(drop)
    }

    pub fn remove_node(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::RemoveNode(node.clone())).map(drop)
    }

    pub fn nodes(&mut self) -> Result<Vec<NodeInfo>, ClientError> {
        self.call_for_file(&Request::Nodes)
    }

    pub fn instance(&mut self, node: &NodeName) -> Result<Instance, ClientError> {
        self.call_for_file(&Request::Instance(node.clone()))
    }

    /// Brings the node's `hw_counters` files up to date.
    pub fn refresh_counters(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::RefreshCounters(node.clone())).map(drop)
    }

    /// Makes sure that the node has the `wanted` files, and returns those that it has.
    pub fn provide_files(
        &mut self,
        node: &NodeName,
        wanted: NodeFileSet,
    ) -> Result<NodeFileSet, ClientError> {
        match self.call(&Request::ProvideFiles(node.clone(), wanted))? {
            (Reply::Files(files), _) => Ok(files),
            _ => Err(ClientError::Unexpected),
        }
    }

    pub fn provide_shim(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::ProvideShim(node.clone())).map(drop)
    }

    pub fn provide_gpus(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::ProvideGpus(node.clone())).map(drop)
    }

    pub fn provide_mounts(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::ProvideMounts(node.clone())).map(drop)
    }

    pub fn gpu_memory(&mut self, node: &NodeName) -> Result<OwnedFd, ClientError> {
        self.call(&Request::GpuMemory(node.clone()))?.1.pop().ok_or_else(ClientError::no_descriptors)
    }

    /// Brings the hub up to date on the counters, processes and findings of the other hosts.
    pub fn ask_hosts(&mut self) -> Result<(), ClientError> {
        self.call(&Request::AskHosts).map(drop)
    }

    pub fn snapshot(&mut self) -> Result<StatsSnapshot, ClientError> {
        self.call_for_file(&Request::StatsSnapshot)
    }

    pub fn processes(&mut self) -> Result<Vec<ProcessInfo>, ClientError> {
        self.call_for_file(&Request::Processes)
    }

    pub fn peers(&mut self) -> Result<Vec<Peer>, ClientError> {
        self.call_for_file(&Request::Peers)
    }

    pub fn findings(&mut self) -> Result<Vec<Finding>, ClientError> {
        self.call_for_file(&Request::Findings)
    }

    pub fn waits(&mut self) -> Result<FabricWaits, ClientError> {
        self.call_for_file(&Request::Waits)
    }

    /// Makes the hub keep a run's counters apart, while this client [holds](Client::hold) it.
    pub fn begin_run(&mut self, scope: RunScope) -> Result<(), ClientError> {
        self.call(&Request::BeginRun(scope)).map(drop)
    }

    /// Returns the counts of the run's own processes, for the cards of the nodes that they have been on.
    pub fn run_snapshot(&mut self, run: RunId) -> Result<Vec<CardSnapshot>, ClientError> {
        self.call_for_file(&Request::RunSnapshot(run))
    }

    pub fn run_findings(&mut self, run: RunId) -> Result<Vec<Finding>, ClientError> {
        self.call_for_file(&Request::RunFindings(run))
    }

    pub fn restrack(&mut self, node: &NodeName) -> Result<Vec<ResRow>, ClientError> {
        self.call_for_file(&Request::ResTrack(node.clone()))
    }

    /// Turns on `--check` for processes that attach while this client [holds](Client::hold) the hub.
    pub fn check(&mut self) -> Result<(), ClientError> {
        self.call(&Request::Check).map(drop)
    }

    /// Makes processes that attach while this client [holds](Client::hold) the hub append a
    /// [`Record`](crate::telemetry::capture::Record) to `spool` for each packet.
    pub fn capture(&mut self, spool: BorrowedFd) -> Result<(), ClientError> {
        self.call_with(&Request::Capture, &[spool]).map(drop)
    }

    pub fn trace(&mut self, trace: BorrowedFd) -> Result<(), ClientError> {
        self.call_with(&Request::Trace, &[trace]).map(drop)
    }

    /// Returns the rule's id. If this client [holds](Client::hold) the hub, the rule ends with the client.
    pub fn add_rule(&mut self, rule: Rule, seed: u64) -> Result<u64, ClientError> {
        match self.call(&Request::AddRule { rule: rule.text, seed })? {
            (Reply::RuleId(id), _) => Ok(id),
            _ => Err(ClientError::Unexpected),
        }
    }

    pub fn remove_rules(&mut self, ids: Vec<u64>) -> Result<(), ClientError> {
        self.call(&Request::RemoveRules(ids)).map(drop)
    }

    pub fn rules(&mut self) -> Result<Vec<ListedRule>, ClientError> {
        self.call_for_file(&Request::Rules)
    }

    fn call_for_file<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, ClientError> {
        let file = File::from(self.call(request)?.1.pop().ok_or_else(ClientError::no_descriptors)?);
        let mut bytes = vec![0; file.metadata()?.len().saturating_as()];
        file.read_exact_at(&mut bytes, 0)?;
        postcard::from_bytes(&bytes).map_err(|_| ClientError::Unexpected)
    }

    pub fn call(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>), ClientError> {
        self.call_with(request, &[])
    }

    fn call_with(&self, request: &Request, fds: &[BorrowedFd]) -> Result<(Reply, Vec<OwnedFd>), ClientError> {
        let notices = &mut locked(&self.notices);
        protocol::send(self.socket.get()?, request, fds, SendFlags::empty())?;
        loop {
            match self.next_reply(notices, RecvFlags::empty())? {
                None => {}
                Some((Reply::Refused(reason), _)) => return Err(ClientError::Refused(reason)),
                Some(reply) => return Ok(reply),
            }
        }
    }

    /// Reads one message. If that is a notice, it queues the notice and returns `None`.
    fn next_reply(
        &self,
        notices: &mut Notices,
        flags: RecvFlags,
    ) -> io::Result<Option<(Reply, Vec<OwnedFd>)>> {
        notices.push(match protocol::receive(self.socket.get()?, flags)? {
            (Reply::Offer { origin, to, slots, serial }, mut fds) => {
                self.has_had_offer.store(true, Relaxed);
                (to, Notice::Offer(Offer { origin, slots, serial, ring: fds.pop() }))
            }
            (Reply::Declined { by, to, serial }, _) => (to, Notice::Declined { by, serial }),
            reply => return Ok(Some(reply)),
        });
        Ok(None)
    }
}

/// None of these waits for a reply.
impl Client {
    /// Offers a ring from a port of this process to any port, and returns the offer's serial number.
    pub fn offer(&self, from: PortIndex, to: PortId, slots: RingSlots, ring: BorrowedFd) -> io::Result<u64> {
        let serial = self.offers_made.fetch_add(1, Relaxed);
        let offer = Request::Offer { from, to, slots, serial };
        protocol::send(self.socket.get()?, &offer, &[ring], SendFlags::DONTWAIT).map(|()| serial)
    }

    /// Maps an offered ring. If that fails, it tells the producer.
    pub fn accept(&self, offer: &Offer) -> io::Result<Consumer> {
        let ring =
            offer.ring.as_ref().ok_or(Errno::MFILE.into()).and_then(|ring| Consumer::open(ring, offer.slots));
        if ring.is_err() {
            let decline = Request::Decline { to: offer.origin.port, serial: offer.serial };
            self.post(&decline, SendFlags::empty());
        }
        ring
    }

    pub(crate) fn wake_gateway(&self) {
        self.post(&Request::WakeGateway, SendFlags::DONTWAIT);
    }

    fn post(&self, request: &Request, flags: SendFlags) {
        let _ = self.socket.get().and_then(|socket| protocol::send(socket, request, &[], flags));
    }

    /// Returns the notices for `port`, or `None` while another thread is reading the socket.
    pub fn take_notices(&self, port: PortIndex) -> Option<Vec<Notice>> {
        let notices = &mut *self.notices.try_lock().ok()?;
        while self.next_reply(notices, RecvFlags::DONTWAIT).is_ok() {}
        Some(notices.extract_if(.., |(to, _)| *to == port).map(|(_, notice)| notice).collect())
    }

    /// Says whether any port has been offered a ring since the last call.
    pub(crate) fn take_has_had_offer(&self) -> bool {
        self.has_had_offer.swap(false, Relaxed)
    }

    pub fn check_connection(&self) -> io::Result<()> {
        let mut fds = [PollFd::from_borrowed_fd(self.socket.get()?, PollFlags::empty())];
        let has_hung_up = rustix::event::poll(&mut fds, Some(&Default::default())) == Ok(1);
        if has_hung_up { Err(Errno::PIPE.into()) } else { Ok(()) }
    }
}
