//! An attached process's end of the fabric.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use softefa_device_model::{
    Answer, Blocked, Gid, Header, QpNumber, Rejection, Route, SharedBytes, Ticket, Wire,
};

use crate::account::Account;
use crate::directory::{Directory, ProcessId};
use crate::lease::{KeyPool, Lease};
use crate::protocol::{self, Reply, Request};
use crate::ring::{Arrival, Consumer, Producer};
use crate::shared::{Others, Shared};
use crate::{
    BellHandle, CardAccount, CardId, CardInfo, Client, ClientError, FabricDir, NodeName, RingSlots, Tenancy,
    Urgency,
};

/// The cards behind a port. `card` is a position on the node.
pub trait Endpoint {
    /// Must answer the packet.
    fn respond(&mut self, card: usize, packet: &Arrival);
    fn answered(&mut self, card: usize, ticket: Ticket, answer: Answer, slot: &SharedBytes);
}

/// The process's counters, usable beside its port.
#[derive(Clone)]
pub struct Ledger(Arc<Shared<Account>>);

impl Ledger {
    pub fn card(&self, card: usize) -> &CardAccount {
        &self.0[card]
    }
}

struct Outbound {
    peer: ProcessId,
    ring: Producer,
    /// Packets were sent, and the peer's bell has not been rung since.
    unannounced: bool,
}

struct Inbound {
    peer: ProcessId,
    ring: Consumer,
}

pub struct Port {
    pub(crate) client: Client,
    pub(crate) directory: Shared<Directory>,
    pub(crate) ledger: Ledger,
    pub(crate) keys: KeyPool,
    bell: BellHandle,
    cards: Vec<CardInfo>,
    ring_slots: RingSlots,
    outbound: Vec<Outbound>,
    outbound_by_peer: FxHashMap<ProcessId, usize>,
    inbound: Vec<Inbound>,
    offers_seen: u32,
    departures_seen: u32,
}

impl Port {
    pub fn attach(
        fabric: &FabricDir,
        node: &NodeName,
        tenancy: Tenancy,
        ring_slots: RingSlots,
    ) -> Result<Self, ClientError> {
        let mut client = Client::connect(fabric)?;
        let cards = client.describe(node)?;
        let program = std::fs::read("/proc/self/comm").unwrap_or_default();
        let program = String::from_utf8_lossy(program.trim_ascii_end()).into_owned();
        let (Reply::Attached(owner), fds) =
            client.call(&Request::Attach { node: node.clone(), tenancy, program })?
        else {
            return Err(ClientError::Unexpected);
        };
        let [directory, bells, account] = &fds[..] else { return Err(ClientError::Unexpected) };
        let directory: Shared<Directory> = Shared::map(directory, Others::Read).map_err(ClientError::Map)?;
        let bells = Arc::new(Shared::map(bells, Others::Write).map_err(ClientError::Map)?);
        let bell = BellHandle { bells, owner };
        Ok(Self {
            client,
            ledger: Ledger(Arc::new(Shared::map(account, Others::Write).map_err(ClientError::Map)?)),
            keys: KeyPool::default(),
            offers_seen: bell.own().offers(),
            departures_seen: directory.departures(),
            directory,
            bell,
            cards,
            ring_slots,
            outbound: Vec::new(),
            outbound_by_peer: FxHashMap::default(),
            inbound: Vec::new(),
        })
    }

    /// For a forked child: closes its copy of the hub's socket, so that the parent's end is noticed.
    /// The mappings were not inherited, so they must not be unmapped.
    pub fn abandon(self) {
        let Self { client, directory, ledger, bell, outbound, inbound, .. } = self;
        std::mem::forget((directory, ledger, bell, outbound, inbound));
        drop(client);
    }

