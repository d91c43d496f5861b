//! The checks must report misuse that can do harm, and nothing else.

use std::time::Duration;

use softefa_device_model::abi::io::{CqDoorbell, TxMetaDesc};
use softefa_device_model::abi::{CqNumber, Operation, Status};
use softefa_device_model::card::Device;
use softefa_device_model::error::{FindingKind, Nak};
use softefa_device_model::objects::Polled;
use softefa_device_model::platform::{Ack, FaultAction, TxContext};

use crate::bench::*;

/// Each shape has an operation, a length, and whether it carries immediate data.
const SHAPES: [(Operation, u32, bool); 4] = [
    (Operation::Send, 100, false),
    (Operation::Write, 100, false),
    (Operation::Write, 3 * MTU, false),
    (Operation::Write, 3 * MTU, true),
];

/// What software does to a request that has not completed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Change,
    Deregister,
    DestroyAh,
}

/// What becomes of the packet that has a request's last bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    AckIsLate,
    AckIsLost,
    LinkIsCutAfterIt,
    LinkIsCutBeforeIt,
    IsLost,
    IsLate,
}

impl Act {
    fn commit(self, a: &mut Node) -> FindingKind {
        match self {
            Self::Change => {
                a.machine.put(DATA.start, &[0xee_u8; 3 * MTU as usize]);
                FindingKind::BufferChanged
            }
            Self::Deregister => {
                a.card.deregister_mr(&a.machine, &mut a.supply, a.key).unwrap();
                FindingKind::EarlyDeregistration
            }
            Self::DestroyAh => {
                a.card.destroy_ah(&a.machine, &mut a.supply, a.config.pd, a.ah).unwrap();
                FindingKind::EarlyAhDestruction
            }
        }
    }
}

fn checked_pair() -> (Node, Node) {
    let (mut a, mut b) = pair();
    a.card.enable_checks(Duration::ZERO);
    b.card.enable_checks(Duration::ZERO);
    (a, b)
}

fn findings(node: &Node) -> Vec<FindingKind> {
    node.machine.warnings.take().iter().map(|it| it.kind()).collect()
}

fn settle(a: &mut Node, b: &mut Node) {
    for _ in 0..5 {
        a.step();
        a.drain(b);
        a.wait(20_000);
    }
}

/// Posts a request, and delivers all but its last bytes. Returns an ACK that has yet to arrive.
fn send_until(
    fate: Fate,
    (operation, length, has_immediate): (Operation, u32, bool),
    a: &mut Node,
    b: &mut Node,
) -> Option<(TxContext, Ack)> {
    let earlier = (length.div_ceil(MTU) - 1) as usize;
    let (is_lost, ack_is_lost) = (fate == Fate::IsLost, fate == Fate::AckIsLost);
    let last = FaultAction { is_lost, ack_is_lost, ..FaultAction::default() };
    a.cable.faults = Some([vec![last], vec![FaultAction::default(); earlier]].concat());
    let mut wqe = a.request(operation, length);
    wqe.meta.ctrl1 |= if has_immediate { TxMetaDesc::HAS_IMM } else { 0 };
    b.post_receive(100);
    a.post(wqe);
    for _ in 0..earlier {
        assert!(a.deliver(b, 0));
    }
    a.step();
    if matches!(fate, Fate::IsLost | Fate::IsLate) {
        return None;
    }
    let (header, context, slot, trailer) = a.cable.in_flight.remove(0);
    let mut ack = Err(Nak::Lost);
    if fate != Fate::LinkIsCutBeforeIt {
        b.card.respond(&b.machine, &header, trailer.unwrap().packet_id, &slot, |given| ack = given);
    }
    match fate {
        Fate::AckIsLate => return Some((context, ack)),
        Fate::AckIsLost => a.card.on_ack(&a.machine, context, ack, &slot),
        _ => a.card.on_ack(&a.machine, context, Err(Nak::Lost), &slot),
    }
    None
}

#[test]
fn nothing_matters_once_the_target_has_the_bytes() {
    for (shape, has_checks) in SHAPES.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
        for fate in [Fate::AckIsLate, Fate::AckIsLost, Fate::LinkIsCutAfterIt] {
            for act in [Act::Change, Act::Deregister, Act::DestroyAh] {
                let (mut a, mut b) = if has_checks { checked_pair() } else { pair() };
                let bytes = DATA.start..DATA.start + u64::from(shape.1);
                let sent = a.machine.get(bytes.clone());
                let late = send_until(fate, shape, &mut a, &mut b);
                act.commit(&mut a);
                settle(&mut a, &mut b);
                if let Some((context, ack)) = late {
                    a.card.on_ack(&a.machine, context, ack, &[]);
                    settle(&mut a, &mut b);
                }
                // SRD.txt says that the requests of a destroyed AH complete in error.
                let status = if act == Act::DestroyAh { Status::Flushed } else { Status::Ok };
                assert_eq!(
                    (findings(&a), a.statuses()),
                    (vec![], vec![status]),
                    "{shape:?} {fate:?} {act:?}"
                );
                assert_eq!(b.machine.get(bytes), sent);
            }
        }
    }
}

