//! The fabric, as one card of a port sends through it.

use std::time::Duration;

use az::WrappingAs;
use softefa_device_model::abi::{Gid, Operation, QpNumber, Status};
use softefa_device_model::platform::{
    Attempt, Blocked, FaultAction, FaultTrailer, Header, PacketPort, Route, SharedBytes, Transit, TxContext,
};

use super::Port;
use super::peers::InFlight;
use crate::topology::{CardId, ProcessId};

/// The [`PacketPort`] of one card. Each [`Route`] has a ring of its own. Its low half is the process that
/// takes the packets, and its high half is a *lane*, which is zero except in two cases:
///
/// - Under faults a lane is two cards, so that packets held between them take no slots from others.
/// - To another host it is two cards and a queue pair, so that a link never waits for one process.
pub(super) struct CardPort<'a> {
    pub port: &'a mut Port,
    pub card: usize,
}

const PROCESS_BITS: u32 = u32::BITS;
const CARD_BITS: u32 = crate::topology::MAX_CARDS.ilog2();

pub(super) fn process_of(route: Route) -> ProcessId {
    ProcessId(route.0.wrapping_as())
}

impl CardPort<'_> {
    fn ends(&self, destination: Gid) -> [CardId; 2] {
        [self.port.cards[self.card].id, self.port.routes.card(destination).unwrap_or(CardId::NONE)]
    }

    fn lane(&self, to: CardId, qp: QpNumber) -> u64 {
        const { assert!(crate::topology::MAX_CARDS_PER_NODE < 1 << (16 - CARD_BITS)) };
        u64::from(qp.0) << 16 | (self.card as u64 + 1) << CARD_BITS | u64::from(to.0)
    }
}

impl Transit for CardPort<'_> {
    fn is_on_its_way(&self, route: Route, matches: impl Fn(TxContext) -> bool) -> bool {
        self.port.is_on_its_way(self.card, route, matches)
    }
}

impl PacketPort for CardPort<'_> {
    fn route(&self, gid: Gid, qp: QpNumber) -> Option<Route> {
        let routes = &self.port.routes;
        let card = routes.card(gid)?;
        let (lane, process) = match (routes.is_remote(gid), self.port.injector.has_faults()) {
            (true, _) => (self.lane(card, qp), ProcessId::GATEWAY),
            (false, true) => (self.lane(card, QpNumber(0)), routes.owner(card, qp)?),
            (false, false) => (0, routes.owner(card, qp)?),
        };
        Some(Route(lane << PROCESS_BITS | u64::from(process.0)))
    }

    fn next_slot(&mut self, route: Route) -> Result<&SharedBytes, Blocked> {
        let index = self.port.outbound_for(route)?;
        let payload = self.port.outbound[index].ring.next_payload();
        self.port.is_congested = payload.is_none();
        payload.ok_or(Blocked::Full)
    }

    fn send(
        &mut self,
        _: Route,
        card: Gid,
        header: &Header,
        context: TxContext,
        trailer: Option<&FaultTrailer>,
    ) {
        let [_, to] = self.ends(card);
        let outbound = &mut self.port.outbound[self.port.latest_outbound];
        outbound.ring.send(to, header, InFlight { card: self.card, context }, trailer);
        outbound.needs_kick = true;
    }

    /// Packets to another host are always tracked, because a link can be cut at any time.
    fn has_faults(&self, card: Gid) -> bool {
        self.port.injector.has_faults() || self.port.routes.is_remote(card)
    }

    fn sender(&self) -> u32 {
        self.port.process_id().0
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
