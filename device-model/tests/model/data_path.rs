use az::WrappingAs;
use softefa_device_model::abi::io::Cqe;
use softefa_device_model::abi::{AhNumber, Counter, Gid, Operation, QpState, Status};
use softefa_device_model::error::Violation;
use softefa_device_model::objects::QpChange;

use crate::bench::*;

fn to_state(state: QpState) -> QpChange {
    QpChange { state: Some(state), ..QpChange::default() }
}

#[test]
fn a_send_completes_only_when_it_is_acknowledged() {
    let (mut a, mut b) = pair();
    b.post_receive(100);
    a.send(100);
    a.step();
    assert_eq!(a.statuses(), []);
    a.drain(&mut b);
    assert_eq!((a.statuses(), b.statuses()), (vec![Status::Ok], vec![Status::Ok]));
    assert_eq!(b.machine.get(DATA)[..100], a.machine.get(DATA)[..100]);
    assert_eq!((a.machine.counter(Counter::SendBytes), b.machine.counter(Counter::RecvBytes)), (100, 100));
}

#[test]
fn doorbells_and_phases_wrap() {
    let (mut a, mut b) = pair();
    for message in 0..70_000u32 {
        b.post_receive(1);
        a.send(1);
        a.deliver(&mut b, 0);
        let ids: Vec<_> =
            a.poll().iter().chain(&b.poll()).map(|cqe| (cqe.req_id.get(), cqe.status)).collect();
        assert_eq!(ids, [(message.wrapping_as::<u16>(), 0); 2]);
    }
}

#[test]
fn a_small_message_overtakes_a_large_write() {
    let (mut a, mut b) = pair();
    b.post_receive(8);
    a.post(a.request(Operation::Write, 16 * MTU));
    a.send(8);
    a.drain(&mut b);
    assert_eq!(a.poll().iter().map(|cqe| cqe.req_id.get()).collect::<Vec<_>>(), [1, 0]);
}

#[test]
fn rnr_is_retried_as_often_as_asked_and_only_as_time_passes() {
    let (mut a, mut b) = pair();
    a.modify(QpChange { rnr_retry: Some(2), ..QpChange::default() }).unwrap();
    a.send(8);
    for attempts in 1..=3 {
        assert_eq!(a.statuses(), []);
        a.drain(&mut b);
        assert_eq!(a.machine.counter(Counter::TxPkts), attempts);
        a.wait(100);
    }
    assert_eq!(a.statuses(), [Status::RemoteErrorRnr]);
}

#[test]
fn of_many_requests_in_endless_rnr_one_probes() {
    let (mut a, mut b) = pair();
    (0..50).for_each(|_| a.send(8));
    a.drain(&mut b);
    a.wait(100);
    a.drain(&mut b);
    assert_eq!(a.machine.counter(Counter::TxPkts), 51);
}

#[test]
fn a_peer_that_goes_gives_9_before_an_operation_and_8_during_one() {
    let (mut a, mut b) = pair();
    a.post(a.request(Operation::Write, 16 * MTU));
    a.deliver(&mut b, 0);
    a.cable.peer_is_gone = true;
    a.step();
    a.send(8);
    a.step();
    assert_eq!(a.statuses(), [Status::RemoteErrorAbort, Status::RemoteErrorBadDestQpn]);
}

#[test]
fn deregistering_either_end_stops_an_operation_in_flight() {
    for (at_target, status) in [(false, Status::LocalErrorInvalidLkey), (true, Status::RemoteErrorBadAddress)]
    {
        let (mut a, mut b) = pair();
        a.post(a.request(Operation::Read, 16 * MTU));
        a.deliver(&mut b, 0);
        let node = if at_target { &mut b } else { &mut a };
        node.card.deregister_mr(&node.machine, &mut node.supply, node.key).unwrap();
        let before = a.machine.get(DATA);
        a.drain(&mut b);
        assert_eq!((a.statuses(), a.machine.get(DATA)), (vec![status], before));
    }
}

#[test]
fn sqd_drains_what_was_fetched_and_holds_the_rest() {
    let (mut a, mut b) = pair();
    a.post(a.request(Operation::Read, 8));
    a.step();
    a.modify(to_state(QpState::Sqd)).unwrap();
    a.post(a.request(Operation::Read, 8));
    assert!(a.card.query_qp(a.qp).unwrap().sq_draining);
    a.drain(&mut b);
    assert_eq!((a.statuses(), a.card.query_qp(a.qp).unwrap().sq_draining), (vec![Status::Ok], false));
    a.modify(to_state(QpState::Rts)).unwrap();
    a.drain(&mut b);
    assert_eq!(a.statuses(), [Status::Ok]);
}

#[test]
fn an_ack_that_comes_after_a_flush_completes_nothing() {
    let (mut a, mut b) = pair();
    a.post(a.request(Operation::Read, 8));
    a.step();
    a.modify(to_state(QpState::Err)).unwrap();
    let before = a.machine.get(DATA);
    a.drain(&mut b);
    assert_eq!((a.statuses(), a.machine.get(DATA)), (vec![Status::Flushed], before));
}

#[test]
fn a_sender_without_a_handle_is_named_by_its_gid() {
    let (mut a, mut b) = pair();
    b.card.destroy_ah(&b.machine, &mut b.supply, b.config.pd, b.ah).unwrap();
    b.post_receive(8);
    a.send(8);
    a.drain(&mut b);
    let [Cqe { ah, extension, .. }] = b.poll()[..] else { panic!("not one completion") };
    assert_eq!((AhNumber(ah.get()), Gid(extension)), (AhNumber::UNKNOWN, gid(1)));
}

#[test]
fn a_doorbell_past_the_ring_breaks_the_queue_pair() {
    let (mut a, _) = pair();
    a.machine.put(SEND_DOORBELL, &(DEPTH + 1));
    a.step();
    assert_eq!((a.card.query_qp(a.qp).unwrap().state, a.cable.in_flight.len()), (QpState::Err, 0));
    assert_eq!(
        a.machine.warnings.take(),
        [Violation::SendDoorbell { qp: a.qp, posted: DEPTH + 1, room: DEPTH }]
    );
}
