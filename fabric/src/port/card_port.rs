//! The fabric, as one card of a port sends through it.

use std::time::Duration;

use az::WrappingAs;
use softefa_device_model::abi::{Gid, Operation, QpNumber, Status};
use softefa_device_model::platform::{
    Attempt, Blocked, FaultAction, FaultTrailer, Header, PacketId, PacketPort, Route, SharedBytes, Stores,
    Transit, TxContext,
};
use softefa_os::clock;

use super::Port;
use super::peers::{InFlight, Outbound};
use crate::topology::{CardId, MAX_PORTS, PortId};

/// The [`PacketPort`] of one card. A [`Route`] has the destination card in its top bits, and a [`RingKey`] in
/// the others.
pub(super) struct CardPort<'a> {
    pub port: &'a mut Port,
    pub card: usize,
}

/// Names a ring of a port. Its low half is the port that takes the packets, and its high half is a *lane*,
/// which is zero except in two cases:
///
/// - Under faults a lane is two cards, so that packets held between them take no slots from others.
/// - To another host it is two cards and a queue pair, so that a link never waits for one process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RingKey(u128);

const KEY_BITS: u32 = u128::BITS - u16::BITS;
/// A tag has its port in the bits above these.
const TAG_BITS: u32 = u32::BITS - MAX_PORTS.ilog2();

impl RingKey {
    #[inline]
    pub fn of(route: Route) -> Self {
        Self(route.0 & ((1 << KEY_BITS) - 1))
    }

    pub fn peer(self) -> PortId {
        PortId::from_bits(self.0.wrapping_as())
    }
}

impl CardPort<'_> {
    fn ends(&self, destination: Gid) -> [CardId; 2] {
        [self.port.cards()[self.card].id, self.port.routes.card(destination).unwrap_or(CardId::NONE)]
    }

    fn lane(&self, to: CardId, qp: QpNumber) -> u64 {
        (self.card as u64 + 1) << 32 | u64::from(qp.0) << 16 | u64::from(to.0)
    }
}

impl Transit for CardPort<'_> {
    fn is_on_its_way(&self, route: Route, matches: impl Fn(TxContext) -> bool) -> bool {
        self.port.is_on_its_way(self.card, route, matches)
    }
}

impl PacketPort for CardPort<'_> {
    #[inline(always)]
    fn route(&self, gid: Gid, qp: QpNumber) -> Option<Route> {
        let routes = &self.port.routes;
        let card = routes.card(gid)?;
        let (lane, peer) = match (routes.is_remote(gid), self.port.injector.has_faults()) {
            (true, _) => (self.lane(card, qp), PortId::GATEWAY),
            (false, true) => (self.lane(card, QpNumber(0)), routes.owner(card, qp)?),
            (false, false) => (0, routes.owner(card, qp)?),
        };
        Some(Route(
            u128::from(card.0) << KEY_BITS | u128::from(lane) << u64::BITS | u128::from(peer.to_bits()),
        ))
    }

    fn is_gone(&self, card: Gid) -> bool {
        self.port.routes.card(card).is_none()
    }

    #[inline(always)]
    fn next_slot(&mut self, route: Route, length: u32) -> Result<(&SharedBytes, Stores), Blocked> {
        let index = self.port.outbound_for(RingKey::of(route))?;
        let Outbound { ring, trials, .. } = &mut self.port.outbound[index];
        let payload = ring.next_payload();
        self.port.is_congested = payload.is_none();
        Ok((payload.ok_or(Blocked::Full)?, trials.stores_for(length, clock::now)))
    }

    fn room_version(&mut self) -> Option<u32> {
        self.port.retry_offers_if_due();
        Some(self.port.room_version)
    }

    #[inline(always)]
    fn send(&mut self, route: Route, header: &Header, context: TxContext, trailer: Option<&FaultTrailer>) {
        let (_, index) = self.port.latest_outbound.expect("a slot has been offered");
        let (outbound, to) = (&mut self.port.outbound[index], CardId((route.0 >> KEY_BITS).wrapping_as()));
        outbound.ring.send(to, header, InFlight { card: self.card, context }, trailer);
        if !std::mem::replace(&mut outbound.needs_kick, true) {
            self.port.unkicked.push(index);
        }
    }

    /// Packets to another host are always tracked, because a link can be cut at any time.
    #[inline]
    fn has_faults(&self, card: Gid) -> bool {
        self.port.injector.has_faults() || self.port.routes.is_remote(card)
    }

    fn packet_id(&self, tag: u32, version: u32) -> PacketId {
        let PortId { process, index } = self.port.id;
        PacketId {
            sender: process.0,
            tag: index.index().wrapping_as::<u32>() << TAG_BITS | tag,
            version,
            age: 0,
        }
    }

    fn faults(&mut self, card: Gid, attempt: &Attempt) -> FaultAction {
        let ends = self.ends(card);
        self.port.injector.fault_action(ends, attempt)
    }

    fn injected_status(&mut self, card: Gid, operation: Operation) -> Option<Status> {
        let ends = self.ends(card);
        self.port.injector.injected_status(ends, operation)
    }

    fn retry_timeout(&mut self, card: Gid) -> Duration {
        let ends = self.ends(card);
        self.port.injector.retry_timeout(ends)
    }
}
