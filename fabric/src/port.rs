//! An attached process's end of the fabric.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softefa_device_model::{
    Answer, Attempt, Blocked, Fate, Gid, Header, Operation, QpNumber, Rejection, Route, SharedBytes, Stamp,
    Status, Ticket, Transit, Wire,
};

use crate::capture::Tap;
use crate::directory::{Directory, ProcessId};
use crate::fault::judge::Judge;
use crate::lease::{KeyPool, Lease};
use crate::protocol::{self, Reply, Request};
use crate::ring::{Arrival, Consumer, Producer};
use crate::shared::{Others, Shared};
use crate::topology::MAX_PROCESSES;
use crate::{
    BellHandle, CardId, CardInfo, Client, ClientError, FabricDir, Ledger, NodeName, RingSlots, Tenancy,
    Urgency,
};

/// The cards behind a port. `card` is a position on the node.
pub trait Endpoint {
    /// Must answer the packet.
    fn respond(&mut self, card: usize, packet: &Arrival);
    fn answered(&mut self, card: usize, ticket: Ticket, answer: Answer, slot: &SharedBytes);
}

struct Outbound {
    peer: ProcessId,
    route: Route,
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
    pub(crate) ledger: Arc<Ledger>,
    is_checked: bool,
    pub(crate) keys: KeyPool,
    pub(crate) judge: Judge,
    bell: BellHandle,
    pub(crate) cards: Vec<CardInfo>,
    ring_slots: RingSlots,
    outbound: Vec<Outbound>,
    outbound_by_route: FxHashMap<Route, usize>,
    inbound: Vec<Inbound>,
    is_congested: bool,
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
        let (Reply::Attached { process: owner, is_checked }, mut fds) =
            client.call(&Request::Attach { node: node.clone(), tenancy, program })?
        else {
            return Err(ClientError::Unexpected);
        };
        let tap = fds.split_off(fds.len().min(5)).pop().map(|spool| Tap::start(spool.into()));
        let tap = tap.transpose().map_err(ClientError::Map)?;
        let [directory, bells, account, faults, scores] = &fds[..] else {
            return Err(ClientError::Unexpected);
        };
        let directory: Shared<Directory> = Shared::map(directory, Others::Read).map_err(ClientError::Map)?;
        let bells = Arc::new(Shared::map(bells, Others::Write).map_err(ClientError::Map)?);
        let bell = BellHandle { bells, owner };
        Ok(Self {
            client,
            ledger: Arc::new(Ledger::new(
                Shared::map(account, Others::Write).map_err(ClientError::Map)?,
                tap,
            )),
            is_checked,
            keys: KeyPool::default(),
            judge: Judge::new(
                Shared::map(faults, Others::Read).map_err(ClientError::Map)?,
                Shared::map(scores, Others::Write).map_err(ClientError::Map)?,
            ),
            offers_seen: bell.own().offers(),
            departures_seen: directory.departures(),
            directory,
            bell,
            cards,
            ring_slots,
            outbound: Vec::new(),
            outbound_by_route: FxHashMap::default(),
            inbound: Vec::new(),
            is_congested: false,
        })
    }

    /// For a forked child: closes its copy of the hub's socket, so that the parent's end is noticed.
    /// The mappings were not inherited, so they must not be unmapped.
    pub fn abandon(self) {
        let Self { client, directory, ledger, judge, bell, outbound, inbound, .. } = self;
        std::mem::forget((directory, ledger, judge, bell, outbound, inbound));
        drop(client);
    }

    pub fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    /// Whether someone asked for `--check` before this process attached.
    pub fn is_checked(&self) -> bool {
        self.is_checked
    }

    pub fn ledger(&self) -> Arc<Ledger> {
        self.ledger.clone()
    }

    pub fn bell(&self) -> &BellHandle {
        &self.bell
    }

    pub fn lease(&mut self, card: usize) -> Lease<'_> {
        self.judge.refresh();
        Lease { port: self, card }
    }

    /// Call [`Port::announce`] when done with it.
    pub fn wire(&mut self, card: usize) -> impl Wire {
        self.judge.refresh();
        CardWire { port: self, card }
    }

    /// Wakes the sleeping peers that have been sent something.
    pub fn announce(&mut self) {
        for link in self.outbound.iter_mut().filter(|link| link.unannounced) {
            link.unannounced = false;
            self.bell.of(link.peer).ring(Urgency::Ordinary);
        }
    }

    /// Whether the last packet was turned away for want of a slot.
    pub fn is_congested(&self) -> bool {
        self.is_congested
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
            if link.serve(false, &self.cards, endpoint) {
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
            progressed |= link.serve(true, &self.cards, endpoint);
        }
        for mut link in self.outbound.extract_if(.., |link| !self.directory.is_attached(link.peer)) {
            progressed |= link.take_answers(true, endpoint);
        }
        self.outbound_by_route =
            self.outbound.iter().enumerate().map(|(index, link)| (link.route, index)).collect();
        progressed
    }

    fn connect(&mut self, route: Route) -> Result<usize, Blocked> {
        let peer = ProcessId(route.0 as u32);
        if !self.directory.is_attached(peer) {
            return Err(Blocked::Gone);
        }
        let slots = self.ring_slots.among(self.outbound.len());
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
        self.outbound_by_route.insert(route, self.outbound.len());
        self.outbound.push(Outbound { peer, route, ring, unannounced: false });
        Ok(self.outbound.len() - 1)
    }
}

