//! A port's rings: how they begin, and how they end when a peer, the hub or a resource is lost.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use az::Az;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Blocked, Route, TxContext};
use softefa_os::clock;
use softefa_os::stderr::say;

use super::card_port::RingKey;
use super::device::Cards;
use super::store_trials::StoreTrials;
use super::{Port, RETRY_INTERVAL};
use crate::control::protocol::Origin;
use crate::control::{Notice, protocol};
use crate::ring::{Consumer, Producer, Watch, Watched};
use crate::topology::{CardId, Generation, PortId, RouteTable};

/// Without the hub, nobody can tell a peer that is stopped from one that is dead.
const TIMEOUT_WITHOUT_HUB: Duration = Duration::from_secs(5);

/// A ring through which this process sends.
pub(super) struct Outbound {
    pub peer: PortId,
    key: RingKey,
    pub ring: Producer<InFlight>,
    pub trials: StoreTrials,
    /// These say whether the ring is in [`Port::unkicked`] and in [`Port::unroused`].
    pub needs_kick: bool,
    pub needs_rouse: bool,
    serial: u64,
    /// This is kept only once the hub is gone.
    stalled: Option<Stall>,
    /// Once the ring has ended, every packet still in flight gets this NAK.
    end: Option<Nak>,
}

/// What the port keeps of a packet until its ACK arrives.
#[derive(Clone, Copy, Default)]
pub(super) struct InFlight {
    pub card: usize,
    pub context: TxContext,
}

/// The oldest packet in flight, and the time at which it was first seen to be that.
#[derive(Clone, Copy)]
struct Stall {
    packet: u32,
    since: Instant,
}

impl Outbound {
    #[inline(never)]
    pub fn take_acks(&mut self, devices: &mut impl Cards) -> bool {
        let any = self.ring.take_acks(
            &self.end,
            #[inline(always)]
            |InFlight { card, context }, ack, slot| {
                devices.on_ack(card, context, self.peer.process.checked_ack(ack), slot)
            },
        );
        if self.ring.in_flight() == 0 {
            self.trials.pause(clock::now);
        }
        any
    }
}

impl Watched for Outbound {
    type Word = AtomicU32;

    fn watch(&self) -> &Watch<AtomicU32> {
        self.ring.watch()
    }
}

/// A ring through which a peer sends to this process.
pub(super) struct Inbound {
    pub origin: Origin,
    pub ring: Consumer,
}

impl Watched for Inbound {
    type Word = AtomicU32;

    fn watch(&self) -> &Watch<AtomicU32> {
        self.ring.watch()
    }
}

impl Inbound {
    #[inline(never)]
    pub fn serve(
        &mut self,
        peer_is_gone: bool,
        routes: &RouteTable,
        first_card: CardId,
        devices: &mut impl Cards,
    ) -> bool {
        self.ring.serve(
            peer_is_gone,
            #[inline(always)]
            |packet| {
                let card = packet.card.index().wrapping_sub(first_card.index());
                if card < devices.count() && self.origin.may_send(routes, packet) {
                    devices.respond(card, packet);
                } else {
                    packet.ack(Err(self.origin.refusal(routes)));
                }
            },
        )
    }
}

impl Port {
    #[inline]
    pub(super) fn outbound_for(&mut self, key: RingKey) -> Result<usize, Blocked> {
        match self.latest_outbound {
            Some((latest, index)) if latest == key => Ok(index),
            _ => self.find_outbound(key),
        }
    }

    #[inline(never)]
    fn find_outbound(&mut self, key: RingKey) -> Result<usize, Blocked> {
        let index = match self.outbound_by_key.get(&key) {
            Some(&index) => index,
            None => self.connect(key)?,
        };
        self.latest_outbound = Some((key, index));
        Ok(index)
    }

    pub(super) fn is_on_its_way(
        &self,
        card: usize,
        route: Route,
        matches: impl Fn(TxContext) -> bool,
    ) -> bool {
        self.outbound_by_key.get(&RingKey::of(route)).is_some_and(|&index| {
            let Outbound { peer, ring, .. } = &self.outbound[index];
            ring.is_on_its_way(*peer == PortId::GATEWAY, |it| it.card == card && matches(it.context))
        })
    }

    #[cold]
    fn connect(&mut self, key: RingKey) -> Result<usize, Blocked> {
        let peer = key.peer();
        if self.is_evicted() {
            return Err(Blocked::Broken(Nak::NodeGone));
        } else if !self.routes.is_attached(peer.process) {
            return Err(Blocked::Broken(self.routes.nak_of_departed(peer.process)));
        }
        // The gateway takes offers at once, and without a hub they fail at once.
        let takes_turns = peer != PortId::GATEWAY && !self.is_hub_gone;
        let offered = if takes_turns && !self.wakers.offers(peer.process).join(self.routes.attached()) {
            Err(Blocked::Full)
        } else {
            self.offer(peer).inspect_err(|_| self.wakers.offers(peer.process).leave())
        };
        if matches!(offered, Err(Blocked::Full)) && self.offer_retry_at.is_none() {
            self.offer_retry_at =
                Some(clock::now() + (RETRY_INTERVAL * self.crowding()).as_nanos().az::<u64>());
        }
        let (ring, serial) = offered?;
        let (needs_kick, needs_rouse, trials) = Default::default();
        let outbound =
            Outbound { peer, key, ring, trials, needs_kick, needs_rouse, serial, stalled: None, end: None };
        let index = self.outbound.insert(outbound);
        self.outbound_by_key.insert(key, index);
        Ok(index)
    }

