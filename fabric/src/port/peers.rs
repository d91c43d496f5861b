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

pub(super) struct Outbound {
    pub peer: ProcessId,
    route: Route,
    /// Each ticket with its card.
    pub ring: Producer<(usize, TxContext)>,
    /// Packets were sent, and the peer's bell has not been rung since.
    pub needs_kick: bool,
    serial: u64,
    /// The oldest packet in flight, and since when. Kept only once the hub is gone.
    stalled: Option<(u32, Instant)>,
    /// The answer to all that is still in flight.
    end: Option<Nak>,
}

impl Outbound {
    #[inline]
    pub fn take_acks(&mut self, devices: &mut impl Cards) -> bool {
        self.ring.take_acks(self.end, |(card, context), ack, slot| {
            devices.on_ack(card, context, self.peer.checked_ack(ack), slot)
        })
    }
}

pub(super) struct Inbound {
    pub origin: Origin,
    pub ring: Consumer,
}

impl Inbound {
    #[inline]
    pub fn serve(
        &mut self,
        peer_is_gone: bool,
        (routes, cards): (&RouteTable, &[CardInfo]),
        devices: &mut impl Cards,
    ) -> bool {
        self.ring.serve(peer_is_gone, |packet| {
            let card = packet.card.index().wrapping_sub(cards[0].id.index());
            match card < cards.len() && self.origin.may_send(routes, packet) {
                true => devices.respond(card, packet),
                false => packet.ack(Err(Nak::Garbled)),
            }
        })
    }
}

impl Port {
    #[inline]
    pub(super) fn outbound_for(&mut self, route: Route) -> Result<usize, Blocked> {
        if self.outbound.get(self.latest_outbound).is_none_or(|link| link.route != route) {
            self.latest_outbound = match self.outbound_by_route.get(&route) {
                Some(&link) => link,
                None => self.connect(route)?,
            };
        }
        Ok(self.latest_outbound)
    }

    #[cold]
    fn connect(&mut self, route: Route) -> Result<usize, Blocked> {
        let peer = process_of(route);
        if !self.routes.is_attached(peer) {
            return Err(Blocked::Gone);
        }
        let slots = self.ring_slots.among(self.outbound.len());
        let (ring, fd) = Producer::create(slots).map_err(|error| Blocked::Broken(self.lack_ring(&error)))?;
        let serial = match self.client.offer(peer, slots, fd.as_fd()) {
            Ok(serial) => serial,
            Err(error) if protocol::is_congestion(&error) => return Err(Blocked::Full),
            Err(error) => return Err(Blocked::Broken(self.lack_hub(&error))),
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

    fn lack_ring(&mut self, cause: &io::Error) -> Nak {
        self.complain(Nak::NoRing, format_args!("cannot share memory with a peer: {cause}"))
    }

    fn lack_hub(&mut self, cause: &io::Error) -> Nak {
        self.complain(Nak::HubGone, format_args!("lost the connection to the hub: {cause}"))
    }

    fn complain(&mut self, nak: Nak, why: std::fmt::Arguments) -> Nak {
        if self.complaint.replace(nak) != Some(nak) {
            say(format_args!("{why}; requests fail with vendor_err {}", nak.status() as u8));
        }
        nak
    }

    /// Acts on what the hub has said, and on the ends of rings.
    #[cold]
    pub(super) fn catch_up(&mut self, devices: &mut impl Cards) -> bool {
        while let Some(notice) = self.client.next_notice() {
            match notice {
                Notice::Offer(offer) => match self.client.accept(&offer) {
                    Ok(ring) => self.inbound.push(Inbound { origin: offer.origin, ring }),
                    Err(error) => drop(self.lack_ring(&error)),
                },
                Notice::Declined(by, serial) => {
                    let declined =
                        self.outbound.iter_mut().filter(|link| (link.peer, link.serial) == (by, serial));
                    declined.for_each(|link| link.end = Some(Nak::NoRing));
                }
            }
        }
        // What a dead peer sent is still delivered, and what it answered is still honoured.
        let mut progressed = false;
        let has_ended =
            |link: &mut Inbound| link.ring.is_closed() || !self.routes.is_attached(link.origin.process);
        for mut link in self.inbound.extract_if(.., has_ended) {
            progressed |= link.serve(true, (&self.routes, &self.cards), devices);
        }
        for link in self.outbound.iter_mut().filter(|link| !self.routes.is_attached(link.peer)) {
            link.end = Some(Nak::ProcessGone);
        }
        for mut link in self.outbound.extract_if(.., |link| link.end.is_some()) {
            progressed |= link.take_acks(devices);
        }
        self.outbound_by_route =
            self.outbound.iter().enumerate().map(|(index, link)| (link.route, index)).collect();
        progressed
    }

    /// Call it a few times a second, so that no request waits for news that a dead hub will never send.
    pub fn watch_hub(&mut self) {
        if self.outbound.iter().all(|link| link.ring.in_flight() == 0) {
            return;
        }
        let Err(cause) = self.client.check_connection() else { return };
        for link in &mut self.outbound {
            let Some(awaited) = link.ring.awaited() else { continue };
            link.stalled.take_if(|(number, _)| *number != awaited);
            let (_, since) = *link.stalled.get_or_insert_with(|| (awaited, Instant::now()));
            if link.peer == ProcessId::GATEWAY || since.elapsed() >= TIMEOUT_WITHOUT_HUB {
                (link.end, self.seen) = (Some(Nak::HubGone), None);
            }
        }
        if self.seen.is_none() {
            self.lack_hub(&cause);
        }
    }
}
