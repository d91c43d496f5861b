use softefa_device_model::abi::{Access, Operation, QpState};
use softefa_device_model::error::AdminError;
use softefa_device_model::objects::{CqConfig, QpChange, QpConfig, WorkQueue};
use softefa_device_model::platform::Address;
use softefa_device_model::profile::Resource;

use crate::bench::*;

#[test]
fn an_object_in_use_cannot_be_destroyed() {
    let (Node { mut card, mut supply, config, .. }, _) = pair();
    assert!(matches!(card.destroy_cq(&mut supply, config.send_cq), Err(AdminError::InUse(_))));
    assert!(matches!(card.dealloc_pd(&mut supply, config.pd), Err(AdminError::InUse(_))));
    assert!(matches!(card.dealloc_uar(&mut supply, config.uar), Err(AdminError::InUse(_))));
}

#[test]
fn destroying_everything_returns_every_supply() {
    let (Node { mut card, machine, mut supply, config, qp, ah, key, .. }, _) = pair();
    card.destroy_qp(&machine, &mut supply, qp).unwrap();
    card.destroy_ah(&machine, &mut supply, config.pd, ah).unwrap();
    card.deregister_mr(&machine, &mut supply, key).unwrap();
    card.destroy_cq(&mut supply, config.send_cq).unwrap();
    card.dealloc_pd(&mut supply, config.pd).unwrap();
    card.dealloc_uar(&mut supply, config.uar).unwrap();
    assert_eq!(supply.taken.into_values().collect::<Vec<_>>(), [0; 7]);
}

#[test]
fn a_region_of_too_many_pages_takes_nothing() {
    let (Node { mut card, mut supply, config, .. }, _) = pair();
    let before = supply.taken.clone();
    let huge = region(config.pd, std::iter::once(0..1 << 20), Access::empty());
    assert_eq!(card.register_mr(&mut supply, &huge), Err(AdminError::Exhausted(Resource::Page)));
    assert_eq!(supply.taken, before);
}

#[test]
fn a_domain_has_one_counted_handle_for_each_destination() {
    let (Node { mut card, machine, mut supply, config, ah, .. }, _) = pair();
    assert_eq!(card.create_ah(&machine, &mut supply, config.pd, gid(2)), Ok(ah));
    let destroyed = [(); 3].map(|()| card.destroy_ah(&machine, &mut supply, config.pd, ah).is_ok());
    assert_eq!(destroyed, [true, true, false]);
}

#[test]
fn rings_of_impossible_shapes_are_refused() {
    let (Node { mut card, machine, mut supply, config, .. }, _) = pair();
    let cq = cq_config(config.uar);
    for bad in
        [CqConfig { depth: 3, ..cq }, CqConfig { depth: 1 << 16, ..cq }, CqConfig { entry_size: 16, ..cq }]
    {
        assert!(matches!(card.create_cq(&machine, &mut supply, bad), Err(AdminError::OutOfRange { .. })));
    }
    for (entries, entry_size) in [(3, 64), (8192, 64), (4096, 128), (8, 32), (8, 0)] {
        let bad = QpConfig { send_ring: WorkQueue { entries, entry_size, ..config.send_ring }, ..config };
        assert!(matches!(card.create_qp(&machine, &mut supply, bad), Err(AdminError::OutOfRange { .. })));
    }
}

#[test]
fn a_refused_transition_changes_no_attribute() {
    let (mut node, _) = pair();
    let change = QpChange { state: Some(QpState::Init), qkey: Some(1), ..QpChange::default() };
    assert_eq!(node.modify(change), Err(AdminError::Transition { from: QpState::Rts, to: QpState::Init }));
    assert_eq!(node.card.query_qp(node.qp).unwrap().qkey, QKEY);
}

#[test]
fn a_reset_returns_every_supply_and_ignores_late_acks() {
    let (mut a, mut b) = pair();
    a.card.alloc_mr(&mut a.supply, a.config.pd, 2).unwrap();
    a.card.create_counter(&a.machine, &mut a.supply, a.config.uar, Address::host(16)).unwrap();
    a.post(a.request(Operation::Read, 8));
    a.step();
    a.card.reset(&mut a.supply);
    a.drain(&mut b);
    assert_eq!(a.statuses(), []);
    assert_eq!(a.supply.taken.into_values().collect::<Vec<_>>(), [0; 8]);
}

#[test]
fn no_generation_of_a_fast_regions_key_is_another_regions() {
    let (Node { mut card, mut supply, config, key, .. }, _) = pair();
    let generation = 1 << 20;
    supply.last_name = generation + key.0 - 1;
    let fast = card.alloc_mr(&mut supply, config.pd, 1).unwrap();
    supply.last_name = generation + fast.0 - 1;
    let plain = card.register_mr(&mut supply, &region(config.pd, [DATA], Access::empty())).unwrap();
    assert_eq!([fast, plain].map(|it| it.0 % generation), [key.0 + 1, key.0 + 2]);
}
