//! Moves packets between the rings of this host and the links to others.
//!
//! A *flow* is a ring from a process here. On the other host it has a *mirror*, a ring of the same size
//! to the process that owns the destination. So whatever a link brings has room, and the link never
//! waits for one process. A slot of the flow stays unacknowledged until the mirror's ACK is back.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::Operation;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Ack, FaultAction, FaultTrailer, Header, PacketId};
use softefa_device_model::profile::MAX_PAYLOAD;
use softefa_fabric::control::protocol::Origin;
use softefa_fabric::control::{Client, Notice, protocol};
use softefa_fabric::ring::{Consumer, MAX_SLOTS, Producer, RingSlots, Urgency, Wakers};
use softefa_fabric::topology::{CardId, CardSerial, Generation, HostId, PortId, ProcessId, RouteTable};
use softefa_os::shm::{Shared, copy_in};
use softefa_os::stderr::say;
use zerocopy::transmute;

use super::connection::Outbox;
use super::message::{FlowId, Message, Packet};
use crate::registry::exports::Exports;
use crate::state::GatewayParts;

/// A flow sends this many packets in its turn. That is a part of a ring, so that both hosts work at once.
const TURN: usize = 14;

/// The links that are up.
pub(crate) trait Outboxes {
    fn to(&mut self, host: HostId) -> Option<&mut Outbox>;
}

#[derive(Clone, Copy)]
struct Forwarded {
    number: u32,
    host: HostId,
    card: CardId,
    header: Header,
    packet_id: Option<PacketId>,
}

struct Flow {
    origin: Origin,
    ring: Consumer,
    slots: RingSlots,
    /// A slot of the ring indexes this.
    forwarded: [Option<Forwarded>; MAX_SLOTS],
    /// These hosts have a mirror of the flow.
    hosts: Vec<HostId>,
    /// Holds the last version counted of each tag, since a packet whose ACK a rule drops comes again.
    counted: FxHashMap<u32, u32>,
}

/// A packet's number in its flow, and the bytes that it reads.
type MirrorContext = (u32, usize);

struct Mirror {
    ring: Producer<MirrorContext>,
    serial: u64,
    needs_kick: bool,
    end: Option<Nak>,
}

pub(crate) struct Relay {
    client: Client,
    routes: Arc<Shared<RouteTable>>,
    pub wakers: Shared<Wakers>,
    exports: Arc<Exports>,
    flows: BTreeMap<FlowId, Flow>,
    flows_made: u64,
    /// The next round starts here, so that a full link starves no flow.
    next_turn: FlowId,
    mirrors: BTreeMap<(HostId, FlowId, PortId), Mirror>,
    /// Mirrors of flows that have ended stay here until their processes have emptied them.
    draining: Vec<(PortId, Mirror)>,
    seen: Option<Generation>,
}

fn bytes_read(header: &Header) -> Option<usize> {
    (header.operation() == Some(Operation::Read)).then(|| packet_length(header))
}

fn bytes_carried(header: &Header) -> usize {
    bytes_read(header).map_or(packet_length(header), |_| 0)
}

fn packet_length(header: &Header) -> usize {
    MAX_PAYLOAD.min(header.packet_length as usize)
}

impl Relay {
    pub fn new(GatewayParts { client, routes, wakers, exports }: GatewayParts) -> Self {
        Self {
            client,
            routes: routes.into(),
            wakers,
            exports,
            flows: BTreeMap::new(),
            flows_made: 0,
            next_turn: FlowId(0),
            mirrors: BTreeMap::new(),
            draining: Vec::new(),
            seen: None,
        }
    }

    /// Takes what this host's processes have sent and acknowledged. Says whether there was any.
    pub fn collect(&mut self, links: &mut impl Outboxes) -> bool {
        let news = Some(self.routes.generation(ProcessId::GATEWAY));
        let has_news = std::mem::replace(&mut self.seen, news) != news;
        if has_news {
            self.read_notices();
            // What a process sent before it ended still leaves.
            let gone: Vec<_> = self
                .flows
                .iter()
                .filter(|(_, it)| !self.routes.is_attached(it.origin.port.process))
                .map(|(id, _)| *id)
                .collect();
            gone.into_iter().for_each(|id| self.end_flow(id, links));
            let routes = self.routes.clone();
            let orphans = self.all_mirrors().filter(|(owner, _)| !routes.is_attached(owner.process));
            orphans.for_each(|(owner, mirror)| mirror.end = Some(routes.nak_of_departed(owner.process)));
        }
        has_news | self.collect_acks(links) | self.collect_packets(links)
    }

