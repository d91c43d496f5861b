//! Completion queues and their channels.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softefa_device_model::abi::CqNumber;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::io::Cqe;
use softefa_device_model::objects::CqConfig;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_os::file_id::FileId;

use super::context::{Kind, Object};
use super::device::{check_async_events, completion_vectors};
use super::device_file::Area;
use super::pinned::{Description, Pinned, Range, duplicate};
use super::{Attribute, Call, Command, Effect, HANDLE, Method, Request, abi, require_no_extension};
use crate::engine::EventSink;
use crate::engine::channel::{Channel, USES_EVENTS};
use crate::error::{Step, require};
use crate::{Error, PAGE_SIZE};

pub(super) const CREATE_CHANNEL: Command = Command {
    name: "create_comp_channel",
    sizes: (8, 4),
    serve: |request| {
        request.core_input::<u64>()?;
        let (channel, fd) = Channel::create()?;
        USES_EVENTS.store(true, Relaxed);
        request.respond(&fd.as_raw_fd(), &())?;
        request.channels.insert(FileId::of(&fd).step("identify a completion channel")?, Arc::new(channel));
        Ok(Effect::Channel(fd))
    },
};

abi! {
    struct EfaCreate { comp_mask: u32, entry_size: u32, sub_cqs: u16, flags: u8, reserved: [u8; 5] }

    struct EfaResponse {
        comp_mask: u32,
        reserved: u32,
        ring_key: u64,
        ring_size: u64,
        number: u16,
        reserved2: u16,
        doorbell_offset: u32,
        doorbell_key: u64,
    }
}

impl EfaCreate {
    const WITH_CHANNEL: u8 = 1;
    const WITH_SOURCE_GID: u8 = 1 << 1;
    const WITH_LONG_REQUEST_IDS: u8 = 1 << 2;
}

const DEPTH: Attribute = Attribute::of::<u32>(1);
const COOKIE: Attribute = Attribute::of::<u64>(2);
const CHANNEL: Attribute = Attribute::object(3).optional();
const VECTOR: Attribute = Attribute::of::<u32>(4);
const FLAGS: Attribute = Attribute::flags(5);
const ACTUAL_DEPTH: Attribute = Attribute::of::<u32>(6);
const ASYNC_EVENTS: Attribute = Attribute::object(7).optional();
const RING_ADDRESS: Attribute = Attribute::of::<u64>(8).optional();
const RING_LENGTH: Attribute = Attribute::of::<u64>(9).optional();
const RING_FD: Attribute = Attribute::object(10).optional();
const RING_OFFSET: Attribute = Attribute::of::<u64>(11).optional();
const RING_DESCRIPTION: Attribute = Attribute::at_least(12, size_of::<Description>() as u16).optional();

pub(super) const CREATE: Method = Method {
    name: "create_cq",
    attributes: &[
        HANDLE,
        DEPTH,
        COOKIE,
        CHANNEL,
        VECTOR,
        FLAGS,
        ACTUAL_DEPTH,
        ASYNC_EVENTS,
        RING_ADDRESS,
        RING_LENGTH,
        RING_FD,
        RING_OFFSET,
        RING_DESCRIPTION,
        Attribute::DRIVER_IN,
        Attribute::DRIVER_OUT,
    ],
    serve: create,
};

/// The doorbell has the area's first page, and the ring the rest.
const RING: u64 = PAGE_SIZE;

fn create(request: &mut Request) -> Result<Effect, Error> {
    const HAS_DOORBELL: u32 = 1;
    let [depth, cookie, vector, flags] = [DEPTH, COOKIE, VECTOR, FLAGS].map(|it| request.call.number(&it));
    let channel = request.call.has(&CHANNEL).then(|| find_channel(request)).transpose()?;
    check_async_events(&request.call, &ASYNC_EVENTS)?;
    require(flags & !0b11 == 0, "set of CQ flags", flags)?;
    require(vector < completion_vectors().into(), "completion vector", vector)?;
    if flags != 0 {
        return Err(Error::Unsupported("completion timestamps or CQs that ignore overruns"));
    }
    let depth = depth as u32;
    let (cq, area, ring_size, own_ring) =
        request.create(DriverCounter::CreateCqErr, |request| create_on_card(request, depth))?;
    if let Some(channel) = channel {
        let sink = EventSink { channel, cookie, posted: Cell::new(0) };
        request.driver.engine.platform.sinks.insert((request.driver.context.card, cq), sink);
    }
    let handle = request.adopt(
        Object::Cq(cq, area, own_ring),
        Some(ResEntry::Cq { number: cq, uar: request.driver.context.uar()?, depth }),
    );
    request.call.output_object(&HANDLE, handle.into())?;
    request.call.output(&ACTUAL_DEPTH, &depth)?;
    let response = match own_ring {
        Some(_) => EfaResponse { number: cq.0, ..Default::default() },
        None => EfaResponse {
            comp_mask: HAS_DOORBELL,
            ring_key: area.mmap_key(RING),
            ring_size,
            number: cq.0,
            doorbell_key: area.mmap_key(0),
            ..Default::default()
        },
    };
    request.respond_as_driver(&response).map(|_| Effect::CqMade { cookie })
}