impl Inbound {
    fn serve(&mut self, peer_is_gone: bool, cards: &[CardInfo], endpoint: &mut impl Endpoint) -> bool {
        self.ring.serve(peer_is_gone, |packet| match cards.iter().position(|card| card.id == packet.card) {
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

/// A route is the process that owns the destination. Under faults it also names both cards, so that
/// packets held between two cards take no slots from any others.
struct CardWire<'a> {
    port: &'a mut Port,
    card: usize,
}

impl CardWire<'_> {
    fn ends(&self, destination: Gid) -> [CardId; 2] {
        [self.port.cards[self.card].id, CardId::within(destination)]
    }
}

impl Wire for CardWire<'_> {
    fn route(&self, card: Gid, qp: QpNumber) -> Option<Route> {
        let card = CardId::within(card);
        let lane = if self.has_faults() { (self.card as u64 + 1) << 16 | u64::from(card.0) } else { 0 };
        self.port.directory.owner(card, qp).map(|owner| Route(lane << 32 | u64::from(owner.0)))
    }

    fn next_slot(&mut self, route: Route) -> Result<&SharedBytes, Blocked> {
        let link = match self.port.outbound_by_route.get(&route) {
            Some(&link) => link,
            None => self.port.connect(route)?,
        };
        let payload = self.port.outbound[link].ring.next_payload();
        self.port.is_congested = payload.is_none();
        payload.ok_or(Blocked::Full)
    }

    fn send(&mut self, route: Route, card: Gid, header: &Header, ticket: Ticket, transit: Option<&Transit>) {
        let link = &mut self.port.outbound[self.port.outbound_by_route[&route]];
        link.ring.send(self.card, CardId::within(card), header, ticket, transit);
        link.unannounced = true;
    }

    fn has_faults(&self) -> bool {
        self.port.judge.has_faults()
    }

    fn sender(&self) -> u32 {
        const { assert!(MAX_PROCESSES == Stamp::SENDERS as usize) };
        self.port.bell.owner.0
    }

    fn fate(&mut self, card: Gid, attempt: &Attempt) -> Fate {
        let ends = self.ends(card);
        self.port.judge.fate(ends, attempt)
    }

    fn injected_status(&mut self, card: Gid, operation: Operation) -> Option<Status> {
        let ends = self.ends(card);
        self.port.judge.injected_status(ends, operation)
    }

    fn patience(&mut self, card: Gid) -> Duration {
        let ends = self.ends(card);
        self.port.judge.patience(ends)
    }
}
