//! Completion queues and their channels.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::io::Cqe;
use softefa_device_model::objects::{CqConfig, arbitrary};
use softefa_device_model::profile::Feature;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_os::file_id::FileId;
use softefa_os::page::page_size;

use super::context::{Cq, Kind, Object};
use super::device::{check_async_events, completion_vectors};
use super::device_file::Area;
use super::pinned::{Range, duplicate};
use super::{Attribute, Call, Command, Effect, Method, Request, require_no_extension};
use crate::Error;
use crate::abi::efa_abi::{
    EFA_CREATE_CQ_RESP_DB_OFF, EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL, EFA_CREATE_CQ_WITH_SGID,
    EFA_CREATE_CQ_WITH_SQ_COMP_64_BIT_REQ_ID, efa_ibv_create_cq, efa_ibv_create_cq_resp,
};
use crate::abi::ib_user_ioctl_cmds::*;
use crate::abi::ib_user_ioctl_verbs::ib_uverbs_buffer_desc;
use crate::abi::ib_user_verbs::{
    IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN, IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION,
    ib_uverbs_create_comp_channel, ib_uverbs_create_comp_channel_resp, ib_uverbs_destroy_cq_resp,
};
use crate::engine::EventSink;
use crate::engine::channel::{Channel, USES_EVENTS};
use crate::error::{Step, require, require_within};

pub(super) const CREATE_CHANNEL: Command = Command {
    name: "create_comp_channel",
    request_size: size_of::<ib_uverbs_create_comp_channel>(),
    response_size: size_of::<ib_uverbs_create_comp_channel_resp>(),
    serve: |request| {
        request.core_input::<ib_uverbs_create_comp_channel>()?;
        let (channel, fd) = Channel::create()?;
        USES_EVENTS.store(true, Relaxed);
        request.respond(&ib_uverbs_create_comp_channel_resp { fd: fd.as_raw_fd().az() }, &())?;
        request.channels.insert(FileId::of(&fd).step("identify a completion channel")?, Arc::new(channel));
        Ok(Effect::Channel(fd))
    },
};

const HANDLE: Attribute = Attribute::object(UVERBS_ATTR_CREATE_CQ_HANDLE);
const CQE: Attribute = Attribute::of::<u32>(UVERBS_ATTR_CREATE_CQ_CQE);
const USER_HANDLE: Attribute = Attribute::of::<u64>(UVERBS_ATTR_CREATE_CQ_USER_HANDLE);
const CHANNEL: Attribute = Attribute::object(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL).optional();
const VECTOR: Attribute = Attribute::of::<u32>(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR);
const FLAGS: Attribute = Attribute::flags(UVERBS_ATTR_CREATE_CQ_FLAGS);
const RESP_CQE: Attribute = Attribute::of::<u32>(UVERBS_ATTR_CREATE_CQ_RESP_CQE);
const EVENT_FD: Attribute = Attribute::object(UVERBS_ATTR_CREATE_CQ_EVENT_FD).optional();
const BUFFER_VA: Attribute = Attribute::of::<u64>(UVERBS_ATTR_CREATE_CQ_BUFFER_VA).optional();
const BUFFER_LENGTH: Attribute = Attribute::of::<u64>(UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH).optional();
const BUFFER_FD: Attribute = Attribute::object(UVERBS_ATTR_CREATE_CQ_BUFFER_FD).optional();
const BUFFER_OFFSET: Attribute = Attribute::of::<u64>(UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET).optional();
const BUF_UMEM: Attribute =
    Attribute::at_least::<ib_uverbs_buffer_desc>(UVERBS_ATTR_CREATE_CQ_BUF_UMEM).optional();

pub(super) const CREATE: Method = Method {
    name: "create_cq",
    attributes: &[
        HANDLE,
        CQE,
        USER_HANDLE,
        CHANNEL,
        VECTOR,
        FLAGS,
        RESP_CQE,
        EVENT_FD,
        BUFFER_VA,
        BUFFER_LENGTH,
        BUFFER_FD,
        BUFFER_OFFSET,
        BUF_UMEM,
        Attribute::DRIVER_IN,
        Attribute::DRIVER_OUT,
    ],
    serve: create,
};

/// The doorbell has the area's first page, and the ring the rest.
const DOORBELL_PAGE: u64 = 0;

fn ring_offset() -> u64 {
    page_size()
}

fn create(request: &mut Request) -> Result<Effect, Error> {
    const KNOWN_FLAGS: u64 = IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION | IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
    let [depth, cookie, vector, flags] = [CQE, USER_HANDLE, VECTOR, FLAGS].map(|it| request.call.number(&it));
    let channel = if request.call.has(&CHANNEL) { Some(find_channel(request)?) } else { None };
    check_async_events(&request.call, &EVENT_FD)?;
    require(flags & !KNOWN_FLAGS == 0, "set of CQ flags", flags)?;
    require(vector < completion_vectors().into(), "completion vector", vector)?;
    if flags != 0 {
        return Err(Error::Unsupported("completion timestamps or CQs that ignore overruns"));
    }
    let depth = depth.az();
    let (cq, ring_size) =
        request.create(DriverCounter::CreateCqErr, |request| create_on_card(request, depth))?;
    let sink = channel.map(|channel| EventSink { channel, cookie, posted: Cell::new(0) });
    request.driver.engine.made_cq(request.driver.context.card, cq.number, cookie, sink);
    let entry = ResEntry::Cq { number: cq.number, uar: request.driver.context.uar()?, depth };
    let handle = request.insert(Object::Cq(cq), Some(entry));
    request.call.output_object(&HANDLE, handle.into())?;
    request.call.output(&RESP_CQE, &depth)?;
    let response = match cq.own_ring {
        Some(_) => efa_ibv_create_cq_resp { cq_idx: cq.number.0, ..Default::default() },
        None => efa_ibv_create_cq_resp {
            comp_mask: EFA_CREATE_CQ_RESP_DB_OFF,
            q_mmap_key: cq.area.mmap_key(ring_offset()),
            q_mmap_size: ring_size,
            cq_idx: cq.number.0,
            db_mmap_key: cq.area.mmap_key(DOORBELL_PAGE),
            db_off: arbitrary::CQ_DOORBELL,
            ..Default::default()
        },
    };
    request.respond_as_driver(&response)?;
    Ok(Effect::CqMade { cookie })
}

