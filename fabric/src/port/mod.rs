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
use crate::environment;
use crate::fault::Injector;
use crate::ring::{RingSlots, Urgency, WakerHandle};
use crate::telemetry::Telemetry;
use crate::telemetry::capture::CaptureWriter;
use crate::topology::{CardInfo, FabricDir, Generation, NodeName, NodeUse, ProcessId, RouteTable};

pub struct Port {
    client: Client,
    routes: Arc<Shared<RouteTable>>,
    telemetry: Arc<Telemetry>,
    is_checked: bool,
    keys: KeyPool,
    injector: Injector,
    waker: WakerHandle,
    cards: Vec<CardInfo>,
    ring_slots: RingSlots,
    outbound: Vec<Outbound>,
    outbound_by_route: FxHashMap<Route, usize>,
    /// This is the index in `outbound` of the ring that was last asked for.
    latest_outbound: usize,
    inbound: Vec<Inbound>,
    is_congested: bool,
    /// The port has acted on everything up to this generation. `None` forces another look.
    seen: Option<Generation>,
    /// Keeps the same error from being printed twice in a row.
    last_reported: Option<Nak>,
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
        let program = match node_use {
            // A guest has its node's name for its host name.
            NodeUse::Exclusive => node.to_string(),
            NodeUse::Shared => {
                let name = std::fs::read("/proc/self/comm").unwrap_or_default();
                String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
            }
        };
        let (Reply::Attached { process: owner, is_checked }, fds) = client.call(&Request::Attach {
            node: node.clone(),
            node_use,
            program,
            runs: environment::runs(),
        })?
        else {
            return Err(ClientError::Unexpected);
        };
        let mut fds = fds.into_iter();
        let mut next_fd = || fds.next().ok_or_else(ClientError::no_descriptors);
        let [routes, wakers, stats, faults, rule_stats] =
            [next_fd()?, next_fd()?, next_fd()?, next_fd()?, next_fd()?];
        let capture_writer = fds.next().map(|spool| CaptureWriter::start(PrivateFd::new(spool)?));
        let capture_writer = capture_writer.transpose().map_err(ClientError::Map)?;
        let routes: Arc<Shared<RouteTable>> =
            Arc::new(Shared::map(routes, Others::Read).map_err(ClientError::Map)?);
        let wakers = Arc::new(Shared::map(wakers, Others::Write).map_err(ClientError::Map)?);
        let waker = WakerHandle { wakers, owner };
        Ok(Self {
            client,
            telemetry: Arc::new(Telemetry::new(
                Shared::map(stats, Others::Write).map_err(ClientError::Map)?,
                routes.clone(),
                Shared::map(&faults, Others::Read).map_err(ClientError::Map)?,
                cards.clone(),
                capture_writer,
            )),
            is_checked,
            keys: KeyPool::default(),
            injector: Injector::new(
                Shared::map(faults, Others::Read).map_err(ClientError::Map)?,
                Shared::map(rule_stats, Others::Write).map_err(ClientError::Map)?,
            ),
            seen: None,
            last_reported: None,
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

    /// Closes a forked child's copy of the hub's socket, so that the hub notices when the parent ends. The
    /// child did not inherit the mappings, so it must not unmap them.
    pub fn abandon(self) {
        let Self { client, routes, telemetry, injector, waker, outbound, inbound, .. } = self;
        std::mem::forget((routes, telemetry, injector, waker, outbound, inbound));
        drop(client);
    }

    pub fn process_id(&self) -> ProcessId {
        self.waker.owner
    }

    pub fn cards(&self) -> &[CardInfo] {
        &self.cards
    }

    /// Says whether `--check` was on when this process attached.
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

    /// Returns the port through which a card sends. Call [`Port::kick`] after using it.
    pub fn packet_port(&mut self, card: usize) -> impl PacketPort {
        self.injector.refresh();
        CardPort { port: self, card }
    }

    /// Wakes the sleeping peers that have been sent something.
    pub fn kick(&mut self) {
        for outbound in self.outbound.iter_mut().filter(|it| it.needs_kick) {
            outbound.needs_kick = false;
            kick_peer(&self.waker, &self.client, outbound.peer, Urgency::Ordinary);
        }
    }

    /// Says whether the last packet found its ring full.
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Wakes the peers that owe an ACK, even those whose program was recently seen polling.
    pub fn kick_unacked_peers(&self) {
        for outbound in
            self.outbound.iter().filter(|it| it.ring.in_flight() > 0 && it.peer != ProcessId::GATEWAY)
        {
            self.waker.of(outbound.peer).wake(Urgency::Stalled);
        }
    }

    /// Delivers the packets and ACKs that have arrived, and says whether there were any.
    #[inline]
    pub fn receive<P>(&mut self, devices: &mut [impl Device<P>], platform_of: impl Fn(usize) -> P) -> bool {
        let devices = &mut (devices, platform_of);
        let generation = Some(self.routes.generation(self.waker.owner));
        let mut progressed =
            std::mem::replace(&mut self.seen, generation) != generation && self.catch_up(devices);
        for inbound in &mut self.inbound {
            if inbound.serve(false, &self.routes, &self.cards, devices) {
                kick_peer(&self.waker, &self.client, inbound.origin.process, Urgency::Ordinary);
                if inbound.ring.is_closed() {
                    self.seen = None;
                }
                progressed = true;
            }
        }
        for outbound in self.outbound.iter_mut().filter(|it| it.ring.in_flight() > 0) {
            progressed |= outbound.take_acks(devices);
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
