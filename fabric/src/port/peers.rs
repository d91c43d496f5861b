//! A port's rings: how they begin, and how they end when a peer, the hub or a resource is lost.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Blocked, Route, TxContext};
use softefa_os::stderr::say;

use super::Port;
use super::card_port::process_of;
use super::device::Cards;
use crate::control::protocol::Origin;
use crate::control::{Notice, protocol};
use crate::ring::{Consumer, Producer};
use crate::topology::{CardInfo, ProcessId, RouteTable};

/// Without the hub, nobody can tell a peer that is stopped from one that is dead.
const TIMEOUT_WITHOUT_HUB: Duration = Duration::from_secs(5);

/// A ring through which this process sends.
pub(super) struct Outbound {
    pub peer: ProcessId,
    route: Route,
    pub ring: Producer<InFlight>,
    /// Says whether packets have been sent since the peer was last kicked.
    pub needs_kick: bool,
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
    #[inline]
    pub fn take_acks(&mut self, devices: &mut impl Cards) -> bool {
        self.ring.take_acks(self.end, |InFlight { card, context }, ack, slot| {
            devices.on_ack(card, context, self.peer.checked_ack(ack), slot)
        })
    }
}

/// A ring through which a peer sends to this process.
pub(super) struct Inbound {
    pub origin: Origin,
    pub ring: Consumer,
}

impl Inbound {
    #[inline]
    pub fn serve(
        &mut self,
        peer_is_gone: bool,
        routes: &RouteTable,
        cards: &[CardInfo],
        devices: &mut impl Cards,
    ) -> bool {
        self.ring.serve(peer_is_gone, |packet| {
            let card = packet.card.index().wrapping_sub(cards[0].id.index());
            if card < cards.len() && self.origin.may_send(routes, packet) {
                devices.respond(card, packet);
            } else {
                packet.ack(Err(Nak::Garbled));
            }
        })
    }
}

impl Port {
    #[inline]
    pub(super) fn outbound_for(&mut self, route: Route) -> Result<usize, Blocked> {
        if self.outbound.get(self.latest_outbound).is_none_or(|it| it.route != route) {
            self.latest_outbound = match self.outbound_by_route.get(&route) {
                Some(&index) => index,
                None => self.connect(route)?,
            };
        }
        Ok(self.latest_outbound)
    }

    pub(super) fn is_on_its_way(
        &self,
        card: usize,
        route: Route,
        matches: impl Fn(TxContext) -> bool,
    ) -> bool {
        self.outbound_by_route.get(&route).is_some_and(|&index| {
            let Outbound { peer, ring, .. } = &self.outbound[index];
            ring.is_on_its_way(*peer == ProcessId::GATEWAY, |it| it.card == card && matches(it.context))
        })
    }

    #[cold]
    fn connect(&mut self, route: Route) -> Result<usize, Blocked> {
        let peer = process_of(route);
        if !self.routes.is_attached(peer) {
            return Err(Blocked::Gone);
        }
        let slots = self.ring_slots.among(self.outbound.len());
        let (ring, fd) =
            Producer::create(slots).map_err(|error| Blocked::Broken(self.report_no_ring(&error)))?;
        let serial = match self.client.offer(peer, slots, fd.as_fd()) {
            Ok(serial) => serial,
            Err(error) if protocol::is_congestion(&error) => return Err(Blocked::Full),
            Err(error) => return Err(Blocked::Broken(self.report_hub_gone(&error))),
        };
        self.outbound_by_route.insert(route, self.outbound.len());
        self.outbound.push(Outbound {
            peer,
            route,
            ring,
            needs_kick: false,
            serial,
            stalled: None,
            end: None,
        });
        Ok(self.outbound.len() - 1)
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
    pub(super) fn catch_up(&mut self, devices: &mut impl Cards) -> bool {
        while let Some(notice) = self.client.next_notice() {
            match notice {
                Notice::Offer(offer) => match self.client.accept(&offer) {
                    Ok(ring) => self.inbound.push(Inbound { origin: offer.origin, ring }),
                    Err(error) => _ = self.report_no_ring(&error),
                },
                Notice::Declined { by, serial } => {
                    for outbound in self.outbound.iter_mut().filter(|it| it.peer == by && it.serial == serial)
                    {
                        outbound.end = Some(Nak::NoRing);
                    }
                }
            }
        }
        // The packets and ACKs that a dead peer wrote are still delivered.
        let mut progressed = false;
        let has_ended = |it: &mut Inbound| it.ring.is_closed() || !self.routes.is_attached(it.origin.process);
        for mut inbound in self.inbound.extract_if(.., has_ended) {
            progressed |= inbound.serve(true, &self.routes, &self.cards, devices);
        }
        for outbound in self.outbound.iter_mut().filter(|outbound| !self.routes.is_attached(outbound.peer)) {
            outbound.end = Some(Nak::ProcessGone);
        }
        for mut outbound in self.outbound.extract_if(.., |it| it.end.is_some()) {
            progressed |= outbound.take_acks(devices);
        }
        self.outbound_by_route =
            self.outbound.iter().enumerate().map(|(index, outbound)| (outbound.route, index)).collect();
        progressed
    }

    /// Fails the requests that wait for a notice which a dead hub will never send. Call it a few times a
    /// second.
    pub fn watch_hub(&mut self) {
        if self.outbound.iter().all(|it| it.ring.in_flight() == 0) {
            return;
        }
        let Err(cause) = self.client.check_connection() else { return };
        for outbound in &mut self.outbound {
            let Some(awaited) = outbound.ring.awaited() else { continue };
            let stall = outbound.stalled.filter(|it| it.packet == awaited);
            let stall = stall.unwrap_or_else(|| Stall { packet: awaited, since: Instant::now() });
            outbound.stalled = Some(stall);
            if outbound.peer == ProcessId::GATEWAY || stall.since.elapsed() >= TIMEOUT_WITHOUT_HUB {
                outbound.end = Some(Nak::HubGone);
                self.seen = None;
            }
        }
        if self.seen.is_none() {
            self.report_hub_gone(&cause);
        }
    }
}
