//! Property tests. They are seeded, so every run tries the same cases. `PROPTEST_CASES` asks for more.

use az::Az;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use softefa_device_model::abi::io::TxMetaDesc;
use softefa_device_model::abi::{Access, Operation, Status};
use softefa_device_model::card::Device;
use zerocopy::IntoBytes;

use crate::bench::*;

const SIZE: u64 = DATA.end - DATA.start;

fn unregistered_bytes(node: &Node) -> [Vec<u8>; 2] {
    [AROUND_DATA.start..DATA.start, DATA.end..AROUND_DATA.end].map(|range| node.machine.get(range))
}

/// Mostly valid input reaches further into the card than noise does.
fn damage(bytes: &mut [u8], flips: &[(usize, u8)]) {
    flips.iter().for_each(|&(at, bit)| bytes[at % bytes.len()] ^= 1 << (bit % 8));
}

fn operation() -> impl Strategy<Value = Operation> {
    prop_oneof![Just(Operation::Send), Just(Operation::Read), Just(Operation::Write)]
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(0xefa),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_write_lands_whole_before_its_completion_or_not_at_all(
        offset in 0..SIZE,
        length in 0..SIZE,
        split in 0..SIZE,
        order in vec(any::<usize>(), 1..32),
    ) {
        let (mut a, mut b) = pair();
        // The target's MR is two extents, swapped.
        let extents = [DATA.start + split..DATA.end, DATA.start..DATA.start + split];
        let key =
            b.card.register_mr(&mut b.supply, &region(b.config.pd, extents.clone(), Access::all())).unwrap();
        let contents = |node: &Node| extents.clone().map(|extent| node.machine.get(extent)).concat();
        let (fits, mut expected) = (offset + length <= SIZE, contents(&b));
        if fits {
            expected[offset.az::<usize>()..][..length.az::<usize>()]
                .copy_from_slice(&a.machine.get(DATA)[..length.az::<usize>()]);
        }

        let mut wqe = a.request(Operation::Write, length.az());
        wqe.meta.ctrl1 |= TxMetaDesc::HAS_IMM;
        (wqe.data[0].key, wqe.data[0].address) = (key.0.into(), (DATA.start + offset).into());
        b.post_receive(0);
        a.post(wqe);
        let (mut choices, mut received) = (order.iter().cycle(), Vec::new());
        while received.is_empty() && a.deliver(&mut b, *choices.next().unwrap()) {
            received = b.statuses();
        }
        prop_assert_eq!(contents(&b), expected);
        prop_assert_eq!(received.len(), usize::from(fits));
        prop_assert_eq!(a.statuses(), [if fits { Status::Ok } else { Status::RemoteErrorBadAddress }]);
    }

    #[test]
    fn a_read_is_whole_in_any_order(length in 0..=SIZE, order in vec(any::<usize>(), 1..32)) {
        let (mut a, mut b) = pair();
        let expected =
            [&b.machine.get(DATA)[..length.az::<usize>()], &a.machine.get(DATA)[length.az::<usize>()..]]
                .concat();
        a.post(a.request(Operation::Read, length.az()));
        order.iter().cycle().take_while(|&&choice| a.deliver(&mut b, choice)).count();
        prop_assert_eq!((a.statuses(), a.machine.get(DATA)), (vec![Status::Ok], expected));
    }

    #[test]
    fn each_message_arrives_once_however_late_its_receive(
        script in vec((0..4u8, any::<usize>()), 0..DEPTH as usize),
    ) {
        let (mut a, mut b) = pair();
        let (mut sends, mut receives) = (0, 0);
        for (action, choice) in script {
            match action {
                0 => {
                    sends += 1;
                    a.send(sends)
                }
                1 => {
                    receives += 1;
                    b.post_receive(MTU.az())
                }
                2 => a.wait(100),
                _ => _ = a.deliver(&mut b, choice),
            }
        }
        (receives..sends).for_each(|_| b.post_receive(MTU.az()));
        a.wait(100);
        a.drain(&mut b);
        let mut lengths: Vec<_> = b.poll().iter().map(|cqe| u32::from(cqe.length.get())).collect();
        lengths.sort();
        prop_assert_eq!(lengths, Vec::from_iter(1..=sends));
        prop_assert_eq!(a.statuses(), vec![Status::Ok; sends as usize]);
    }

    #[test]
    fn a_damaged_wqe_completes_once_and_stays_within_regions(
        requests in vec((operation(), 0..2 * SIZE.az::<u32>(), vec(any::<(usize, u8)>(), 0..6)), 1..16),
    ) {
        let (mut a, mut b) = pair();
        let before = [&a, &b].map(unregistered_bytes);
        for (operation, length, flips) in requests {
            let mut wqe =
                a.request(operation, if operation == Operation::Send { length % MTU } else { length });
            damage(&mut wqe.as_mut_bytes()[..64], &flips);
            wqe.meta.ctrl2 |= TxMetaDesc::COMP_REQ;
            b.post_receive(MTU.az());
            a.post(wqe);
            a.drain(&mut b);
            prop_assert_eq!(Vec::from_iter(a.poll().iter().map(|cqe| cqe.req_id)), [wqe.meta.req_id]);
        }
        prop_assert_eq!([&a, &b].map(unregistered_bytes), before);
    }

    #[test]
    fn a_damaged_packet_is_acked_and_stays_within_regions(
        operation in operation(),
        damages in vec(vec(any::<(usize, u8)>(), 1..6), 32),
    ) {
        let (mut a, mut b) = pair();
        let before = unregistered_bytes(&b);
        a.post(a.request(operation, MTU));
        a.step();
        let mut acks = 0;
        for flips in &damages {
            let mut header = a.cable.in_flight[0].0;
            damage(header.as_mut_bytes(), flips);
            b.post_receive(MTU.az());
            b.card.respond(&b.machine, &header, None, &empty_slot(), |_| acks += 1);
        }
        prop_assert_eq!((acks, unregistered_bytes(&b)), (damages.len(), before));
    }
}