fn find_channel(request: &Request) -> Result<Arc<Channel>, Error> {
    let fd = request.call.number(&CHANNEL).cast_signed();
    let wanted = "a completion channel";
    let file = FileId::of(duplicate(fd, wanted)?).step("identify a completion channel")?;
    request.channels.get(&file).cloned().ok_or(Error::BadDescriptor { fd, wanted })
}

/// Returns the ring, if the program brings its own. Such a CQ's doorbell is never mapped.
fn own_ring(call: &Call) -> Result<Option<Range>, Error> {
    let range = |dmabuf, start| {
        Some(Range { dmabuf, start: call.number(start), length: call.number(&BUFFER_LENGTH) })
    };
    match [BUF_UMEM, BUFFER_LENGTH, BUFFER_VA, BUFFER_FD, BUFFER_OFFSET].map(|it| call.has(&it)) {
        [false, false, false, false, false] => Ok(None),
        [true, false, false, false, false] => Range::described_by(call, &BUF_UMEM).map(Some),
        [false, true, true, false, false] => Ok(range(None, &BUFFER_VA)),
        [false, true, false, true, true] => {
            Ok(range(Some(call.number(&BUFFER_FD).wrapping_as()), &BUFFER_OFFSET))
        }
        _ => Err(Error::Misuse("the CQ's own ring is described twice, or in part")),
    }
}

/// Returns the CQ and the size of its ring.
fn create_on_card(Request { driver, call, .. }: &mut Request, depth: u32) -> Result<(Cq, u64), Error> {
    let uar = driver.context.uar()?;
    require(depth > 0, "CQ depth", depth)?;
    require_within(driver.profile().max_cq_depth, "CQ depth", depth)?;
    let efa: efa_ibv_create_cq = call.driver_input(std::mem::offset_of!(efa_ibv_create_cq, flags))?;
    require_no_extension(efa.comp_mask, efa.reserved_58)?;
    require([Cqe::NARROW, Cqe::WIDE].contains(&efa.cq_entry_size), "CQ entry size", efa.cq_entry_size)?;
    require(efa.num_sub_cqs == driver.profile().sub_cqs, "number of sub-CQs", efa.num_sub_cqs)?;

    let ring_size =
        u64::from(depth * efa.cq_entry_size * u32::from(efa.num_sub_cqs)).next_multiple_of(page_size());
    let own_ring = own_ring(call)?;
    driver.require(own_ring.is_some(), Feature::OwnCqRing)?;
    driver.require(efa.flags & EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL != 0, Feature::CqEvents)?;
    driver.require(efa.flags & EFA_CREATE_CQ_WITH_SGID != 0, Feature::SourceGid)?;
    if own_ring
        .is_some_and(|ring| ring.dmabuf.is_none() && ring.length > page_size() - ring.start % page_size())
    {
        return Err(Error::Misuse(
            "a CQ's ring must be contiguous to the card, which ordinary pages are not",
        ));
    }
    let area = Area::allocate(driver.file, &mut driver.engine.platform.memory, ring_offset() + ring_size)?;
    let own_ring = own_ring.map(|ring| ring.pin_at_least(driver, ring_size)).transpose();
    let own_ring = own_ring.inspect_err(|_| area.free(driver.file, &mut driver.engine.platform.memory))?;
    let config = CqConfig {
        uar,
        ring: own_ring.map_or(area.address(ring_offset()), |ring| ring.extent.start),
        sub_cqs: efa.num_sub_cqs,
        depth,
        entry_size: efa.cq_entry_size,
        doorbell: area.address(DOORBELL_PAGE + u64::from(arbitrary::CQ_DOORBELL)),
        interrupts: efa.flags & EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL != 0,
        source_gid: efa.flags & EFA_CREATE_CQ_WITH_SGID != 0,
        long_request_ids: efa.flags & EFA_CREATE_CQ_WITH_SQ_COMP_64_BIT_REQ_ID != 0,
    };
    let number = driver.engine.command(driver.context.card, Opcode::CreateCq, |card, platform, allocator| {
        card.create_cq(platform, allocator, config)
    });
    let number = number.inspect_err(|_| {
        area.free(driver.file, &mut driver.engine.platform.memory);
        if let Some(ring) = own_ring {
            ring.release(&mut driver.engine);
        }
    })?;
    Ok((Cq { number, area, own_ring }, ring_size))
}

const DESTROY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_DESTROY_CQ_HANDLE);
const DESTROY_RESP: Attribute = Attribute::of::<ib_uverbs_destroy_cq_resp>(UVERBS_ATTR_DESTROY_CQ_RESP);

pub(super) const DESTROY: Method = Method {
    name: "destroy_cq",
    attributes: &[DESTROY_HANDLE, DESTROY_RESP],
    serve: |Request { driver, call, .. }| {
        // The library waits until the program has acknowledged as many events as are reported here.
        let comp_events_reported = driver.destroy(call.handle(&DESTROY_HANDLE), Kind::Cq)?;
        let response = ib_uverbs_destroy_cq_resp { comp_events_reported, async_events_reported: 0 };
        call.output(&DESTROY_RESP, &response)?;
        Ok(Effect::None)
    },
};
