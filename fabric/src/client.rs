//! A connection to the hub.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use serde::de::DeserializeOwned;
use softefa_device_model::Instance;

use crate::directory::ProcessId;
use crate::fault::{ListedRule, Rule};
use crate::protocol::{self, Reply, Request, VERSION};
use crate::{CardInfo, Equipment, FabricDir, Finding, Listing, NodeName, RingSlots, Tally, Tenant};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no hub answers in {}: {cause}", .fabric.display())]
    Connect { fabric: PathBuf, cause: io::Error },
    #[error("lost the connection to the hub: {0}")]
    Connection(#[from] io::Error),
    #[error("the hub refused: {0}")]
    Refused(String),
    #[error("the hub's reply makes no sense, or its descriptors did not fit this process's limit")]
    Unexpected,
    #[error("cannot map the fabric's memory: {0}")]
    Map(io::Error),
}

/// A ring that another process wants to send through.
pub(crate) struct Offer {
    pub from: ProcessId,
    pub slots: RingSlots,
    /// Missing if this process is out of descriptors.
    pub ring: Option<OwnedFd>,
}

pub struct Client {
    socket: OwnedFd,
    /// Those that came while a call awaited its reply.
    offers: Vec<Offer>,
}

impl Client {
    pub fn connect(fabric: &FabricDir) -> Result<Self, ClientError> {
        let connect = || {
            let socket = protocol::socket(SocketFlags::empty())?;
            fabric.with_socket_address(|address| rustix::net::connect(&socket, address))?;
            Ok(socket)
        };
        let socket =
            connect().map_err(|cause| ClientError::Connect { fabric: fabric.path().into(), cause })?;
        let mut client = Self { socket, offers: Vec::new() };
        client.call(&Request::Hello { version: VERSION })?;
        Ok(client)
    }

    /// Keeps the hub serving while this connection lasts, even if the run that hosts it has ended.
    pub fn hold(&mut self) -> Result<(), ClientError> {
        self.call(&Request::Hold).map(drop)
    }

    /// The node's cards. A node is made on first use.
    pub fn describe(&mut self, node: &NodeName) -> Result<Vec<CardInfo>, ClientError> {
        self.make_node(node, Equipment::default())
    }

    /// Like [`Client::describe`], and the node must have the equipment.
    pub fn make_node(&mut self, node: &NodeName, equipment: Equipment) -> Result<Vec<CardInfo>, ClientError> {
        match self.call(&Request::Describe { node: node.clone(), equipment })? {
            (Reply::Cards(cards), _) => Ok(cards),
            _ => Err(ClientError::Unexpected),
        }
    }

    pub fn instance(&mut self, node: &NodeName) -> Result<Instance, ClientError> {
        self.call_for_file(&Request::Instance(node.clone()))
    }

    /// Brings the node's `hw_counters` files up to date.
    pub fn refresh_counters(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::RefreshCounters(node.clone())).map(drop)
    }

    pub fn provide_shim(&mut self, node: &NodeName) -> Result<(), ClientError> {
        self.call(&Request::ProvideShim(node.clone())).map(drop)
    }

    pub fn tally(&mut self) -> Result<Tally, ClientError> {
        self.call_for_file(&Request::Tally)
    }

    pub fn tenants(&mut self) -> Result<Vec<Tenant>, ClientError> {
        self.call_for_file(&Request::Tenants)
    }

    pub fn findings(&mut self) -> Result<Vec<Finding>, ClientError> {
        self.call_for_file(&Request::Findings)
    }

    pub fn inventory(&mut self, node: &NodeName) -> Result<Vec<Listing>, ClientError> {
        self.call_for_file(&Request::Inventory(node.clone()))
    }

    /// For a client that [holds](Client::hold) the hub, and for as long.
    pub fn check(&mut self) -> Result<(), ClientError> {
        self.call(&Request::Check).map(drop)
    }

    /// Like [`Client::check`]. Processes append a [`Record`](crate::capture::Record) for each packet.
    pub fn capture(&mut self, spool: BorrowedFd) -> Result<(), ClientError> {
        self.call_with(&Request::Capture, &[spool]).map(drop)
    }

    /// Gives its id. If this client [holds](Client::hold) the hub, the rule ends with the client.
    pub fn add_rule(&mut self, rule: Rule, seed: u64) -> Result<u64, ClientError> {
        match self.call(&Request::AddRule { rule: rule.into(), seed })? {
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
        let file = File::from(self.call(request)?.1.pop().ok_or(ClientError::Unexpected)?);
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        postcard::from_bytes(&bytes).map_err(|_| ClientError::Unexpected)
    }

    pub(crate) fn call(&mut self, request: &Request) -> Result<(Reply, Vec<OwnedFd>), ClientError> {
        self.call_with(request, &[])
    }

    fn call_with(
        &mut self,
        request: &Request,
        fds: &[BorrowedFd],
    ) -> Result<(Reply, Vec<OwnedFd>), ClientError> {
        protocol::send(&self.socket, request, fds, SendFlags::empty())?;
        loop {
            match protocol::receive(&self.socket, RecvFlags::empty())? {
                (Reply::Offer { from, slots }, mut fds) => {
                    self.offers.push(Offer { from, slots, ring: fds.pop() })
                }
                (Reply::Refused(reason), _) => return Err(ClientError::Refused(reason)),
                reply => return Ok(reply),
            }
        }
    }

    /// Never waits.
    pub(crate) fn offer(&self, to: ProcessId, slots: RingSlots, ring: BorrowedFd) -> io::Result<()> {
        protocol::send(&self.socket, &Request::Offer { to, slots }, &[ring], SendFlags::DONTWAIT)
    }

    /// Never waits.
    pub(crate) fn next_offer(&mut self) -> Option<Offer> {
        self.offers.pop().or_else(|| match protocol::receive(&self.socket, RecvFlags::DONTWAIT) {
            Ok((Reply::Offer { from, slots }, mut fds)) => Some(Offer { from, slots, ring: fds.pop() }),
            _ => None,
        })
    }
}
