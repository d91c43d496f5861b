//! Completion counters. Each is two of the card's event counters: for successes, and for errors.

use az::Az;
use softefa_device_model::abi::QpEvents;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::card::CounterChange;
use softefa_device_model::profile::Profile;

use super::context::{CompCounter, EventCounter, Kind, Object};
use super::pinned::{Pinned, Range};
use super::{Attribute, Driver, Effect, Method, Request};
use crate::Error;
use crate::abi::efa_abi::{
    EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER, EFA_IB_ATTR_CREATE_COMP_CNTR_ERR_BUFFER,
};
use crate::abi::ib_user_ioctl_cmds::*;
use crate::abi::ib_user_ioctl_verbs::*;
use crate::error::require;

/// An operation that can be counted, with the card's events for its success and for its failure.
struct Operation {
    bit: u32,
    completion: QpEvents,
    error: QpEvents,
}

const OPERATIONS: [Operation; 6] = [
    Operation {
        bit: IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_SEND,
        completion: QpEvents::SEND,
        error: QpEvents::SEND_ERROR,
    },
    Operation {
        bit: IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_RECV,
        completion: QpEvents::RECEIVE,
        error: QpEvents::RECEIVE_ERROR,
    },
    Operation {
        bit: IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_RDMA_READ,
        completion: QpEvents::READ,
        error: QpEvents::READ_ERROR,
    },
    Operation {
        bit: IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ,
        completion: QpEvents::REMOTE_READ,
        error: QpEvents::empty(),
    },
    Operation {
        bit: IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE,
        completion: QpEvents::WRITE,
        error: QpEvents::WRITE_ERROR,
    },
    Operation {
        bit: IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE,
        completion: QpEvents::REMOTE_WRITE,
        error: QpEvents::empty(),
    },
];
const ALL_OPERATIONS: u32 = (1 << OPERATIONS.len()) - 1;

const MAX_COUNTERS: Attribute =
    Attribute::of::<u32>(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_COUNTERS).optional();
const MAX_VALUE: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_VALUE).optional();
const SUPPORTED: Attribute =
    Attribute::of::<u32>(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_SUPPORTED_QP_ATTACH_OPS).optional();

pub(super) const QUERY_CAPS: Method = Method {
    name: "query_comp_cntr_caps",
    attributes: &[MAX_COUNTERS, MAX_VALUE, SUPPORTED],
    serve: |Request { driver, call, .. }| {
        driver.context.uar()?;
        let profile = driver.profile();
        let is_supported = profile.capabilities.event_counters;
        call.output(&MAX_COUNTERS, &if is_supported { profile.max_event_counters / 2 } else { 0 })?;
        call.output(&MAX_VALUE, &if is_supported { Profile::MAX_COUNT } else { 0 })?;
        call.output(&SUPPORTED, &if is_supported { ALL_OPERATIONS } else { 0 })?;
        Ok(Effect::None)
    },
};

const CREATE_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_CREATE_COMP_CNTR_HANDLE);
const COMP_BUFFER: Attribute =
    Attribute::at_least::<ib_uverbs_buffer_desc>(EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER);
const ERR_BUFFER: Attribute =
    Attribute::at_least::<ib_uverbs_buffer_desc>(EFA_IB_ATTR_CREATE_COMP_CNTR_ERR_BUFFER);

pub(super) const CREATE: Method =
    Method { name: "create_comp_cntr", attributes: &[CREATE_HANDLE, COMP_BUFFER, ERR_BUFFER], serve: create };

fn create(request: &mut Request) -> Result<Effect, Error> {
    const VALUE_SIZE: u64 = size_of::<u64>() as u64;
    let Request { driver, call, .. } = request;
    let pin = |driver: &mut Driver, attribute| {
        let range = Range::described_by(call, attribute)?;
        Ok::<_, Error>((range.start, range.pin_at_least(driver, VALUE_SIZE)?))
    };
    let (completions_start, completions) = pin(driver, &COMP_BUFFER)?;
    let (errors_start, errors) =
        pin(driver, &ERR_BUFFER).inspect_err(|_| completions.release(&mut driver.engine))?;
    let counter = [completions_start, errors_start]
        .into_iter()
        .try_for_each(|start| require(start.is_multiple_of(VALUE_SIZE), "address of a counter", start))
        .and_then(|()| create_on_card(driver, completions, errors))
        .inspect_err(|_| {
            completions.release(&mut driver.engine);
            errors.release(&mut driver.engine);
        })?;
    let handle = request.insert(Object::Counter(counter), None);
    request.call.output_object(&CREATE_HANDLE, handle.into())?;
    Ok(Effect::None)
}

