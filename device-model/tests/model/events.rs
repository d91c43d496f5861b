use softefa_device_model::abi::Operation;
use softefa_device_model::abi::io::CqDoorbell;

use crate::bench::*;

fn complete_one(a: &mut Node, b: &mut Node) {
    a.post(a.request(Operation::Read, 8));
    a.drain(b);
}

fn ring(node: &mut Node, doorbell: u32) {
    node.machine.put(CQ_DOORBELL, &doorbell);
    node.step();
}

#[test]
fn one_arm_gives_one_event() {
    let (mut a, mut b) = pair();
    complete_one(&mut a, &mut b);
    ring(&mut a, CqDoorbell::ARM | 1);
    assert_eq!(a.machine.events.get(), 0);
    complete_one(&mut a, &mut b);
    complete_one(&mut a, &mut b);
    assert_eq!(a.machine.events.get(), 1);
}

#[test]
fn an_arm_fires_at_once_for_an_unread_entry_that_no_event_stood_for() {
    let (mut a, mut b) = pair();
    complete_one(&mut a, &mut b);
    ring(&mut a, CqDoorbell::ARM);
    ring(&mut a, CqDoorbell::ARM | 1 << CqDoorbell::CMD_SN_SHIFT);
    assert_eq!(a.machine.events.get(), 1);
}

#[test]
fn a_poll_that_may_have_covered_an_arm_arms_unless_arms_are_trapped() {
    for (trapped, events) in [(false, 1), (true, 0)] {
        let (mut a, mut b) = pair();
        if trapped {
            a.card.trap_cq_arms(a.config.send_cq);
        }
        ring(&mut a, 0);
        complete_one(&mut a, &mut b);
        assert_eq!(a.machine.events.get(), events);
    }
}
