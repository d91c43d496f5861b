//! Any bytes, at any time, in a ring to a process and in one from it. No packet arrives under another's
//! name, and each that was sent gets exactly one answer.

use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use softefa_device_model::abi::Gid;
use softefa_device_model::card::Device;
use softefa_device_model::error::Nak;
use softefa_device_model::platform::{
    Ack, Header, PacketId, PacketPort, ResourceAllocator, SharedBytes, TxContext,
};
use softefa_fabric::control::Client;
use softefa_fabric::port::Port;
use softefa_fabric::ring::Ring;
use softefa_fabric::topology::{FabricDir, NodeName, NodeUse};
use softefa_hub::fuzzing::FuzzClient;
use softefa_hub::{Hub, HubConfig, NoFiles};
use tempfile::TempDir;

use crate::input::Input;

static FABRIC: LazyLock<(FabricDir, Hub, TempDir)> = LazyLock::new(|| {
    let directory = crate::scratch_directory();
    let fabric = FabricDir::new(directory.path());
    (fabric.clone(), Hub::start(&fabric, NoFiles, &HubConfig::default()).unwrap(), directory)
});

struct Victim {
    peer: (Gid, u32),
    unacked: usize,
}

impl Device<()> for Victim {
    fn respond(
        &mut self,
        (): &(),
        header: &Header,
        packet_id: Option<PacketId>,
        _: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        assert_eq!(header.source, self.peer.0);
        assert!(packet_id.is_none_or(|packet_id| packet_id.sender == self.peer.1));
        ack(Ok(()));
    }

    fn on_ack(&mut self, (): &(), _: TxContext, ack: Ack, _: &SharedBytes) {
        assert_ne!(ack, Err(Nak::Lost));
        ack.inspect_err(|nak| assert!(!nak.to_string().is_empty())).ok();
        self.unacked = self.unacked.checked_sub(1).expect("a packet has two answers");
    }
}

pub fn run(bytes: &[u8]) {
    let (fabric, mut input) = (&FABRIC.0, Input::new(bytes));
    let mut port = Port::attach(fabric, &NodeName::numbered(0), NodeUse::Shared, Default::default()).unwrap();
    let (mut witness, mut client) = (Client::connect(fabric).unwrap(), FuzzClient::connect(fabric).unwrap());
    let source = witness.describe(&NodeName::numbered(1)).unwrap()[0].gid;
    let sender = client.attach(NodeName::numbered(1)).unwrap();
    let (header, packet_id) =
        (Header { source, ..Header::default() }, PacketId { sender, tag: 0, version: 1, age: 0 });
    let inbound = client.offer_ring(&port, &[(header, None), (header, Some(packet_id))].repeat(2)).unwrap();
    let (qp, mut victim) = (client.claim_qp().unwrap(), Victim { peer: (source, sender), unacked: 0 });

    let send = |port: &mut Port| {
        let mut port = port.packet_port(0);
        let route = port.route(source, qp).unwrap();
        let has_room = port.next_slot(route, 0).is_ok();
        has_room.then(|| port.send(route, &header, TxContext::default(), None)).into_iter().count()
    };
    victim.unacked += send(&mut port);
    // Each call comes after the hub has passed on what was sent before it.
    port.allocator(0).claim_qp().unwrap();
    let rings = [inbound, client.take_ring().unwrap()];

    let slot_size = (rings[0].metadata().unwrap().len() - Ring::FIRST_SLOT) / 64;
    for _ in 0..input.below(200) {
        match input.below(8) {
            0 => drop(port.receive(std::slice::from_mut(&mut victim), |_| ())),
            1 => victim.unacked += send(&mut port),
            _ => {
                // The mark, the label, the source, the payload, and the trailer.
                let (slot, field) = (
                    input.number(&[0u8, 1, 2, 3, 4]) % 64,
                    input.number(&[0u16, 0, 4, 20, 64, 68, 8992, 9000, 9008]),
                );
                let mark = u32::from(slot) << 2;
                let word = input.number(&[mark | 1, mark | 2, mark | 3, 0, 12, 1 << 16, 3 << 16, 1 << 18]);
                let in_slot =
                    Ring::FIRST_SLOT + u64::from(slot) * slot_size + u64::from(field) % (slot_size - 4);
                // The words before the slots say who watches the ring.
                let at = if input.below(16) == 0 { in_slot % 8 } else { in_slot };
                rings[input.below(2)].write_all_at(&word.to_le_bytes(), at).unwrap();
            }
        }
    }
    drop(client);
    witness.processes().unwrap();
    port.receive(std::slice::from_mut(&mut victim), |_| ());
    assert_eq!(victim.unacked, 0);
}