fn find_channel(request: &Request) -> Result<Arc<Channel>, Error> {
    let (fd, wanted) = (request.call.number(&CHANNEL) as i64, "a completion channel");
    let file = FileId::of(duplicate(fd, wanted)?).step("identify a completion channel")?;
    request.channels.get(&file).cloned().ok_or(Error::BadDescriptor { fd, wanted })
}

/// The ring, if the program brings its own. Such a CQ's doorbell is never mapped.
fn own_ring(call: &Call) -> Result<Option<Range>, Error> {
    let range =
        |dmabuf, start| Some(Range { dmabuf, start: call.number(start), length: call.number(&RING_LENGTH) });
    match [RING_DESCRIPTION, RING_LENGTH, RING_ADDRESS, RING_FD, RING_OFFSET].map(|it| call.has(&it)) {
        [false, false, false, false, false] => Ok(None),
        [true, false, false, false, false] => Range::described_by(call, &RING_DESCRIPTION).map(Some),
        [false, true, true, false, false] => Ok(range(None, &RING_ADDRESS)),
        [false, true, false, true, true] => Ok(range(Some(call.number(&RING_FD) as i32), &RING_OFFSET)),
        _ => Err(Error::Misuse("the CQ's own ring is described twice, or in part")),
    }
}

fn create_on_card(
    Request { driver, call, .. }: &mut Request,
    depth: u32,
) -> Result<(CqNumber, Area, u64, Option<Pinned>), Error> {
    let uar = driver.context.uar()?;
    require((1..=driver.profile().max_cq_depth).contains(&depth), "CQ depth", depth)?;
    let efa: EfaCreate = call.driver_input(std::mem::offset_of!(EfaCreate, flags))?;
    require_no_extension(efa.comp_mask, efa.reserved)?;
    require([Cqe::NARROW, Cqe::WIDE].contains(&efa.entry_size), "CQ entry size", efa.entry_size)?;
    require(efa.sub_cqs == 1, "number of sub-CQs", efa.sub_cqs)?;

    let ring_size = u64::from(depth * efa.entry_size).next_multiple_of(PAGE_SIZE);
    let own_ring = own_ring(call)?;
    if own_ring.is_some_and(|ring| ring.dmabuf.is_none() && ring.length > PAGE_SIZE - ring.start % PAGE_SIZE)
    {
        return Err(Error::Misuse(
            "a CQ's ring must be contiguous to the card, which ordinary pages are not",
        ));
    }
    let area = Area::allocate(driver.file, &mut driver.engine.platform.memory, RING + ring_size)?;
    let own_ring = own_ring.map(|ring| ring.pin_at_least(driver, ring_size)).transpose();
    let own_ring = own_ring.inspect_err(|_| area.free(driver.file, &mut driver.engine.platform.memory))?;
    let command = CqConfig {
        uar,
        ring: own_ring.map_or(area.address(RING), |ring| ring.extent.start),
        depth,
        entry_size: efa.entry_size,
        doorbell: area.address(0),
        interrupts: efa.flags & EfaCreate::WITH_CHANNEL != 0,
        source_gid: efa.flags & EfaCreate::WITH_SOURCE_GID != 0,
        long_request_ids: efa.flags & EfaCreate::WITH_LONG_REQUEST_IDS != 0,
    };
    let cq = driver.engine.command(driver.context.card, Opcode::CreateCq, |card, platform, allocator| {
        card.create_cq(platform, allocator, command)
    });
    let cq = cq.inspect_err(|_| {
        area.free(driver.file, &mut driver.engine.platform.memory);
        own_ring.inspect(|ring| ring.release(driver.engine));
    })?;
    Ok((cq, area, ring_size, own_ring))
}

/// Completion events, then asynchronous ones. The library waits until it has acknowledged as many.
const EVENTS_READ: Attribute = Attribute::of::<[u32; 2]>(1);

pub(super) const DESTROY: Method = Method {
    name: "destroy_cq",
    attributes: &[HANDLE, EVENTS_READ],
    serve: |request| {
        let events_read = request.driver.destroy(request.call.handle(&HANDLE), Kind::Cq)?;
        request.call.output(&EVENTS_READ, &[events_read, 0]).map(|()| Effect::None)
    },
};
