//! An attached process's end of the fabric.

mod peers;
mod wire;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use softefa_device_model::{Answer, Rejection, Route, SharedBytes, Ticket, Wire};

use self::peers::{Inbound, Outbound};
use self::wire::CardWire;
use crate::capture::Tap;
use crate::directory::{Directory, ProcessId};
use crate::fault::judge::Judge;
use crate::kept::Kept;
use crate::lease::{KeyPool, Lease};
use crate::protocol::{Reply, Request};
use crate::ring::Arrival;
use crate::shared::{Others, Shared};
use crate::{
    BellHandle, CardInfo, Client, ClientError, FabricDir, Ledger, NodeName, RingSlots, Tenancy, Urgency,
};

/// The cards behind a port. `card` is a position on the node.
pub trait Endpoint {
    /// Must answer the packet.
    fn respond(&mut self, card: usize, packet: &Arrival);
    fn answered(&mut self, card: usize, ticket: Ticket, answer: Answer, slot: &SharedBytes);
}

pub struct Port {
    pub(crate) client: Client,
    pub(crate) directory: Arc<Shared<Directory>>,
    pub(crate) ledger: Arc<Ledger>,
    is_checked: bool,
    pub(crate) keys: KeyPool,
    pub(crate) judge: Judge,
    pub(crate) bell: BellHandle,
    pub(crate) cards: Vec<CardInfo>,
    ring_slots: RingSlots,
    outbound: Vec<Outbound>,
    outbound_by_route: FxHashMap<Route, usize>,
    /// The one that was last asked for.
    latest_outbound: usize,
    inbound: Vec<Inbound>,
    is_congested: bool,
    /// The counts of notices and departures that have been acted on.
    seen: Option<[u32; 2]>,
    complaint: Option<Rejection>,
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
        let tap = fds.split_off(fds.len().min(5)).pop().map(|spool| Tap::start(Kept::new(spool)?));
        let tap = tap.transpose().map_err(ClientError::Map)?;
        let [directory, bells, account, faults, scores] = &fds[..] else {
            return Err(ClientError::no_descriptors());
        };
        let directory: Arc<Shared<Directory>> =
            Arc::new(Shared::map(directory, Others::Read).map_err(ClientError::Map)?);
        let bells = Arc::new(Shared::map(bells, Others::Write).map_err(ClientError::Map)?);
        let bell = BellHandle { bells, owner };
        Ok(Self {
            client,
            ledger: Arc::new(Ledger::new(
                Shared::map(account, Others::Write).map_err(ClientError::Map)?,
                directory.clone(),
                tap,
            )),
            is_checked,
            keys: KeyPool::default(),
            judge: Judge::new(
                Shared::map(faults, Others::Read).map_err(ClientError::Map)?,
                Shared::map(scores, Others::Write).map_err(ClientError::Map)?,
            ),
            seen: None,
            complaint: None,
            latest_outbound: 0,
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
            ring(&self.bell, &self.client, link.peer, Urgency::Ordinary);
        }
    }

    /// Whether the last packet was turned away for want of a slot.
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Wakes the peers that owe an answer, even those whose program was recently seen polling.
    pub fn rouse_debtors(&self) {
        for link in
            self.outbound.iter().filter(|link| link.ring.in_flight() > 0 && link.peer != ProcessId::GATEWAY)
        {
            self.bell.of(link.peer).ring(Urgency::Stalled);
        }
    }

    /// Delivers the packets and answers that have come. Says whether there were any.
    #[inline]
    pub fn receive(&mut self, endpoint: &mut impl Endpoint) -> bool {
        let news = Some([self.directory.notices(self.bell.owner), self.directory.departures()]);
        let mut progressed = std::mem::replace(&mut self.seen, news) != news && self.catch_up(endpoint);
        for link in &mut self.inbound {
            if link.serve(false, (&self.directory, &self.cards), endpoint) {
                ring(&self.bell, &self.client, link.origin.process, Urgency::Ordinary);
                self.seen.take_if(|_| link.ring.is_closed());
                progressed = true;
            }
        }
        for link in self.outbound.iter_mut().filter(|link| link.ring.in_flight() > 0) {
            progressed |= link.take_answers(endpoint);
        }
        progressed
    }
}

#[inline]
fn ring(bells: &BellHandle, hub: &Client, peer: ProcessId, urgency: Urgency) {
    if peer != ProcessId::GATEWAY {
        bells.of(peer).ring(urgency);
    } else if bells.of(peer).claim_sleeper(urgency) {
        hub.knock();
    }
}