fn create_on_card(driver: &mut Driver, completions: Pinned, errors: Pinned) -> Result<CompCounter, Error> {
    let uar = driver.context.uar()?;
    let index = driver.context.card;
    let mut create = |memory: Pinned| {
        driver.engine.command(index, Opcode::CreateEventCounter, |card, platform, allocator| {
            let number = card.create_counter(platform, allocator, uar, memory.extent.start)?;
            Ok(EventCounter { number, memory })
        })
    };
    let completions = create(completions)?;
    let errors = create(errors).inspect_err(|_| {
        let _ = driver.engine.command(index, Opcode::DestroyEventCounter, |card, _, allocator| {
            card.destroy_counter(allocator, completions.number)
        });
    })?;
    Ok(CompCounter { completions, errors })
}

const DESTROY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_DESTROY_COMP_CNTR_HANDLE);

pub(super) const DESTROY: Method = Method {
    name: "destroy_comp_cntr",
    attributes: &[DESTROY_HANDLE],
    serve: |request| request.destroy(&DESTROY_HANDLE, Kind::Counter),
};

const MODIFY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_MODIFY_COMP_CNTR_HANDLE);
const ENTRY: Attribute = Attribute::of::<u64>(UVERBS_ATTR_MODIFY_COMP_CNTR_ENTRY);
const OP: Attribute = Attribute::of::<u64>(UVERBS_ATTR_MODIFY_COMP_CNTR_OP);
const VALUE: Attribute = Attribute::of::<u64>(UVERBS_ATTR_MODIFY_COMP_CNTR_VALUE);

pub(super) const MODIFY: Method = Method {
    name: "modify_comp_cntr",
    attributes: &[MODIFY_HANDLE, ENTRY, OP, VALUE],
    serve: |Request { driver, call, .. }| {
        let pair = driver.context.counter(call.handle(&MODIFY_HANDLE))?;
        let counter = match call.number(&ENTRY) {
            IB_UVERBS_COMP_CNTR_ENTRY_ERR => pair.errors.number,
            _ => pair.completions.number,
        };
        let change = match call.number(&OP) {
            IB_UVERBS_COMP_CNTR_MODIFY_OP_SET => CounterChange::Set(call.number(&VALUE)),
            _ => CounterChange::Add(call.number(&VALUE)),
        };
        driver.engine.command(driver.context.card, Opcode::ModifyEventCounter, |card, platform, _| {
            card.change_counter(platform, counter, change)
        })?;
        Ok(Effect::None)
    },
};

const READ_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_READ_COMP_CNTR_HANDLE);

pub(super) const READ: Method = Method {
    name: "read_comp_cntr",
    attributes: &[
        READ_HANDLE,
        Attribute::of::<u64>(UVERBS_ATTR_READ_COMP_CNTR_ENTRY),
        Attribute::of::<u64>(UVERBS_ATTR_READ_COMP_CNTR_RESP_VALUE),
    ],
    serve: |Request { driver, call, .. }| {
        driver.context.counter(call.handle(&READ_HANDLE))?;
        Err(Error::Unsupported("call to read a counter, which is in the program's own memory"))
    },
};

const QP: Attribute = Attribute::object(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_HANDLE);
const COUNTER: Attribute = Attribute::object(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_CNTR_HANDLE);
const OP_MASK: Attribute = Attribute::flags(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_OP_MASK);

pub(super) const ATTACH: Method =
    Method { name: "qp_attach_comp_cntr", attributes: &[QP, COUNTER, OP_MASK], serve: attach };

fn attach(Request { driver, call, .. }: &mut Request) -> Result<Effect, Error> {
    let qp = *driver.context.qp(call.handle(&QP))?;
    let pair = driver.context.counter(call.handle(&COUNTER))?;
    let mask = call.number(&OP_MASK);
    require((1..=ALL_OPERATIONS.into()).contains(&mask), "mask of operations", mask)?;
    let mask: u32 = mask.az();
    if mask & qp.counted_operations != 0 {
        return Err(Error::AlreadyCounted);
    }
    let mut attach = |counter: EventCounter, events: QpEvents| {
        driver.engine.command(driver.context.card, Opcode::AttachEventCounter, |card, _, _| {
            card.attach_counter(counter.number, qp.number, events)
        })
    };
    let wanted = OPERATIONS.iter().filter(|operation| mask & operation.bit != 0);
    attach(pair.completions, wanted.clone().map(|operation| operation.completion).collect())?;
    attach(pair.errors, wanted.map(|operation| operation.error).collect())?;
    driver.context.qp(call.handle(&QP))?.counted_operations |= mask;
    Ok(Effect::None)
}