    /// Makes a ring to `peer`, and returns it with the serial number of its offer.
    fn offer(&mut self, peer: PortId) -> Result<(Producer<InFlight>, u64), Blocked> {
        let slots = self.attachment.ring_slots.among(self.outbound.len(), self.routes.attached());
        let (ring, fd) =
            Producer::create(slots).map_err(|error| Blocked::Broken(self.report_no_ring(&error)))?;
        match self.attachment.client.offer(self.id.index, peer, slots, fd.as_fd()) {
            Ok(serial) => Ok((ring, serial)),
            Err(error) if protocol::is_congestion(&error) => Err(Blocked::Full),
            Err(error) => Err(Blocked::Broken(self.report_hub_gone(&error))),
        }
    }

    /// Says whether this process's node has been removed.
    fn is_evicted(&mut self) -> bool {
        let is_evicted = self.routes.nak_of_departed(self.id.process) == Nak::NodeGone;
        if is_evicted {
            let node = self.cards()[0].node.clone();
            self.report(Nak::NodeGone, format_args!("this process's node, {node}, has been removed"));
        }
        is_evicted
    }

    fn report_no_ring(&mut self, cause: &io::Error) -> Nak {
        self.report(Nak::NoRing, format_args!("cannot share memory with a peer: {cause}"))
    }

    fn report_hub_gone(&mut self, cause: &io::Error) -> Nak {
        self.report(Nak::HubGone, format_args!("lost the connection to the hub: {cause}"))
    }

    fn report(&mut self, nak: Nak, why: std::fmt::Arguments) -> Nak {
        if self.last_reported.replace(nak) != Some(nak) {
            say(format_args!("{why}; requests fail with vendor_err {}", nak.status() as u8));
        }
        nak
    }

    /// Handles the hub's notices, and removes the rings that have ended.
    #[cold]
    pub(super) fn catch_up(&mut self, generation: Generation, devices: &mut impl Cards) -> bool {
        let seen = self.seen.take();
        self.has_ended_rings |= seen.is_none_or(|seen| seen.departures != generation.departures);
        let Some(notices) = self.attachment.client.take_notices(self.id.index) else { return false };
        self.seen = Some(generation);
        notices.into_iter().for_each(|notice| self.act_on(notice));
        std::mem::take(&mut self.has_ended_rings) && self.remove_ended_rings(devices)
    }

    fn act_on(&mut self, notice: Notice) {
        match notice {
            Notice::Offer(offer) => {
                self.wakers.offers(self.id.process).leave();
                self.has_ended_rings |= !self.routes.is_attached(offer.origin.port.process);
                match self.attachment.client.accept(&offer) {
                    Ok(ring) => _ = self.inbound.insert(Inbound { origin: offer.origin, ring }),
                    Err(error) => _ = self.report_no_ring(&error),
                }
            }
            Notice::Declined { by, serial } => {
                let declined =
                    self.outbound.iter_mut().filter(|it| it.peer.process == by && it.serial == serial);
                declined.for_each(|outbound| outbound.end = Some(Nak::NoRing));
                self.has_ended_rings = true;
            }
        }
    }

    /// The packets and ACKs that a dead peer wrote are still delivered.
    fn remove_ended_rings(&mut self, devices: &mut impl Cards) -> bool {
        let mut progressed = false;
        if self.is_evicted() {
            self.inbound.remove_if(|_| true).into_iter().for_each(drop);
            self.outbound.iter_mut().for_each(|outbound| outbound.end = Some(Nak::NodeGone));
        }
        let has_ended =
            |it: &Inbound| it.ring.is_closed() || !self.routes.is_attached(it.origin.port.process);
        for mut inbound in self.inbound.remove_if(has_ended) {
            progressed |= inbound.serve(true, &self.routes, self.first_card, devices);
        }
        for outbound in self.outbound.iter_mut().filter(|it| !self.routes.is_attached(it.peer.process)) {
            outbound.end = Some(self.routes.nak_of_departed(outbound.peer.process));
        }
        for mut outbound in self.outbound.remove_if(|it| it.end.is_some()) {
            progressed |= outbound.take_acks(devices);
            self.outbound_by_key.remove(&outbound.key);
            self.latest_outbound = None;
            self.room_version = self.room_version.wrapping_add(1);
        }
        progressed
    }

    /// Fails the requests that wait for a notice which a dead hub will never send. Call it a few times a
    /// second, and say whether any packet has yet to find a slot.
    pub fn watch_hub(&mut self, has_unsent: bool) {
        // A peer may have died between joining the queue of offers and making its offer.
        if self.id.index == Default::default() && !self.attachment.client.take_has_had_offer() {
            self.wakers.offers(self.id.process).leave();
        }
        if !has_unsent && self.outbound.iter_mut().all(|it| it.ring.in_flight() == 0) {
            return;
        }
        let Err(cause) = self.attachment.client.check_connection() else { return };
        self.is_hub_gone = true;
        let mut has_failed = false;
        for outbound in self.outbound.iter_mut() {
            let Some(awaited) = outbound.ring.awaited() else { continue };
            let stall = outbound.stalled.filter(|it| it.packet == awaited);
            let stall = stall.unwrap_or_else(|| Stall { packet: awaited, since: Instant::now() });
            outbound.stalled = Some(stall);
            if outbound.peer == PortId::GATEWAY || stall.since.elapsed() >= TIMEOUT_WITHOUT_HUB {
                outbound.end = Some(Nak::HubGone);
                has_failed = true;
            }
        }
        if has_failed {
            self.seen = None;
            self.report_hub_gone(&cause);
        }
    }
}
