//! SRD on a fabric that loses, repeats and reorders.

use az::Az;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use softefa_device_model::abi::io::TxMetaDesc;
use softefa_device_model::abi::{Access, Counter, Operation, QpState, Status};
use softefa_device_model::error::AdminError;
use softefa_device_model::objects::{MrConfig, QpChange};
use softefa_device_model::platform::{FaultAction, Overtaking};
use softefa_device_model::profile::{Capabilities, Profile, Resource};

use crate::bench::*;

const LOST: FaultAction = FaultAction {
    is_lost: true,
    ack_is_lost: false,
    is_repeated: false,
    delay: ZERO,
    ack_delay: ZERO,
    overtaking: Overtaking::NONE,
};
const UNHEARD: FaultAction = FaultAction { is_lost: false, ack_is_lost: true, ..LOST };
const ZERO: std::time::Duration = std::time::Duration::ZERO;
/// Each request has this much of both nodes' memory to itself.
const AREA: u64 = 3 * MTU as u64;

fn run_for(milliseconds: u64, a: &mut Node, b: &mut Node) {
    for _ in 0..milliseconds {
        a.drain(b);
        a.wait(1000);
        b.wait(1000);
    }
}

#[test]
fn a_silent_peer_gives_15_until_it_has_acked_and_then_13() {
    let (mut a, mut b) = pair();
    for (faults, status) in
        [(500, Status::LocalErrorUnreachRemote), (50, Status::Ok), (500, Status::LocalErrorUnrespRemote)]
    {
        a.cable.faults = Some(vec![LOST; faults]);
        a.post(a.request(Operation::Write, 8));
        run_for(2500, &mut a, &mut b);
        assert_eq!(a.statuses(), [status]);
    }
    assert_eq!(a.machine.counter(Counter::UnresponsiveRemoteEvents), 2);
}

#[test]
fn a_retransmission_reaches_no_new_qp_with_the_same_number() {
    let (mut a, mut b) = pair();
    a.cable.faults = Some(vec![LOST; 3]);
    a.post(a.request(Operation::Write, 8));
    let before = b.machine.get(DATA);
    run_for(2, &mut a, &mut b);
    b.replace_qp();
    run_for(10, &mut a, &mut b);
    assert_eq!((a.statuses(), b.machine.get(DATA) == before), (vec![Status::RemoteErrorBadDestQpn], true));

    a.cable.faults = Some(vec![LOST]);
    a.post(a.request(Operation::Write, 8));
    run_for(10, &mut a, &mut b);
    assert_eq!(a.statuses(), [Status::Ok]);
}

#[test]
fn the_counters_say_what_was_sent_again() {
    let (mut a, mut b) = pair();
    a.cable.faults = Some(vec![LOST, UNHEARD, LOST]);
    b.post_receive(100);
    a.send(100);
    run_for(10, &mut a, &mut b);
    let counted = [Counter::RetransPkts, Counter::RetransBytes, Counter::RetransTimeoutEvents]
        .map(|it| a.machine.counter(it));
    assert_eq!((counted, b.machine.counter(Counter::RecvWrs)), ([3, 300, 1], 1));
}

#[test]
fn a_lost_ack_is_honoured_when_its_sender_has_gone() {
    let (mut a, mut b) = pair();
    a.cable.faults = Some(vec![UNHEARD]);
    b.post_receive(8);
    a.send(8);
    a.drain(&mut b);
    a.cable.peer_is_gone = true;
    run_for(10, &mut a, &mut b);
    assert_eq!(a.statuses(), [Status::Ok]);
}

#[test]
fn a_stopped_peer_fails_nothing() {
    let (mut a, mut b) = pair();
    a.cable.faults = Some(vec![LOST]);
    a.post(a.request(Operation::Write, 8));
    for _ in 0..3 {
        a.step();
        a.wait(60_000_000);
    }
    run_for(1, &mut a, &mut b);
    assert_eq!(a.statuses(), [Status::Ok]);
}

#[test]
fn a_promised_block_is_never_split_between_packets() {
    let (mut a, _) = pair_of(Profile {
        capabilities: Capabilities { ordered_blocks: true, ..Default::default() },
        ..Default::default()
    });
    let mut wqe = a.request(Operation::Write, 3 * MTU);
    wqe.data[0].address = (DATA.start + 40).into();
    a.post(wqe);
    a.step();
    let starts: Vec<_> = a
        .cable
        .in_flight
        .iter()
        .map(|(header, ..)| (header.remote_address + u64::from(header.packet_offset)) % 128)
        .collect();
    assert_eq!(starts, [40, 0, 0, 0]);
}

#[test]
fn what_is_too_many_small_pages_fits_in_huge_ones() {
    let (mut a, _) = pair();
    let pages =
        |page_shift| MrConfig { page_shift, ..region(a.config.pd, Some(0..8 << 20), Access::empty()) };
    assert_eq!(a.card.register_mr(&mut a.supply, &pages(12)), Err(AdminError::Exhausted(Resource::Page)));
    assert!(a.card.register_mr(&mut a.supply, &pages(21)).is_ok());
}

