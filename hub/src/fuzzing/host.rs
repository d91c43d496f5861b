//! A host for the fuzz targets, which has the key and can say anything to a gateway.

use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::net::SendFlags;
use softefa_device_model::abi::{Operation, QpNumber};
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{Header, PacketId, shared_bytes};
use softefa_fabric::control::protocol;
use softefa_fabric::control::protocol::Reply;
use softefa_fabric::ring::{Producer, RingSlots};
use softefa_fabric::telemetry::StatsSnapshot;
use softefa_fabric::topology::{
    CardId, CardInfo, CardSerial, FabricDir, HostId, NodeName, NodeSpec, NodeUse, PortId, ProcessInfo,
};
use zerocopy::transmute;

use crate::config::HubConfig;
use crate::link::buffer::Buffer;
use crate::link::connection::Outbox;
use crate::link::message::{FlowId, Message, Packet};
use crate::link::relay::{Outboxes, Relay};
use crate::link::session::LinkSession;
use crate::node_files::NoFiles;
use crate::registry::Registry;
use crate::registry::remote_hosts::HostState;
use crate::state::{GatewayParts, HubState};

const HOST: HostId = HostId(0x0102_03ff_fe04_0000);

/// The victim has one process, with a queue pair and two reads on their way to this host's first card.
pub struct FuzzHost {
    hub: HubState,
    relay: Relay,
    session: LinkSession,
    inbox: Buffer,
    outbox: Outbox,
    own_card: CardInfo,
    qp: QpNumber,
    _held: (Producer<()>, OwnedFd),
}

impl Outboxes for Outbox {
    fn to(&mut self, host: HostId) -> Option<&mut Outbox> {
        (host == HOST).then_some(self)
    }
}

impl FuzzHost {
    pub fn new(fabric: &FabricDir) -> Result<Self, Box<dyn Error>> {
        let (mut registry, node) =
            (Registry::new(fabric.clone(), Box::new(NoFiles), &HubConfig::default())?, NodeName::numbered(0));
        let card = registry.describe(&node, &NodeSpec::default())?.remove(0);
        let info = ProcessInfo {
            node,
            node_use: NodeUse::Shared,
            program: String::new(),
            pid: None,
            uid: 0,
            queue_pairs: 0,
            runs: Vec::new(),
        };
        let (process, _) = registry.attach(info)?;
        let port = PortId::first_of(process);
        let (qp, (parts, socket)) = (registry.claim_qp(port, 0)?, GatewayParts::new(&registry)?);

        let ((mut ring, fd), slots) = (Producer::create(RingSlots::default())?, RingSlots::default());
        let read = Header {
            source: card.gid,
            opcode: Operation::Read as u8,
            total_length: 8,
            packet_length: 8,
            ..Header::default()
        };
        (0..2).for_each(|_| ring.send(CardId(1), &read, (), None));
        let offer = Reply::Offer { origin: registry.origin(port), to: port.index, slots, serial: 1 };
        protocol::send(&socket, &offer, &[fd.as_fd()], SendFlags::empty())?;
        Ok(Self {
            hub: HubState::new(registry)?,
            relay: Relay::new(parts),
            session: LinkSession::new("fuzzer".into()),
            inbox: Buffer::default(),
            outbox: Outbox::default(),
            own_card: CardInfo { node: NodeName::numbered(1), gid: HOST.gid(CardSerial(0)), ..card },
            qp,
            _held: (ring, socket),
        })
    }

    /// Returns one encoded message of each kind that leaves the link up, for the fuzzer to start from. The host's
    /// state is first.
    pub fn messages(&self) -> Vec<Vec<u8>> {
        let (flow, rule) = (FlowId(1), String::from("loss=1%"));
        let header = Header {
            source: self.own_card.gid,
            dest_qp: self.qp,
            total_length: 8,
            packet_length: 8,
            ..Header::default()
        };
        let packet = Packet {
            flow,
            slots: RingSlots::default(),
            number: 0,
            card: CardSerial(0),
            header: transmute!(header),
            packet_id: Some(PacketId { sender: 1, tag: 1, version: 1, age: 0 }),
            delay: Duration::from_micros(1),
            is_repeated: true,
            overtaking: Default::default(),
        };
        let nodes = vec![(vec![self.own_card.clone()], Default::default())];
        let waits = self.hub.registry().own_waits();
        let messages = [
            (
                Message::HostState(HostState {
                    revision: 1,
                    nodes,
                    rules: vec![(rule.clone(), 0)],
                    ..HostState::default()
                }),
                0,
            ),
            (Message::Packet(packet), 8),
            (Message::Ack { flow, number: 0, ack: Ok(()) }, 8),
            (Message::Ack { flow, number: 1, ack: Err(Nak::NoSuchQp(self.qp)) }, 0),
            (Message::FlowEnded(flow), 0),
            (Message::StateAck(1), 0),
            (Message::Revoke(rule), 0),
            (Message::Waits(waits), 0),
            (Message::Heartbeat, 0),
            (Message::Question, 0),
            (Message::Report(self.hub.registry().report_for(HOST)), 0),
            (Message::Revision(2), 0),
        ];
        let encode = |(message, payload): (Message, usize)| {
            let mut buffer = Buffer::default();
            message.write(shared_bytes(&mut [0; 8][..payload]), &mut buffer);
            buffer.data().to_vec()
        };
        messages.map(encode).into()
    }

    /// Feeds bytes to the gateway, and says whether the link is still up.
    pub fn say(&mut self, bytes: &[u8]) -> bool {
        self.inbox.space(bytes.len()).copy_from_slice(bytes);
        self.inbox.fill(bytes.len());
        let read = self.session.read(HOST, &mut self.inbox, &mut self.outbox, &mut self.relay, &self.hub);
        self.relay.collect(&mut self.outbox);
        read.inspect_err(|_| self.relay.link_lost(HOST)).is_ok()
    }

    pub fn victims_snapshot(&self) -> StatsSnapshot {
        self.hub.registry().snapshot()
    }
}