#[test]
fn each_act_is_reported_once_while_the_target_lacks_some_bytes() {
    let cases = [
        (Fate::IsLost, Act::Change),
        (Fate::IsLost, Act::Deregister),
        (Fate::IsLost, Act::DestroyAh),
        (Fate::IsLate, Act::Change),
        (Fate::LinkIsCutBeforeIt, Act::Change),
        (Fate::LinkIsCutBeforeIt, Act::Deregister),
    ];
    for shape in SHAPES {
        for (fate, act) in cases {
            let (mut a, mut b) = checked_pair();
            send_until(fate, shape, &mut a, &mut b);
            let kind = act.commit(&mut a);
            settle(&mut a, &mut b);
            assert_eq!(findings(&a), [kind], "{shape:?} {fate:?} {act:?}");
        }
    }
}

#[test]
fn a_packet_that_a_cut_link_lost_is_sent_again_with_its_bytes() {
    for shape in SHAPES {
        let (mut a, mut b) = checked_pair();
        send_until(Fate::LinkIsCutBeforeIt, shape, &mut a, &mut b);
        settle(&mut a, &mut b);
        assert_eq!((findings(&a), a.statuses()), (vec![], vec![Status::Ok]));
        let bytes = DATA.start..DATA.start + u64::from(shape.1);
        assert_eq!(b.machine.get(bytes.clone()), a.machine.get(bytes));
    }
}

#[test]
fn a_send_needs_its_buffer_after_an_rnr_nak_even_a_lost_one() {
    for ack_is_lost in [false, true] {
        let (mut a, mut b) = checked_pair();
        a.cable.faults = Some(vec![FaultAction { ack_is_lost, ..FaultAction::default() }]);
        a.send(100);
        a.drain(&mut b);
        let kind = Act::Change.commit(&mut a);
        b.post_receive(100);
        settle(&mut a, &mut b);
        assert_eq!(findings(&a), [kind]);
    }
}

#[test]
fn a_read_needs_its_mr_until_the_response_has_landed() {
    let (mut a, mut b) = checked_pair();
    send_until(Fate::AckIsLost, (Operation::Read, 100, false), &mut a, &mut b);
    let kind = Act::Deregister.commit(&mut a);
    settle(&mut a, &mut b);
    assert_eq!((findings(&a), a.statuses()), (vec![kind], vec![Status::LocalErrorInvalidLkey]));
}

#[test]
fn only_the_bits_that_must_be_zero_are_reserved() {
    let (mut a, _) = checked_pair();
    let mut wqe = a.request(Operation::Send, 8);
    (wqe.meta.reserved, wqe.meta.reserved2) = (0xff, [0xff; 6]);
    a.post(wqe);
    a.step();
    assert_eq!(findings(&a), []);
    wqe.meta.ctrl3 = TxMetaDesc::CTRL3_RESERVED;
    a.post(wqe);
    a.step();
    assert_eq!(findings(&a), [FindingKind::ReservedBits]);
}

fn complete(count: u32, a: &mut Node, b: &mut Node) {
    for _ in 0..count {
        a.post(a.request(Operation::Write, 8));
        a.drain(b);
    }
}

fn report_poll(a: &mut Node, polled: Polled) -> CqNumber {
    let cq = a.config.send_cq;
    a.card.begin_poll(cq);
    a.card.end_poll(cq, polled);
    cq
}

#[test]
fn a_stale_consumer_index_is_no_overflow() {
    for doorbell in [1, 1 | CqDoorbell::ARM] {
        let (mut a, mut b) = checked_pair();
        complete(1, &mut a, &mut b);
        a.machine.put(CQ_DOORBELL, &doorbell);
        complete(3 * CQ_DEPTH, &mut a, &mut b);
        a.machine.put(CQ_DOORBELL, &(2 * CQ_DEPTH + 1));
        a.step();
        assert_eq!(findings(&a), []);
    }
}

#[test]
fn an_index_that_is_too_old_when_it_is_written_shows_an_overflow() {
    let (mut a, mut b) = checked_pair();
    complete(CQ_DEPTH + 2, &mut a, &mut b);
    a.step();
    a.machine.put(CQ_DOORBELL, &1u32);
    a.step();
    a.step();
    assert_eq!(findings(&a), [FindingKind::CqOverflow]);
}

#[test]
fn counted_polls_show_the_first_entry_that_has_no_room() {
    for (polled, consumed) in [(Polled::Exactly(3), 3), (Polled::UpToAll, 5)] {
        let (mut a, mut b) = checked_pair();
        complete(5, &mut a, &mut b);
        report_poll(&mut a, polled);
        complete(CQ_DEPTH + consumed - 5, &mut a, &mut b);
        assert_eq!(findings(&a), []);
        complete(1, &mut a, &mut b);
        assert_eq!(findings(&a), [FindingKind::CqOverflow]);
    }
}

#[test]
fn a_poll_in_progress_may_have_made_room() {
    let (mut a, mut b) = checked_pair();
    complete(1, &mut a, &mut b);
    let cq = report_poll(&mut a, Polled::Exactly(1));
    complete(CQ_DEPTH, &mut a, &mut b);
    a.card.begin_poll(cq);
    complete(1, &mut a, &mut b);
    assert_eq!(findings(&a), []);
}