    pub fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger.clone()
    }

    pub fn bell(&self) -> &BellHandle {
        &self.bell
    }

    pub fn lease(&mut self, card: usize) -> Lease<'_> {
        Lease { port: self, card }
    }

    /// Call [`Port::announce`] when done with it.
    pub fn wire(&mut self, card: usize) -> impl Wire {
        CardWire { port: self, card }
    }

    /// Wakes the sleeping peers that have been sent something.
    pub fn announce(&mut self) {
        for link in self.outbound.iter_mut().filter(|link| link.unannounced) {
            link.unannounced = false;
            self.bell.of(link.peer).ring(Urgency::Ordinary);
        }
    }

    /// Wakes the peers that owe an answer, even those whose program was recently seen polling.
    pub fn rouse_debtors(&self) {
        for link in self.outbound.iter().filter(|link| link.ring.in_flight() > 0) {
            self.bell.of(link.peer).ring(Urgency::Stalled);
        }
    }

    /// Delivers the packets and answers that have come. Says whether there were any.
    pub fn receive(&mut self, endpoint: &mut impl Endpoint) -> bool {
        let mut progressed = false;
        let (offers, departures) = (self.bell.own().offers(), self.directory.departures());
        if (offers, departures) != (self.offers_seen, self.departures_seen) {
            (self.offers_seen, self.departures_seen) = (offers, departures);
            self.accept_offers();
            progressed |= self.close_dead_links(endpoint);
        }
        for link in &mut self.inbound {
            if link.serve(&self.cards, endpoint) {
                self.bell.of(link.peer).ring(Urgency::Ordinary);
                progressed = true;
            }
        }
        for link in &mut self.outbound {
            progressed |= link.take_answers(false, endpoint);
        }
        progressed
    }

    fn accept_offers(&mut self) {
        while let Some(offer) = self.client.next_offer() {
            let fd = offer.ring.ok_or_else(|| io::Error::from(rustix::io::Errno::MFILE));
            match fd.and_then(|fd| Consumer::open(fd, offer.slots)) {
                Ok(ring) => self.inbound.push(Inbound { peer: offer.from, ring }),
                Err(error) => {
                    tracing::error!(%error, "cannot map a peer's ring; its packets will not arrive")
                }
            }
        }
    }

    /// What a dead peer sent is still delivered, and what it answered is still honoured.
    fn close_dead_links(&mut self, endpoint: &mut impl Endpoint) -> bool {
        let mut progressed = false;
        for mut link in self.inbound.extract_if(.., |link| !self.directory.is_attached(link.peer)) {
            progressed |= link.serve(&self.cards, endpoint);
        }
        for mut link in self.outbound.extract_if(.., |link| !self.directory.is_attached(link.peer)) {
            progressed |= link.take_answers(true, endpoint);
        }
        self.outbound_by_peer =
            self.outbound.iter().enumerate().map(|(index, link)| (link.peer, index)).collect();
        progressed
    }

    fn connect(&mut self, peer: ProcessId) -> Result<usize, Blocked> {
        if !self.directory.is_attached(peer) {
            return Err(Blocked::Gone);
        }
        let slots = self.ring_slots;
        let (ring, fd) = Producer::create(slots).map_err(|error| {
            tracing::error!(%error, "cannot make a ring; trying again");
            Blocked::Full
        })?;
        match self.client.offer(peer, slots, fd.as_fd()) {
            Ok(()) => {}
            Err(error) if protocol::is_congestion(&error) => return Err(Blocked::Full),
            Err(error) => {
                tracing::error!(%error, "the hub cannot introduce a new peer");
                return Err(Blocked::Gone);
            }
        }
        self.outbound_by_peer.insert(peer, self.outbound.len());
        self.outbound.push(Outbound { peer, ring, unannounced: false });
        Ok(self.outbound.len() - 1)
    }
}

impl Inbound {
    fn serve(&mut self, cards: &[CardInfo], endpoint: &mut impl Endpoint) -> bool {
        self.ring.serve(|packet| match cards.iter().position(|card| card.id == packet.card) {
            Some(card) => endpoint.respond(card, packet),
            None => packet.answer(Err(Rejection::Garbled)),
        })
    }
}

impl Outbound {
    fn take_answers(&mut self, peer_is_gone: bool, endpoint: &mut impl Endpoint) -> bool {
        self.ring.take_answers(peer_is_gone, |card, ticket, answer, slot| {
            endpoint.answered(card, ticket, answer, slot)
        })
    }
}

/// A route is the process that owns the destination.
struct CardWire<'a> {
    port: &'a mut Port,
    card: usize,
}

impl Wire for CardWire<'_> {
    fn route(&self, card: Gid, qp: QpNumber) -> Option<Route> {
        self.port.directory.owner(CardId::within(card), qp).map(|owner| Route(owner.0))
    }

    fn next_slot(&mut self, route: Route) -> Result<&SharedBytes, Blocked> {
        let peer = ProcessId(route.0);
        let link = match self.port.outbound_by_peer.get(&peer) {
            Some(&link) => link,
            None => self.port.connect(peer)?,
        };
        self.port.outbound[link].ring.next_payload().ok_or(Blocked::Full)
    }

    fn send(&mut self, route: Route, card: Gid, header: &Header, ticket: Ticket) {
        let link = &mut self.port.outbound[self.port.outbound_by_peer[&ProcessId(route.0)]];
        link.ring.send(self.card, CardId::within(card), header, ticket);
        link.unannounced = true;
    }
}