    /// Lists every mirror with the process that consumes it.
    fn all_mirrors(&mut self) -> impl Iterator<Item = (PortId, &mut Mirror)> {
        let live = self.mirrors.iter_mut().map(|((.., owner), mirror)| (*owner, mirror));
        live.chain(self.draining.iter_mut().map(|(owner, mirror)| (*owner, mirror)))
    }

    fn read_notices(&mut self) {
        for notice in self.client.take_notices(PortId::GATEWAY.index).into_iter().flatten() {
            match notice {
                Notice::Offer(offer) => match self.client.accept(&offer) {
                    Ok(ring) => {
                        let flow = Flow {
                            origin: offer.origin,
                            ring,
                            slots: offer.slots,
                            forwarded: [None; MAX_SLOTS],
                            hosts: Vec::new(),
                            counted: FxHashMap::default(),
                        };
                        self.flows_made += 1;
                        self.flows.insert(FlowId(self.flows_made), flow);
                    }
                    Err(error) => say(format_args!("cannot share memory with a process: {error}")),
                },
                Notice::Declined { by, serial } => {
                    let declined =
                        self.all_mirrors().filter(|(owner, it)| (owner.process, it.serial) == (by, serial));
                    declined.for_each(|(_, it)| it.end = Some(Nak::NoRing));
                }
            }
        }
    }

    fn end_flow(&mut self, id: FlowId, links: &mut impl Outboxes) {
        let Some(mut flow) = self.flows.remove(&id) else { return };
        flow.pass_on(id, MAX_SLOTS, |_| true, &self.routes, links);
        for host in flow.hosts {
            if let Some(outbox) = links.to(host) {
                outbox.post(&Message::FlowEnded(id), &[]);
            }
        }
    }

    fn collect_packets(&mut self, links: &mut impl Outboxes) -> bool {
        let (mut any, first) = (false, self.next_turn);
        for part in [first..FlowId(u64::MAX), FlowId(0)..first] {
            for (&id, flow) in self.flows.range_mut(part) {
                if flow.pass_on(id, TURN, Outbox::has_room, &self.routes, links) {
                    flow.kick(&self.wakers);
                    (any, self.next_turn) = (true, FlowId(id.0 + 1));
                }
            }
        }
        any
    }

    fn collect_acks(&mut self, links: &mut impl Outboxes) -> bool {
        let mut any = false;
        self.mirrors.retain(|&(host, flow, owner), Mirror { ring, end, .. }| {
            let Some(outbox) = links.to(host).filter(|it| it.has_room()) else { return true };
            any |= ring.take_acks(end, |(number, length), ack, slot| {
                let ack = owner.process.checked_ack(ack);
                outbox
                    .post(&Message::Ack { flow, number, ack }, &slot[..if ack.is_ok() { length } else { 0 }]);
            });
            end.is_none()
        });
        let drained = self.draining.extract_if(.., |(_, Mirror { ring, end, .. })| {
            ring.take_acks(end, |_, _, _| ());
            ring.in_flight() == 0
        });
        drained.for_each(|(owner, mirror)| mirror.ring.close(self.wakers.packets(owner)));
        any
    }

    pub fn take_packet(&mut self, host: HostId, packet: &Packet, payload: &[u8]) -> Result<(), Nak> {
        let header: Header = transmute!(packet.header);
        let length = bytes_carried(&header);
        if HostId::of(header.source) != host || payload.len() != length {
            return Err(Nak::Garbled);
        }
        let card = self.routes.card(self.routes.own_host().gid(packet.card)).ok_or(Nak::NodeGone)?;
        let owner = self.routes.owner(card, header.dest_qp).ok_or(Nak::NoSuchQp(header.dest_qp))?;
        let key = (host, packet.flow, owner);
        if !self.mirrors.contains_key(&key) {
            let mirror = self.make_mirror(owner, packet.slots)?;
            self.mirrors.insert(key, mirror);
        }
        let mirror = self.mirrors.get_mut(&key).expect("it was just made");
        copy_in(payload, &mirror.ring.next_payload().ok_or(Nak::Lost)?[..length]);
        let Packet { delay, is_repeated, overtaking, .. } = *packet;
        let faults = FaultAction { delay, is_repeated, overtaking, ..FaultAction::default() };
        let context = (packet.number, bytes_read(&header).unwrap_or(0));
        mirror.ring.send(card, &header, context, Some(&FaultTrailer { packet_id: packet.packet_id, faults }));
        mirror.needs_kick = true;
        Ok(())
    }

    fn make_mirror(&mut self, owner: PortId, slots: RingSlots) -> Result<Mirror, Nak> {
        let (ring, fd) = Producer::create(slots).or(Err(Nak::NoRing))?;
        let refusal = |error| if protocol::is_congestion(&error) { Nak::Lost } else { Nak::NoRing };
        let serial = self.client.offer(PortId::GATEWAY.index, owner, slots, fd.as_fd()).map_err(refusal)?;
        // Its owner may be on its way out.
        self.seen = None;
        Ok(Mirror { ring, serial, needs_kick: false, end: None })
    }

