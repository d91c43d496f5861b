//! Making, querying and destroying queue pairs.

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{CqNumber, PdNumber, QpState, Transport};
use softefa_device_model::objects::{QpConfig, WorkQueue};
use softefa_device_model::profile::Profile;
use softefa_fabric::telemetry::DriverCounter;

use super::context::{Handle, Kind, Object, Qp};
use super::device::check_async_events;
use super::device_file::Area;
use super::{Attribute, Command, Effect, HANDLE, Method, PORT, Request, abi, require_no_extension};
use crate::abi::AttributeMask;
use crate::error::require;
use crate::{Error, PAGE_SIZE};

abi! {
    pub(crate) struct QpCapacity { sends: u32, receives: u32, send_buffers: u32, receive_buffers: u32, inline: u32 }

    struct EfaCreate {
        comp_mask: u32,
        receive_ring_size: u32,
        send_ring_size: u32,
        driver_type: u32,
        flags: u16,
        service_level: u8,
        reserved: [u8; 5],
    }

    struct EfaResponse {
        comp_mask: u32,
        receive_doorbell_offset: u32,
        send_doorbell_offset: u32,
        send_ring_offset: u32,
        receive_ring_key: u64,
        receive_ring_size: u64,
        receive_doorbell_key: u64,
        send_doorbell_key: u64,
        send_ring_key: u64,
        sub_cqs: [u16; 2],
        reserved: u32,
    }

    struct Query { response: u64, qp: u32, mask: u32 }

    struct QueryResponse {
        paths: [u32; 16],
        capacity: QpCapacity,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        connected_only: [u32; 3],
        state: u8,
        current_state: u8,
        path: [u8; 2],
        sq_draining: u8,
        connected_only2: [u8; 3],
        port: u8,
        timeouts: [u8; 2],
        rnr_retry: u8,
        rest: [u8; 8],
    }
}

const _: () = assert!(size_of::<QueryResponse>() == 128);

impl QpCapacity {
    fn check(self, profile: &Profile) -> Result<(), Error> {
        require(self.sends <= profile.max_sq_depth, "max_send_wr", self.sends)?;
        require(self.receives <= profile.max_rq_depth, "max_recv_wr", self.receives)?;
        require(self.send_buffers <= profile.max_sq_sge.into(), "max_send_sge", self.send_buffers)?;
        require(self.receive_buffers <= profile.max_rq_sge.into(), "max_recv_sge", self.receive_buffers)?;
        require(self.inline <= profile.max_inline_wide.into(), "max_inline_data", self.inline)
    }
}

const PD: Attribute = Attribute::object(2).optional();
const SRQ: Attribute = Attribute::object(3).optional();
const SEND_CQ: Attribute = Attribute::object(4).optional();
const RECEIVE_CQ: Attribute = Attribute::object(5).optional();
const COOKIE: Attribute = Attribute::of::<u64>(7);
const CAPACITY: Attribute = Attribute::at_least(8, size_of::<QpCapacity>() as u16);
const TYPE: Attribute = Attribute::of::<u64>(9);
const FLAGS: Attribute = Attribute::flags(10);
const ASYNC_EVENTS: Attribute = Attribute::object(12).optional();
const ACTUAL_CAPACITY: Attribute = Attribute::at_least(13, size_of::<QpCapacity>() as u16);
const NUMBER: Attribute = Attribute::of::<u32>(14);

pub(super) const CREATE: Method = Method {
    name: "create_qp",
    attributes: &[
        HANDLE,
        PD,
        SRQ,
        SEND_CQ,
        RECEIVE_CQ,
        COOKIE,
        CAPACITY,
        TYPE,
        FLAGS,
        ASYNC_EVENTS,
        ACTUAL_CAPACITY,
        NUMBER,
        Attribute::DRIVER_IN,
        Attribute::DRIVER_OUT,
    ],
    serve: create,
};

/// The area's first page has both doorbells, a cache line apart. The two rings follow.
const SEND_DOORBELL: u32 = 0;
const RECEIVE_DOORBELL: u32 = 64;
const SEND_RING: u64 = PAGE_SIZE;

impl EfaCreate {
    const UNSOLICITED_WRITE_RECV: u16 = 1;
    const LONG_REQUEST_IDS: u16 = 1 << 1;

    fn receive_ring(&self) -> u64 {
        SEND_RING + u64::from(self.send_ring_size).next_multiple_of(PAGE_SIZE)
    }

    fn receive_ring_pages(&self) -> u64 {
        u64::from(self.receive_ring_size).next_multiple_of(PAGE_SIZE)
    }
}

fn create(request: &mut Request) -> Result<Effect, Error> {
    let Request { driver, call, .. } = request;
    check_async_events(call, &ASYNC_EVENTS)?;
    let pd = driver.context.pd(call.needed_handle(&PD)?)?;
    let send_cq = driver.context.cq(call.needed_handle(&SEND_CQ)?)?;
    let receive_cq = driver.context.cq(call.needed_handle(&RECEIVE_CQ)?)?;
    if call.has(&SRQ) {
        return Err(Error::NoSuchHandle(call.number(&SRQ)));
    }
    let (qp, efa) = request
        .create(DriverCounter::CreateQpErr, |request| create_on_card(request, pd, send_cq, receive_cq))?;
    request.driver.engine.platform.diagnostics.made_qp(request.driver.context.card, qp.number);
    let handle = request.adopt(Object::Qp(qp), Some(qp.item()));
    request.call.output_object(&HANDLE, handle.into())?;
    request.call.output(&ACTUAL_CAPACITY, &qp.capacity)?;
    request.call.output(&NUMBER, &u32::from(qp.number.0))?;
    request.respond_as_driver(&EfaResponse {
        send_doorbell_key: qp.area.mmap_key(0),
        send_doorbell_offset: SEND_DOORBELL,
        send_ring_key: qp.area.mmap_key(SEND_RING),
        receive_doorbell_key: qp.area.mmap_key(0),
        receive_doorbell_offset: RECEIVE_DOORBELL,
        receive_ring_key: qp.area.mmap_key(efa.receive_ring()),
        receive_ring_size: efa.receive_ring_pages(),
        ..Default::default()
    })
}

