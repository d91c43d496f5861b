//! Completion counters. Each is two of the card's event counters: for successes, and for errors.

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{CounterNumber, QpEvents};
use softefa_device_model::card::CounterChange;
use softefa_device_model::profile::Profile;

use super::context::{Kind, Object};
use super::pinned::{Description, Pinned, Range};
use super::{Attribute, Driver, Effect, HANDLE, Method, Request};
use crate::Error;
use crate::error::require;

/// The events behind each bit of a mask of operations.
const OPERATIONS: [[QpEvents; 2]; 6] = [
    [QpEvents::SEND, QpEvents::SEND_ERROR],
    [QpEvents::RECEIVE, QpEvents::RECEIVE_ERROR],
    [QpEvents::READ, QpEvents::READ_ERROR],
    [QpEvents::REMOTE_READ, QpEvents::empty()],
    [QpEvents::WRITE, QpEvents::WRITE_ERROR],
    [QpEvents::REMOTE_WRITE, QpEvents::empty()],
];
const ALL_OPERATIONS: u32 = (1 << OPERATIONS.len()) - 1;

const MAX_COUNTERS: Attribute = Attribute::of::<u32>(0).optional();
const MAX_VALUE: Attribute = Attribute::of::<u64>(1).optional();
const SUPPORTED: Attribute = Attribute::of::<u32>(2).optional();

pub(super) const QUERY_LIMITS: Method = Method {
    name: "query_comp_cntr_caps",
    attributes: &[MAX_COUNTERS, MAX_VALUE, SUPPORTED],
    serve: |Request { driver, call, .. }| {
        driver.context.uar()?;
        let profile = driver.profile();
        let limits = (profile.max_event_counters / 2, Profile::MAX_COUNT, ALL_OPERATIONS);
        let (counters, value, operations) =
            if profile.capabilities.event_counters { limits } else { (0, 0, 0) };
        call.output(&MAX_COUNTERS, &counters)?;
        call.output(&MAX_VALUE, &value)?;
        call.output(&SUPPORTED, &operations).map(|()| Effect::None)
    },
};

const SUCCESSES: Attribute = Attribute::at_least(0x1000, size_of::<Description>() as u16);
const ERRORS: Attribute = Attribute::at_least(0x1001, size_of::<Description>() as u16);

pub(super) const CREATE: Method =
    Method { name: "create_comp_cntr", attributes: &[HANDLE, SUCCESSES, ERRORS], serve: create };

fn create(request: &mut Request) -> Result<Effect, Error> {
    let Request { driver, call, .. } = request;
    let pin = |driver: &mut Driver, attribute| {
        Range::described_by(call, attribute)
            .and_then(|range| Ok((range.start, range.pin_at_least(driver, 8)?)))
    };
    let successes = pin(driver, &SUCCESSES)?;
    let both = [successes, pin(driver, &ERRORS).inspect_err(|_| successes.1.release(driver.engine))?];
    let is_aligned = both
        .iter()
        .try_for_each(|&(start, _)| require(start.is_multiple_of(8), "address of a counter", start));
    let memory = both.map(|(_, memory)| memory);
    let made = is_aligned.and_then(|()| create_on_card(driver, memory));
    let counters = made.inspect_err(|_| memory.iter().for_each(|it| it.release(driver.engine)))?;
    let handle = request.adopt(Object::Counter([0, 1].map(|which| (counters[which], memory[which]))), None);
    request.call.output_object(&HANDLE, handle.into()).map(|()| Effect::None)
}

fn create_on_card(driver: &mut Driver, memory: [Pinned; 2]) -> Result<[CounterNumber; 2], Error> {
    let (uar, index) = (driver.context.uar()?, driver.context.card);
    let mut create = |Pinned { extent, .. }| {
        driver.engine.command(index, Opcode::CreateEventCounter, |card, platform, allocator| {
            card.create_counter(platform, allocator, uar, extent.start)
        })
    };
    let successes = create(memory[0])?;
    let errors = create(memory[1]).inspect_err(|_| {
        let _ = driver.engine.command(index, Opcode::DestroyEventCounter, |card, _, allocator| {
            card.destroy_counter(allocator, successes)
        });
    })?;
    Ok([successes, errors])
}

pub(super) const DESTROY: Method = Method {
    name: "destroy_comp_cntr",
    attributes: &[HANDLE],
    serve: |request| request.destroy(Kind::Counter),
};

const WHICH: Attribute = Attribute::of::<u64>(1);
const OPERATION: Attribute = Attribute::of::<u64>(2);
const VALUE: Attribute = Attribute::of::<u64>(3);

pub(super) const MODIFY: Method = Method {
    name: "modify_comp_cntr",
    attributes: &[HANDLE, WHICH, OPERATION, VALUE],
    serve: |Request { driver, call, .. }| {
        let counter = driver.context.counters(call.handle(&HANDLE))?[usize::from(call.number(&WHICH) == 1)];
        let change = if call.number(&OPERATION) == 0 { CounterChange::Set } else { CounterChange::Add };
        let change = change(call.number(&VALUE));
        driver.engine.command(driver.context.card, Opcode::ModifyEventCounter, |card, platform, _| {
            card.change_counter(platform, counter, change)
        })?;
        Ok(Effect::None)
    },
};

pub(super) const READ: Method = Method {
    name: "read_comp_cntr",
    attributes: &[HANDLE, WHICH, Attribute::of::<u64>(2)],
    serve: |Request { driver, call, .. }| {
        driver.context.counters(call.handle(&HANDLE))?;
        Err(Error::Unsupported("call to read a counter, which is in the program's own memory"))
    },
};

const COUNTER: Attribute = Attribute::object(1);
const MASK: Attribute = Attribute::flags(2);

pub(super) const ATTACH: Method =
    Method { name: "qp_attach_comp_cntr", attributes: &[HANDLE, COUNTER, MASK], serve: attach };

fn attach(Request { driver, call, .. }: &mut Request) -> Result<Effect, Error> {
    let qp = *driver.context.qp(call.handle(&HANDLE))?;
    let (counters, mask) = (driver.context.counters(call.handle(&COUNTER))?, call.number(&MASK));
    require((1..=ALL_OPERATIONS.into()).contains(&mask), "mask of operations", mask)?;
    if mask & qp.counted != 0 {
        return Err(Error::AlreadyCounted);
    }
    for (which, counter) in counters.into_iter().enumerate() {
        let wanted = OPERATIONS.iter().enumerate().filter(|(bit, _)| mask & 1 << bit != 0);
        let events = wanted.map(|(_, events)| events[which]).collect();
        driver.engine.command(driver.context.card, Opcode::AttachEventCounter, |card, _, _| {
            card.attach_counter(counter, qp.number, events)
        })?;
    }
    driver.context.qp(call.handle(&HANDLE))?.counted |= mask;
    Ok(Effect::None)
}
