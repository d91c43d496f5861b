//! WQEs, receive descriptors and doorbells, between two honest cards. Each request completes once,
//! and no descriptor opens more memory than its key does.

use az::WrappingAs;
use softefa_device_model::abi::io::{CqDoorbell, Cqe, FAST_INV, FAST_REG, FastMrRegReq, TxMetaDesc, TxWqe};
use softefa_device_model::abi::{Access, Key, Operation, QpState};
use softefa_device_model::objects::QpChange;
use zerocopy::IntoBytes;

use crate::bench::{CQ_DOORBELL, DATA, DEPTH};
use crate::data_path::{self, END_OF_RINGS, Watched};
use crate::input::Input;

const PAGE_LIST: u64 = END_OF_RINGS;

#[derive(Clone, Copy)]
enum Software {
    /// Never overruns a ring, so its completions can be counted.
    Orderly,
    RingsAnything,
    HasFastMr(Key),
}

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let [mut sender, mut receiver] = data_path::pair(input);
    let software = match input.below(3) {
        0 => Software::Orderly,
        1 => Software::RingsAnything,
        _ => Software::HasFastMr(allocate_fast_mr(&mut sender)),
    };
    let mut posted = Vec::new();
    while !input.is_empty() {
        match (input.below(16), software) {
            (..5, Software::Orderly) if posted.len() == DEPTH as usize => break,
            (..5, _) => {
                let mut wqe = sender.request(input, &receiver.regions);
                input.damage(&mut wqe.meta);
                input.damage(&mut wqe.data[..2]);
                wqe.meta.req_id = posted.len().wrapping_as::<u16>().into();
                posted.push(wqe.meta);
                sender.post(wqe);
            }
            (5..7, _) => receiver.post_descriptor(input),
            (7, _) => sender.disturb(input),
            (8, _) => receiver.disturb(input),
            (9..11, Software::RingsAnything) => {
                ring(if input.any() { &mut sender } else { &mut receiver }, input)
            }
            (9..11, Software::HasFastMr(key)) => sender.post(fast_request(&sender, input, key)),
            _ => deliver(&mut sender, &mut receiver, input),
        }
    }

    sender.check_that_requests_end();
    let _ = sender.node.modify(QpChange { state: Some(QpState::Err), ..QpChange::default() });
    sender.step();
    assert_eq!(sender.node.card.depths(&sender.node.machine)[0], 0, "a request has outlived the flush");
    if let Software::Orderly = software {
        check_completions(&posted, &sender.node.poll());
    }
}

fn check_completions(posted: &[TxMetaDesc], completions: &[Cqe]) {
    let mut counts = vec![0; posted.len()];
    for cqe in completions {
        counts[usize::from(cqe.req_id.get())] += 1;
    }
    for (meta, count) in posted.iter().zip(counts) {
        let is_wanted = meta.ctrl2 & TxMetaDesc::COMP_REQ != 0;
        assert!(count == 1 || count == 0 && !is_wanted, "{count} completions of {meta:?}");
    }
}

fn deliver(sender: &mut Watched, receiver: &mut Watched, input: &mut Input) {
    sender.step();
    receiver.step();
    let cable = &mut sender.node.cable;
    if let Some((header, slot, packet_id)) = cable.repeats.pop_if(|_| input.any()) {
        let _ = receiver.respond(&header, packet_id, &slot);
    } else if !cable.in_flight.is_empty() {
        let (header, context, slot, trailer) = cable.in_flight.remove(input.below(cable.in_flight.len()));
        let ack = receiver.respond(&header, trailer.and_then(|it| it.packet_id), &slot);
        sender.on_ack(context, ack, &slot);
    }
}

fn ring(Watched { node, .. }: &mut Watched, input: &mut Input) {
    let rings = [node.config.send_ring, node.config.receive_ring].map(|ring| ring.doorbell.offset);
    let doorbell = input.pick(&[rings[0], rings[1], CQ_DOORBELL]);
    node.machine.put(doorbell, &input.number(&[0, 1, DEPTH, DEPTH + 1, 0xffff, CqDoorbell::ARM]));
    if input.one_in(4) {
        for state in [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts] {
            let qkey = Some(crate::bench::QKEY);
            node.modify(QpChange { state: Some(state), qkey, ..QpChange::default() }).unwrap();
        }
    }
}

fn allocate_fast_mr(Watched { node, regions, is_confined, .. }: &mut Watched) -> Key {
    let key = node.card.alloc_mr(&mut node.supply, node.config.pd, 4).unwrap();
    regions.add_all_data(key);
    *is_confined = false;
    key
}

fn fast_request(Watched { node, .. }: &Watched, input: &mut Input, key: Key) -> TxWqe {
    const GENERATION: u32 = 1 << 20;
    let mut page = || input.number(&[DATA.start, DATA.start + 0x1000, 0u64.wrapping_sub(0x1000)]);
    node.machine.put(PAGE_LIST, &[page(), page(), page()]);
    let (list, pages) = input.pick(&[(FastMrRegReq::DIRECT_PBL, PAGE_LIST), (0, DATA.start)]);
    let request = FastMrRegReq {
        lkey: input.number(&[key.0, key.0, key.0 + GENERATION]).into(),
        permissions: input.number(&[Access::all().bits()]),
        flags: input.number(&[12, 13, 16]) | list,
        reserved: [0; 2],
        iova: input.number(&[DATA.start]).into(),
        mr_length: input.number(&[DATA.end - DATA.start, 0x1000]).into(),
        pbl: input.number(&[pages]).into(),
    };
    let mut wqe = node.request(Operation::Send, 0);
    wqe.meta.ctrl1 |= input.pick(&[FAST_REG, FAST_INV]);
    request.write_to_prefix(wqe.data.as_mut_bytes()).expect("a WQE has room for it");
    input.damage(&mut wqe);
    wqe
}