fn create_on_card(
    Request { driver, call, .. }: &mut Request,
    pd: PdNumber,
    send_cq: CqNumber,
    receive_cq: CqNumber,
) -> Result<(Qp, EfaCreate), Error> {
    const SIGNAL_ALL: u64 = 1 << 12;
    const LARGEST_ALLOCATION: u32 = 4 << 20;
    let capacity: QpCapacity =
        call.input(&CAPACITY)?.ok_or(Error::Unsupported("such extension of qp_cap"))?;
    capacity.check(driver.profile())?;
    let transport = match call.number(&TYPE) {
        4 => Transport::Ud,
        0xff => Transport::Srd,
        kind @ (2 | 3 | 8..=10) => return Err(Error::Transport(kind as u32)),
        value => return Err(Error::Invalid { what: "QP type", value }),
    };
    if call.number(&FLAGS) & !SIGNAL_ALL != 0 {
        return Err(Error::Unsupported("QP creation flags"));
    }
    let efa: EfaCreate = call.driver_input(std::mem::offset_of!(EfaCreate, flags))?;
    require_no_extension(efa.comp_mask, efa.reserved)?;
    if efa.flags & !(EfaCreate::UNSOLICITED_WRITE_RECV | EfaCreate::LONG_REQUEST_IDS) != 0
        || transport == Transport::Srd && efa.driver_type != 0
    {
        return Err(Error::Unsupported("such QP flags or driver QP type"));
    }
    require(efa.send_ring_size <= driver.profile().max_llq_size, "size of send ring", efa.send_ring_size)?;
    if efa.receive_ring_size.checked_next_multiple_of(PAGE_SIZE as u32) > Some(LARGEST_ALLOCATION) {
        return Err(Error::RingTooLarge(efa.receive_ring_size));
    }

    let uar = driver.context.uar()?;
    let length = efa.receive_ring() + efa.receive_ring_pages();
    let area = Area::allocate(driver.file, &mut driver.engine.platform.memory, length)?;
    let [send_doorbell, receive_doorbell] =
        [SEND_DOORBELL, RECEIVE_DOORBELL].map(|it| area.address(it.into()));
    let command = QpConfig {
        uar,
        pd,
        transport,
        send_cq,
        receive_cq,
        send_ring: WorkQueue::for_sends(
            area.address(SEND_RING),
            efa.send_ring_size,
            capacity.sends,
            send_doorbell,
        ),
        receive_ring: WorkQueue::for_receives(
            area.address(efa.receive_ring()),
            efa.receive_ring_size,
            receive_doorbell,
        ),
        long_request_ids: efa.flags & EfaCreate::LONG_REQUEST_IDS != 0,
        unsolicited_write_recv: efa.flags & EfaCreate::UNSOLICITED_WRITE_RECV != 0,
    };
    let number = driver.engine.command(driver.context.card, Opcode::CreateQp, |card, platform, allocator| {
        card.create_qp(platform, allocator, command)
    });
    let number = number.inspect_err(|_| area.free(driver.file, &mut driver.engine.platform.memory))?;
    Ok((
        Qp {
            number,
            transport,
            pd,
            cqs: [send_cq, receive_cq],
            psn: 0,
            state: QpState::Reset,
            capacity,
            area,
            cookie: call.number(&COOKIE),
            counted: 0,
        },
        efa,
    ))
}

pub(super) const QUERY: Command =
    Command { name: "query_qp", sizes: (size_of::<Query>(), size_of::<QueryResponse>()), serve: query };

fn query(request: &mut Request) -> Result<Effect, Error> {
    let Query { qp, mask, .. } = request.core_input()?;
    let driver = &mut request.driver;
    let qp = *driver.context.qp(Handle(qp.into()))?;
    if !AttributeMask::QUERIABLE.contains(AttributeMask::from_bits_retain(mask)) {
        return Err(Error::Unsupported("such QP attribute"));
    }
    let found =
        driver.engine.command(driver.context.card, Opcode::QueryQp, |card, _, _| card.query_qp(qp.number))?;
    let response = QueryResponse {
        capacity: qp.capacity,
        qkey: found.qkey,
        sq_psn: found.sq_psn,
        state: found.state as u8,
        sq_draining: found.sq_draining.into(),
        port: PORT,
        rnr_retry: found.rnr_retry,
        ..Default::default()
    };
    request.respond(&response, &())
}

const EVENTS_READ: Attribute = Attribute::of::<u32>(1);

pub(super) const DESTROY: Method = Method {
    name: "destroy_qp",
    attributes: &[HANDLE, EVENTS_READ],
    serve: |request| {
        let events_read = request.driver.destroy(request.call.handle(&HANDLE), Kind::Qp)?;
        request.call.output(&EVENTS_READ, &events_read).map(|()| Effect::None)
    },
};
