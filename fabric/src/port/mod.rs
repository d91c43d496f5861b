//! An attached process's end of the fabric.

mod allocator;
mod card_port;
mod device;
mod peers;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use softefa_device_model::card::Device;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{PacketPort, Route};
use softefa_os::private_fd::PrivateFd;
use softefa_os::shm::{Others, Shared};

pub use self::allocator::HubAllocator;
use self::allocator::KeyPool;
use self::card_port::CardPort;
use self::peers::{Inbound, Outbound};
use crate::control::protocol::{Reply, Request};
use crate::control::{Client, ClientError};
use crate::fault::Injector;
use crate::ring::{RingSlots, Urgency, WakerHandle};
use crate::telemetry::Telemetry;
use crate::telemetry::capture::CaptureWriter;
use crate::topology::{CardInfo, FabricDir, NodeName, NodeUse, ProcessId, RouteTable};

pub struct Port {
    pub(crate) client: Client,
    pub(crate) routes: Arc<Shared<RouteTable>>,
    pub(crate) telemetry: Arc<Telemetry>,
    is_checked: bool,
    pub(crate) keys: KeyPool,
    pub(crate) injector: Injector,
    pub(crate) waker: WakerHandle,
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
    complaint: Option<Nak>,
}

impl Port {
    pub fn attach(
        fabric: &FabricDir,
        node: &NodeName,
        node_use: NodeUse,
        ring_slots: RingSlots,
    ) -> Result<Self, ClientError> {
        let mut client = Client::connect(fabric)?;
        let cards = client.describe(node)?;
        let program = std::fs::read("/proc/self/comm").unwrap_or_default();
        let program = String::from_utf8_lossy(program.trim_ascii_end()).into_owned();
        let (Reply::Attached { process: owner, is_checked }, mut fds) =
            client.call(&Request::Attach { node: node.clone(), node_use, program })?
        else {
            return Err(ClientError::Unexpected);
        };
        let capture_writer =
            fds.split_off(fds.len().min(5)).pop().map(|spool| CaptureWriter::start(PrivateFd::new(spool)?));
        let capture_writer = capture_writer.transpose().map_err(ClientError::Map)?;
        let [routes, wakers, stats, faults, rule_stats] = &fds[..] else {
            return Err(ClientError::no_descriptors());
        };
        let routes: Arc<Shared<RouteTable>> =
            Arc::new(Shared::map(routes, Others::Read).map_err(ClientError::Map)?);
        let wakers = Arc::new(Shared::map(wakers, Others::Write).map_err(ClientError::Map)?);
        let waker = WakerHandle { wakers, owner };
        Ok(Self {
            client,
            telemetry: Arc::new(Telemetry::new(
                Shared::map(stats, Others::Write).map_err(ClientError::Map)?,
                routes.clone(),
                cards.iter().map(|card| card.gid).collect(),
                capture_writer,
            )),
            is_checked,
            keys: KeyPool::default(),
            injector: Injector::new(
                Shared::map(faults, Others::Read).map_err(ClientError::Map)?,
                Shared::map(rule_stats, Others::Write).map_err(ClientError::Map)?,
            ),
            seen: None,
            complaint: None,
            latest_outbound: 0,
            routes,
            waker,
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
        let Self { client, routes, telemetry, injector, waker, outbound, inbound, .. } = self;
        std::mem::forget((routes, telemetry, injector, waker, outbound, inbound));
        drop(client);
    }

    pub fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    /// Whether someone asked for `--check` before this process attached.
    pub fn is_checked(&self) -> bool {
        self.is_checked
    }

    pub fn telemetry(&self) -> Arc<Telemetry> {
        self.telemetry.clone()
    }

    pub fn waker(&self) -> &WakerHandle {
        &self.waker
    }

    pub fn allocator(&mut self, card: usize) -> HubAllocator<'_> {
        self.injector.refresh();
        HubAllocator { port: self, card }
    }

    /// Call [`Port::kick`] when done with it.
    pub fn packet_port(&mut self, card: usize) -> impl PacketPort {
        self.injector.refresh();
        CardPort { port: self, card }
    }

    /// Wakes the sleeping peers that have been sent something.
    pub fn kick(&mut self) {
        for link in self.outbound.iter_mut().filter(|link| link.needs_kick) {
            link.needs_kick = false;
            kick_peer(&self.waker, &self.client, link.peer, Urgency::Ordinary);
        }
    }

    /// Whether the last packet was turned away for want of a slot.
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Wakes the peers that owe an answer, even those whose program was recently seen polling.
    pub fn kick_unacked_peers(&self) {
        for link in
            self.outbound.iter().filter(|link| link.ring.in_flight() > 0 && link.peer != ProcessId::GATEWAY)
        {
            self.waker.of(link.peer).wake(Urgency::Stalled);
        }
    }

    /// Delivers the packets and answers that have come. Says whether there were any.
    #[inline]
    pub fn receive<P>(&mut self, devices: &mut [impl Device<P>], platform_of: impl Fn(usize) -> P) -> bool {
        let devices = &mut (devices, platform_of);
        let news = Some([self.routes.notices(self.waker.owner), self.routes.departures()]);
        let mut progressed = std::mem::replace(&mut self.seen, news) != news && self.catch_up(devices);
        for link in &mut self.inbound {
            if link.serve(false, (&self.routes, &self.cards), devices) {
                kick_peer(&self.waker, &self.client, link.origin.process, Urgency::Ordinary);
                self.seen.take_if(|_| link.ring.is_closed());
                progressed = true;
            }
        }
        for link in self.outbound.iter_mut().filter(|link| link.ring.in_flight() > 0) {
            progressed |= link.take_acks(devices);
        }
        progressed
    }
}

#[inline]
fn kick_peer(wakers: &WakerHandle, hub: &Client, peer: ProcessId, urgency: Urgency) {
    if peer != ProcessId::GATEWAY {
        wakers.of(peer).wake(urgency);
    } else if wakers.of(peer).claim_sleeper(urgency) {
        hub.wake_gateway();
    }
}
