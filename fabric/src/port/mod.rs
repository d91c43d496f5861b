//! An attached process's ends of the fabric.

mod allocator;
mod attachment;
mod card_port;
mod device;
mod peers;
mod store_trials;

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softefa_device_model::card::Device;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::PacketPort;
use softefa_os::clock;
use softefa_os::shm::Shared;

pub use self::allocator::{Claims, HubAllocator};
pub use self::attachment::Attachment;
use self::card_port::{CardPort, RingKey};
use self::peers::{Inbound, Outbound};
use crate::control::{Client, ClientError};
use crate::fault::{CardRules, Injector};
use crate::ring::{Activity, Fenced, RingSlots, Urgency, WakerHandle, Wakers, Watchlist};
use crate::telemetry::Telemetry;
use crate::topology::{
    CardId, CardInfo, FabricDir, Generation, NodeName, NodeUse, PortId, PortIndex, ProcessId, RouteTable,
};

/// A port looks again after this long if it could not read its notices, or make an offer.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Each so many processes on the host add one to [`Port::crowding`].
const CROWD: u32 = 16;
const MAX_CROWDING: u32 = 16;

/// The rings through which one thread at a time moves packets. The ports of a process share no lock, and
/// write no memory in common, on the data path.
pub struct Port {
    id: PortId,
    attachment: Arc<Attachment>,
    routes: Arc<Shared<RouteTable>>,
    wakers: Arc<Shared<Wakers>>,
    telemetry: Arc<Telemetry>,
    injector: Injector,
    first_card: CardId,
    outbound: Watchlist<Outbound>,
    outbound_by_key: FxHashMap<RingKey, usize>,
    /// This is the ring that was last asked for, and its index in `outbound`.
    latest_outbound: Option<(RingKey, usize)>,
    /// These rings have had packets since their peers were last kicked.
    unkicked: Vec<usize>,
    /// These have had packets since their peers were last roused.
    unroused: Vec<usize>,
    inbound: Watchlist<Inbound>,
    is_congested: bool,
    /// Changes when a ring may have got room, or an offer its turn.
    room_version: u32,
    /// An offer has had to wait, and is made again at this [time](clock::now).
    offer_retry_at: Option<u64>,
    is_hub_gone: bool,
    /// The port has acted on everything up to this generation. `None` forces another look.
    seen: Option<Generation>,
    has_ended_rings: bool,
    /// Keeps the same error from being printed twice in a row.
    last_reported: Option<Nak>,
}

impl Port {
    /// Attaches this process to the fabric, and returns its first port.
    pub fn attach(
        fabric: &FabricDir,
        node: &NodeName,
        node_use: NodeUse,
        ring_slots: RingSlots,
    ) -> Result<Self, ClientError> {
        Ok(Self::new(Attachment::new(fabric, node, node_use, ring_slots)?.into(), PortIndex::FIRST))
    }

    /// Returns another port of the same process. Each `index` may be used once.
    pub fn sibling(&self, index: PortIndex) -> Self {
        Self::new(self.attachment.clone(), index)
    }

    fn new(attachment: Arc<Attachment>, index: PortIndex) -> Self {
        let Attachment { routes, telemetry, rules, waker, cards, .. } = &*attachment;
        Self {
            id: PortId { process: waker.owner, index },
            routes: routes.clone(),
            wakers: waker.wakers.clone(),
            telemetry: Arc::new(Telemetry::new(telemetry.clone(), routes.clone(), index)),
            injector: Injector::new(rules.clone()),
            first_card: cards[0].id,
            outbound: Watchlist::default(),
            outbound_by_key: FxHashMap::default(),
            latest_outbound: None,
            unkicked: Vec::new(),
            unroused: Vec::new(),
            inbound: Watchlist::default(),
            is_congested: false,
            room_version: 0,
            offer_retry_at: None,
            is_hub_gone: false,
            seen: None,
            has_ended_rings: false,
            last_reported: None,
            attachment,
        }
    }

    /// Drops the port in a forked child, which did not inherit the mappings and must not unmap them.
    pub fn abandon(self) {
        let Self { attachment, routes, wakers, telemetry, injector, outbound, inbound, .. } = self;
        std::mem::forget((routes, wakers, telemetry, injector, outbound, inbound));
        if let Some(attachment) = Arc::into_inner(attachment) {
            attachment.abandon();
        }
    }

    pub fn id(&self) -> PortId {
        self.id
    }

    pub fn attachment(&self) -> Arc<Attachment> {
        self.attachment.clone()
    }

    pub fn cards(&self) -> &[CardInfo] {
        &self.attachment.cards
    }

    /// Says whether `--check` was on when this process attached.
    #[inline]
    pub fn is_checked(&self) -> bool {
        self.attachment.is_checked
    }

    /// Returns the factor by which to stretch regular wake-ups, which would otherwise fill the cores of a
    /// host with hundreds of processes.
    pub fn crowding(&self) -> u32 {
        (self.routes.attached() / CROWD).clamp(1, MAX_CROWDING)
    }

    pub fn telemetry(&self) -> Arc<Telemetry> {
        self.telemetry.clone()
    }

    pub fn waker(&self) -> &WakerHandle {
        &self.attachment.waker
    }

