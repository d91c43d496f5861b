//! Any bytes, at any time, in a ring to a process and in one from it. No packet arrives under another's
//! name, and each that was sent gets exactly one answer.

use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use softefa_device_model::{Allotment, Answer, Gid, Header, Rejection, SharedBytes, Stamp, Ticket, Wire};
use softefa_fabric::impostor::Impostor;
use softefa_fabric::{Arrival, Client, Endpoint, FabricDir, Hub, NoFiles, NodeName, Plan, Port, Tenancy};
use tempfile::TempDir;

use crate::input::Input;

static FABRIC: LazyLock<(FabricDir, Hub, TempDir)> = LazyLock::new(|| {
    let directory = crate::scratch_directory();
    let fabric = FabricDir::new(directory.path());
    (fabric.clone(), Hub::start(&fabric, NoFiles, &Plan::default()).unwrap(), directory)
});

struct Victim {
    peer: (Gid, u32),
    unanswered: usize,
}

impl Endpoint for Victim {
    fn respond(&mut self, card: usize, packet: &Arrival) {
        assert_eq!((card, packet.header.source), (0, self.peer.0));
        assert!(packet.stamp.is_none_or(|stamp| stamp.sender == self.peer.1));
        packet.answer(Ok(()));
    }

    fn answered(&mut self, _: usize, _: Ticket, answer: Answer, _: &SharedBytes) {
        assert_ne!(answer, Err(Rejection::Lost));
        answer.inspect_err(|rejection| assert!(!rejection.to_string().is_empty())).ok();
        self.unanswered = self.unanswered.checked_sub(1).expect("a packet has two answers");
    }
}

pub fn run(bytes: &[u8]) {
    let (fabric, mut input) = (&FABRIC.0, Input::new(bytes));
    let mut port = Port::attach(fabric, &NodeName::numbered(0), Tenancy::Shared, Default::default()).unwrap();
    let (mut witness, mut impostor) = (Client::connect(fabric).unwrap(), Impostor::connect(fabric).unwrap());
    let source = witness.describe(&NodeName::numbered(1)).unwrap()[0].gid;
    let sender = impostor.attach(NodeName::numbered(1)).unwrap();
    let (header, stamp) = (Header { source, ..Header::default() }, Stamp { sender, tag: 0, version: 1 });
    let inbound = impostor.offer_ring(&port, &[(header, None), (header, Some(stamp))].repeat(2)).unwrap();
    let (qp, mut victim) = (impostor.claim_qp().unwrap(), Victim { peer: (source, sender), unanswered: 0 });

    let send = |port: &mut Port| {
        let mut wire = port.wire(0);
        let route = wire.route(source, qp).unwrap();
        let has_room = wire.next_slot(route).is_ok();
        has_room.then(|| wire.send(route, source, &header, Ticket::default(), None)).into_iter().count()
    };
    victim.unanswered += send(&mut port);
    // Each call comes after the hub has passed on what was sent before it.
    port.lease(0).claim_qp().unwrap();
    let rings = [inbound, impostor.take_ring().unwrap()];

    let slot_size = rings[0].metadata().unwrap().len() / 64;
    for _ in 0..input.below(200) {
        match input.below(8) {
            0 => drop(port.receive(&mut victim)),
            1 => victim.unanswered += send(&mut port),
            _ => {
                // The mark, the label, the source, the payload, and the trailer.
                let (slot, field) = (
                    input.number(&[0u8, 1, 2, 3, 4]) % 64,
                    input.number(&[0u16, 0, 4, 20, 64, 68, 8992, 9000, 9008]),
                );
                let mark = u32::from(slot) << 2;
                let word = input.number(&[mark | 1, mark | 2, mark | 3, 0, 12, 1 << 16, 3 << 16, 1 << 18]);
                let at = u64::from(slot) * slot_size + u64::from(field) % (slot_size - 4);
                rings[input.below(2)].write_all_at(&word.to_le_bytes(), at).unwrap();
            }
        }
    }
    drop(impostor);
    witness.tenants().unwrap();
    port.receive(&mut victim);
    assert_eq!(victim.unanswered, 0);
}