    pub fn take_ack(&mut self, host: HostId, id: FlowId, number: u32, mut ack: Ack, data: &[u8]) {
        let Some(flow) = self.flows.get_mut(&id) else { return };
        let entry = &mut flow.forwarded[flow.slots.index(number)];
        let Some(Forwarded { card, header, packet_id, .. }) =
            entry.take_if(|it| (it.host, it.number) == (host, number))
        else {
            return;
        };
        if ack.is_ok() && data.len() != bytes_read(&header).unwrap_or(0) {
            ack = Err(Nak::Garbled);
        }
        if ack.is_ok()
            && header.is_last_packet()
            && packet_id.is_none_or(|it| flow.counted.insert(it.tag, it.version) != Some(it.version))
            && let Some(requester) = self.routes.card(header.source)
        {
            self.exports.count([requester, card], &header);
        }
        let packet = flow.ring.revisit(number);
        copy_in(data, &packet.payload()[..data.len()]);
        packet.ack(ack);
        flow.kick(&self.wakers);
    }

    /// Wakes the processes that have been sent something or, for a stall, all that owe an ACK.
    pub fn kick(&mut self, urgency: Urgency) {
        for ((.., owner), mirror) in &mut self.mirrors {
            if std::mem::take(&mut mirror.needs_kick)
                || urgency == Urgency::Stalled && mirror.ring.in_flight() > 0
            {
                mirror.kick(&self.wakers, *owner, urgency);
            }
        }
    }

    pub fn end_mirrors(&mut self, host: HostId, is_ended: impl Fn(FlowId) -> bool) {
        let ended: Vec<_> =
            self.mirrors.keys().filter(|key| key.0 == host && is_ended(key.1)).copied().collect();
        for key @ (.., owner) in ended {
            let mirror = self.mirrors.remove(&key).expect("it was just listed");
            mirror.kick(&self.wakers, owner, Urgency::Ordinary);
            self.draining.push((owner, mirror));
        }
    }

    pub fn link_lost(&mut self, host: HostId) {
        self.end_mirrors(host, |_| true);
        for flow in self.flows.values_mut() {
            for lost in flow.forwarded.iter_mut().filter_map(|entry| entry.take_if(|it| it.host == host)) {
                flow.ring.revisit(lost.number).ack(Err(Nak::Lost));
            }
            flow.kick(&self.wakers);
        }
    }
}

impl Mirror {
    fn kick(&self, wakers: &Wakers, owner: PortId, urgency: Urgency) {
        wakers.of(owner.process).wake_after(self.ring.announce(wakers.packets(owner)), urgency);
    }
}

impl Flow {
    /// Tells the flow's process that it has ACKs.
    fn kick(&self, wakers: &Wakers) {
        let fenced = self.ring.announce(wakers.acks(self.origin.port));
        wakers.of(self.origin.port.process).wake_after(fenced, Urgency::Ordinary);
    }

    /// Forwards up to `most` packets, and says whether there were any.
    fn pass_on(
        &mut self,
        id: FlowId,
        most: usize,
        has_room: impl Fn(&Outbox) -> bool,
        routes: &RouteTable,
        links: &mut impl Outboxes,
    ) -> bool {
        for turn in 0..most {
            let Some((packet, faults)) = self.ring.peek() else { return turn > 0 };
            let (number, header, packet_id) = (packet.number, packet.header, packet.packet_id);
            let (entry, gid) = (&mut self.forwarded[self.slots.index(number)], routes.gid(packet.card));
            let host = HostId::of(gid);
            match links.to(host) {
                // Only a sender that has overrun its own ring gets here.
                _ if entry.is_some() => return turn > 0,
                _ if !self.origin.may_send(routes, &packet) => packet.ack(Err(self.origin.refusal(routes))),
                None => packet.ack(Err(Nak::Lost)),
                Some(outbox) if !has_room(outbox) => return turn > 0,
                Some(outbox) => {
                    let FaultAction { delay, is_repeated, overtaking, .. } = faults;
                    let (card, length) = (CardSerial::of(gid), bytes_carried(&header));
                    let message = Packet {
                        flow: id,
                        slots: self.slots,
                        number,
                        card,
                        header: transmute!(header),
                        packet_id,
                        delay,
                        is_repeated,
                        overtaking,
                    };
                    outbox.post(&Message::Packet(message), &packet.payload()[..length]);
                    *entry = Some(Forwarded { number, host, card: packet.card, header, packet_id });
                    if !self.hosts.contains(&host) {
                        self.hosts.push(host);
                    }
                }
            }
            self.ring.advance();
        }
        true
    }
}