    pub fn card_rules(&mut self, card: usize) -> CardRules {
        self.injector.refresh();
        CardRules { rules: self.attachment.rules.clone(), node: self.cards()[card].node.clone(), card }
    }

    /// Returns an allocator that waits for the hub whenever it needs it.
    pub fn allocator(&mut self, card: usize) -> HubAllocator<'_> {
        self.injector.refresh();
        HubAllocator { port: self, card, deferred: None }
    }

    /// Returns an allocator that never waits. It fails instead, and notes in `claims` what it lacks.
    pub fn deferring_allocator<'a>(&'a mut self, card: usize, claims: &'a mut Claims) -> HubAllocator<'a> {
        HubAllocator { deferred: Some(claims), ..self.allocator(card) }
    }

    /// Returns the port through which a card sends. Call [`Port::kick`] after using it.
    #[inline]
    pub fn packet_port(&mut self, card: usize) -> impl PacketPort {
        self.injector.refresh();
        CardPort { port: self, card }
    }

    /// Tells the peers that have been sent something, and wakes those that sleep.
    #[inline]
    pub fn kick(&mut self) {
        while let Some(index) = self.unkicked.pop() {
            let Some(outbound) = self.outbound.get_mut(index) else { continue };
            outbound.needs_kick = false;
            let fenced = outbound.ring.announce(self.wakers.packets(outbound.peer));
            kick_peer(&self.wakers, &self.attachment.client, outbound.peer.process, fenced);
            if !std::mem::replace(&mut outbound.needs_rouse, true) {
                self.unroused.push(index);
            }
        }
    }

    /// Says whether the last packet found its ring full.
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Wakes the peers that owe an ACK, even those whose program was recently seen polling. Each is woken
    /// once for what it has been sent, so two sleeping processes do not keep each other awake.
    pub fn rouse_unacked_peers(&mut self) {
        self.unroused.retain(|&index| {
            let Some(Outbound { ring, peer, needs_rouse, .. }) = self.outbound.get_mut(index) else {
                return false;
            };
            *needs_rouse &=
                ring.in_flight() > 0 && *peer != PortId::GATEWAY && !self.wakers.of(peer.process).rouse();
            *needs_rouse
        });
    }

    /// Returns the time after which the port needs a step although no peer has woken it.
    pub fn prepare_to_sleep(&mut self) -> Option<Duration> {
        self.inbound.sweep();
        self.outbound.sweep();
        let packets = self.inbound.watched().filter_map(|it| it.ring.next_due());
        let due = packets.chain(self.outbound.watched().filter_map(|it| it.ring.next_due())).min();
        let (now, due) = (clock::now(), due.into_iter().chain(self.offer_retry_at).min());
        self.retry_offers_if_due();
        let until_due = due.map(|due| Duration::from_nanos(due.saturating_sub(now)));
        until_due.into_iter().chain(self.seen.is_none().then_some(RETRY_INTERVAL)).min()
    }

    fn retry_offers_if_due(&mut self) {
        if self.offer_retry_at.take_if(|due| *due <= clock::now()).is_some() {
            self.room_version = self.room_version.wrapping_add(1);
        }
    }

    /// Says whether packets wait for the hub to pass on other offers.
    #[inline]
    pub fn has_waiting_offer(&self) -> bool {
        self.offer_retry_at.is_some()
    }

    /// Delivers the packets and ACKs that have arrived, and says whether there were any.
    #[inline]
    pub fn receive<P>(&mut self, devices: &mut [impl Device<P>], platform_of: impl Fn(usize) -> P) -> bool {
        let devices = &mut (devices, platform_of);
        let generation = self.routes.generation(self.id.process);
        let caught_up = self.seen != Some(generation) && self.catch_up(generation, devices);
        let wakers = &**self.wakers;
        let served = self.inbound.look(wakers.packets(self.id), |inbound| {
            if !inbound.ring.has_work() {
                return Activity::Idle;
            }
            if !inbound.serve(false, &self.routes, self.first_card, devices) {
                return Activity::Timed;
            }
            let fenced = inbound.ring.announce(wakers.acks(inbound.origin.port));
            kick_peer(wakers, &self.attachment.client, inbound.origin.port.process, fenced);
            if inbound.ring.is_closed() {
                (self.seen, self.has_ended_rings) = (None, true);
            }
            Activity::Worked
        });
        let acked = self.outbound.look(wakers.acks(self.id), |outbound| {
            if outbound.ring.in_flight() > 0 && outbound.take_acks(devices) {
                Activity::Worked
            } else if outbound.ring.next_due().is_some() {
                Activity::Timed
            } else {
                Activity::Idle
            }
        });
        self.room_version = self.room_version.wrapping_add(acked.into());
        caught_up | served | acked
    }
}

#[inline]
fn kick_peer(wakers: &Wakers, hub: &Client, peer: ProcessId, fenced: Fenced) {
    if peer != ProcessId::GATEWAY {
        wakers.of(peer).wake_after(fenced, Urgency::Ordinary);
    } else if wakers.of(peer).claim_sleeper(fenced, Urgency::Ordinary) {
        hub.wake_gateway();
    }
}