#[derive(Clone, Copy, Debug)]
enum Teardown {
    Error,
    Destroy,
    DestroyPeer,
}

fn faults() -> impl Strategy<Value = FaultAction> {
    any::<[u8; 3]>().prop_map(|[lost, unheard, repeated]| FaultAction {
        is_lost: lost < 64,
        ack_is_lost: unheard < 64,
        is_repeated: repeated < 96,
        ..LOST
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(0xefa),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_schedule_gives_each_request_one_completion_and_intact_data(
        requests in vec((0..4u8, 1..=AREA.az::<u32>()), 1..9),
        faults in vec(faults(), 0..100),
        script in vec((0..8u8, any::<usize>()), 0..200),
        teardown in proptest::option::weighted(
            0.3,
            prop_oneof![Just(Teardown::Error), Just(Teardown::Destroy), Just(Teardown::DestroyPeer)],
        ),
    ) {
        let (mut a, mut b) = pair();
        a.cable.faults = Some(faults);
        // Receives land in the first area, and request N has area N + 1.
        let area = |id: usize, length: u32| {
            DATA.start + (id as u64 + 1) * AREA..DATA.start + (id as u64 + 1) * AREA + u64::from(length)
        };
        let requests: Vec<_> = requests
            .into_iter()
            .enumerate()
            .map(|(id, (kind, length))| {
                let operation = Operation::from_repr(kind.min(2)).unwrap();
                let length = if operation == Operation::Send { length.min(MTU) } else { length };
                let (mut wqe, needs_receive) = (a.request(operation, length), kind % 3 == 0);
                wqe.data.iter_mut().for_each(|buffer| buffer.address = area(id, 0).start.into());
                wqe.meta.ctrl1 |= if needs_receive { TxMetaDesc::HAS_IMM } else { 0 };
                wqe.meta.immediate_data = id.az::<u32>().into();
                a.post(wqe);
                (
                    operation,
                    needs_receive,
                    if operation == Operation::Read { &b } else { &a }.machine.get(area(id, length)),
                )
            })
            .collect();

        let (mut completed, mut received) = (Vec::new(), Vec::new());
        let mut look = |a: &mut Node, b: &mut Node| {
            for id in b.poll().iter().map(|cqe| cqe.imm.get() as usize) {
                let (operation, _, bytes) = &requests[id];
                let start = if *operation == Operation::Send { DATA.start } else { area(id, 0).start };
                assert_eq!(&b.machine.get(start..start + bytes.len() as u64), bytes);
                received.push(id);
            }
            for cqe in a.poll() {
                let (id, status) = (usize::from(cqe.req_id.get()), cqe.status);
                let (operation, _, bytes) = &requests[id];
                if status == 0 && *operation != Operation::Send {
                    let (target, area) =
                        (if *operation == Operation::Read { &*a } else { &*b }, area(id, bytes.len().az()));
                    assert_eq!(&target.machine.get(area.clone()), bytes);
                    // The memory is its owner's again, so no late copy may touch it.
                    target.machine.put(area.start, &vec![0xff_u8; bytes.len()][..]);
                }
                completed.push((id, status));
            }
        };

        let mut receives = 0;
        for (action, choice) in script {
            match action {
                0 if receives < requests.len() => {
                    receives += 1;
                    b.post_receive(MTU.az())
                }
                1 => a.wait(choice as u64 % 1000),
                2 => a.repeat(&mut b, choice),
                _ => _ = a.deliver(&mut b, choice),
            }
            look(&mut a, &mut b);
        }
        match teardown {
            Some(Teardown::Error) => {
                a.modify(QpChange { state: Some(QpState::Err), ..QpChange::default() }).unwrap()
            }
            Some(Teardown::Destroy) => a.card.destroy_qp(&a.machine, &mut a.supply, a.qp).unwrap(),
            Some(Teardown::DestroyPeer) => b.card.destroy_qp(&b.machine, &mut b.supply, b.qp).unwrap(),
            None => {}
        }
        (receives..requests.len()).for_each(|_| b.post_receive(MTU.az()));
        for _ in 0..300 {
            a.wait(20_000);
            a.deliver(&mut b, 0);
            look(&mut a, &mut b);
            a.repeat(&mut b, 0);
            look(&mut a, &mut b);
        }

        for (id, (operation, needs_receive, bytes)) in requests.iter().enumerate() {
            let statuses: Vec<_> = completed.iter().filter(|it| it.0 == id).map(|it| it.1).collect();
            let arrivals = received.iter().filter(|&&it| it == id).count();
            prop_assert!(
                statuses.len() == 1 || statuses.is_empty() && matches!(teardown, Some(Teardown::Destroy))
            );
            prop_assert!(statuses == [0] || teardown.is_some());
            prop_assert!(arrivals == usize::from(*needs_receive) || arrivals == 0 && statuses != [0]);
            if statuses == [0] && *operation == Operation::Write {
                prop_assert_eq!(b.machine.get(area(id, bytes.len().az())), vec![0xff; bytes.len()]);
            }
        }
    }
}
