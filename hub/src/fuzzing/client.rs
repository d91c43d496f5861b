//! A process for the fuzz targets, one that can say anything to the hub, and write anything in a ring.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::net::{RecvFlags, SendFlags};
use softefa_device_model::abi::QpNumber;
use softefa_device_model::objects::arbitrary::FIRST_QP;
use softefa_device_model::platform::{FaultTrailer, Header, PacketId};
use softefa_device_model::profile::Resource;
use softefa_fabric::control::protocol::{Reply, Request, RunScope, VERSION};
use softefa_fabric::control::{Client, ClientError, Notice};
use softefa_fabric::port::Port;
use softefa_fabric::ring::{Producer, RingSlots};
use softefa_fabric::topology::{FabricDir, NodeName, NodeSpec, NodeUse, PortId, PortIndex, ProcessId, RunId};

pub struct FuzzClient(Client);

fn attach(node: NodeName) -> Request {
    Request::Attach { node, node_use: NodeUse::Shared, program: "fuzzer".into(), runs: vec![RunId(1)] }
}

impl FuzzClient {
    pub fn connect(fabric: &FabricDir) -> Result<Self, ClientError> {
        Client::connect(fabric).map(Self)
    }

    /// Returns encoded requests of most kinds, for the fuzzer to start from.
    pub fn requests() -> Vec<Vec<u8>> {
        use Request::*;
        let (node, to, card) = (|| NodeName::numbered(1), PortId::first_of(ProcessId(1)), 0);
        let spec = NodeSpec {
            instance: Some(softefa_device_model::profile::Instance::default().into()),
            cards: Some(2),
            ..NodeSpec::default()
        };
        let requests = [
            Hello { version: VERSION },
            Hold,
            Release,
            Describe { node: node(), spec: spec.clone() },
            AddNode { node: node(), spec },
            RemoveNode(node()),
            Nodes,
            Instance(node()),
            RefreshCounters(node()),
            ProvideShim(node()),
            ProvideGpus(node()),
            ProvideMounts(node()),
            GpuMemory(node()),
            AskHosts,
            StatsSnapshot,
            Processes,
            Findings,
            Waits,
            BeginRun(RunScope { id: RunId(1), numbered_nodes: 1, other_nodes: vec![node()], is_host: false }),
            RunSnapshot(RunId(1)),
            RunFindings(RunId(1)),
            ResTrack(node()),
            Check,
            Capture,
            Peers,
            AddRule { rule: "max-qp=1".into(), seed: 0 },
            RemoveRules(vec![1]),
            Rules,
            attach(node()),
            Take { card, resource: Resource::Mr, amount: 1 },
            ClaimQp { card, port: to.index },
            ReleaseQp { card, qp: QpNumber(FIRST_QP + 256) },
            LeaseKeys,
            Offer { from: to.index, to, slots: RingSlots::default(), serial: 1 },
            Decline { to, serial: 1 },
            WakeGateway,
        ];
        requests.iter().filter_map(|request| postcard::to_stdvec(request).ok()).collect()
    }

    /// Sends raw bytes to the hub, and throws its replies away.
    pub fn say(&self, bytes: &[u8]) -> io::Result<()> {
        let socket = self.0.socket()?;
        while let Ok((1.., _)) = rustix::net::recv(socket, &mut [0], RecvFlags::DONTWAIT) {}
        Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT).map(drop)?)
    }

    /// Attaches, and returns its id as a [`PacketId`] has it.
    pub fn attach(&mut self, node: NodeName) -> Result<u32, ClientError> {
        match self.0.call(&attach(node))?.0 {
            Reply::Attached { process, .. } => Ok(process.0),
            _ => Err(ClientError::Unexpected),
        }
    }

    /// Offers `victim` a ring with these packets in it, and returns its memory.
    pub fn offer_ring(&mut self, victim: &Port, packets: &[(Header, Option<PacketId>)]) -> io::Result<File> {
        let (mut ring, fd) = Producer::create(RingSlots::default())?;
        for (header, packet_id) in packets {
            let trailer = packet_id
                .map(|packet_id| FaultTrailer { packet_id: Some(packet_id), faults: Default::default() });
            ring.send(victim.cards()[0].id, header, (), trailer.as_ref());
        }
        self.0.offer(PortIndex::FIRST, victim.id(), RingSlots::default(), fd.as_fd()).map(|_| fd.into())
    }

    pub fn claim_qp(&mut self) -> Result<QpNumber, ClientError> {
        match self.0.call(&Request::ClaimQp { card: 0, port: PortIndex::FIRST })?.0 {
            Reply::Qp(qp) => Ok(qp),
            _ => Err(ClientError::Unexpected),
        }
    }

    /// Returns the memory of a ring that has been offered to this client.
    pub fn take_ring(&mut self) -> Option<File> {
        let Notice::Offer(offer) = self.0.take_notices(PortIndex::FIRST)?.pop()? else { return None };
        offer.ring.map(File::from)
    }
}
