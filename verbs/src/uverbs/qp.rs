//! Creating, querying and destroying queue pairs.

use az::Az;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{CqNumber, PdNumber, QpState, Transport};
use softefa_device_model::objects::arbitrary::{RECEIVE_DOORBELL, SEND_DOORBELL, SEND_RING};
use softefa_device_model::objects::{QpConfig, WorkQueue};
use softefa_device_model::profile::{Feature, Profile};
use softefa_fabric::telemetry::DriverCounter;
use softefa_fabric::topology::ibdev::PORT;
use softefa_os::page::page_size;

use super::context::{Handle, Kind, Object, Qp};
use super::device::check_async_events;
use super::device_file::Area;
use super::{Attribute, Command, Effect, Method, Request, require_no_extension};
use crate::Error;
use crate::abi::efa_abi::{
    EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID, EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV, EFA_QP_DRIVER_TYPE_SRD,
    efa_ibv_create_qp, efa_ibv_create_qp_resp,
};
use crate::abi::ib_user_ioctl_cmds::*;
use crate::abi::ib_user_ioctl_verbs::*;
use crate::abi::ib_user_verbs::{ib_uverbs_destroy_qp_resp, ib_uverbs_query_qp, ib_uverbs_query_qp_resp};
use crate::abi::ib_verbs::AttributeMask;
use crate::error::{require, require_within};

fn check_capacity(cap: ib_uverbs_qp_cap, profile: &Profile) -> Result<(), Error> {
    require_within(profile.max_sq_depth, "max_send_wr", cap.max_send_wr)?;
    require_within(profile.max_rq_depth, "max_recv_wr", cap.max_recv_wr)?;
    require_within(profile.max_sq_sge.into(), "max_send_sge", cap.max_send_sge)?;
    require_within(profile.max_rq_sge.into(), "max_recv_sge", cap.max_recv_sge)?;
    require_within(profile.max_inline_wide.into(), "max_inline_data", cap.max_inline_data)
}

const HANDLE: Attribute = Attribute::object(UVERBS_ATTR_CREATE_QP_HANDLE);
const PD: Attribute = Attribute::object(UVERBS_ATTR_CREATE_QP_PD_HANDLE).optional();
const SRQ: Attribute = Attribute::object(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE).optional();
const SEND_CQ: Attribute = Attribute::object(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE).optional();
const RECV_CQ: Attribute = Attribute::object(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE).optional();
const USER_HANDLE: Attribute = Attribute::of::<u64>(UVERBS_ATTR_CREATE_QP_USER_HANDLE);
const CAP: Attribute = Attribute::at_least::<ib_uverbs_qp_cap>(UVERBS_ATTR_CREATE_QP_CAP);
const TYPE: Attribute = Attribute::of::<u64>(UVERBS_ATTR_CREATE_QP_TYPE);
const FLAGS: Attribute = Attribute::flags(UVERBS_ATTR_CREATE_QP_FLAGS);
const EVENT_FD: Attribute = Attribute::object(UVERBS_ATTR_CREATE_QP_EVENT_FD).optional();
const RESP_CAP: Attribute = Attribute::at_least::<ib_uverbs_qp_cap>(UVERBS_ATTR_CREATE_QP_RESP_CAP);
const RESP_QP_NUM: Attribute = Attribute::of::<u32>(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM);

pub(super) const CREATE: Method = Method {
    name: "create_qp",
    attributes: &[
        HANDLE,
        PD,
        SRQ,
        SEND_CQ,
        RECV_CQ,
        USER_HANDLE,
        CAP,
        TYPE,
        FLAGS,
        EVENT_FD,
        RESP_CAP,
        RESP_QP_NUM,
        Attribute::DRIVER_IN,
        Attribute::DRIVER_OUT,
    ],
    serve: create,
};

/// The area's first page has both doorbells. The two rings follow.
const DOORBELL_PAGE: u64 = 0;

fn send_ring_pages() -> u64 {
    page_size()
}

/// Returns the offset of the receive ring in the QP's area.
fn receive_ring(efa: &efa_ibv_create_qp) -> u64 {
    send_ring_pages() + (u64::from(SEND_RING) + u64::from(efa.sq_ring_size)).next_multiple_of(page_size())
}

fn receive_ring_size(efa: &efa_ibv_create_qp) -> u64 {
    u64::from(efa.rq_ring_size).next_multiple_of(page_size())
}

fn create(request: &mut Request) -> Result<Effect, Error> {
    let Request { driver, call, .. } = request;
    check_async_events(call, &EVENT_FD)?;
    let pd = driver.context.pd(call.needed_handle(&PD)?)?;
    let send_cq = driver.context.cq(call.needed_handle(&SEND_CQ)?)?;
    let receive_cq = driver.context.cq(call.needed_handle(&RECV_CQ)?)?;
    if call.has(&SRQ) {
        return Err(Error::NoSuchHandle(call.number(&SRQ)));
    }
    let (qp, efa) = request
        .create(DriverCounter::CreateQpErr, |request| create_on_card(request, pd, send_cq, receive_cq))?;
    request.driver.engine.made_qp(request.driver.context.card, qp.number, qp.cookie);
    let handle = request.insert(Object::Qp(qp), Some(qp.res_entry()));
    request.call.output_object(&HANDLE, handle.into())?;
    request.call.output(&RESP_CAP, &qp.capacity)?;
    request.call.output(&RESP_QP_NUM, &u32::from(qp.number.0))?;
    let card = &request.driver.engine.cards[request.driver.context.card];
    let [send_sub_cq_idx, recv_sub_cq_idx] = card.sub_cqs_of(qp.number);
    request.respond_as_driver(&efa_ibv_create_qp_resp {
        sq_db_mmap_key: qp.area.mmap_key(DOORBELL_PAGE),
        sq_db_offset: SEND_DOORBELL,
        llq_desc_mmap_key: qp.area.mmap_key(send_ring_pages()),
        llq_desc_offset: SEND_RING,
        send_sub_cq_idx,
        recv_sub_cq_idx,
        rq_db_mmap_key: qp.area.mmap_key(DOORBELL_PAGE),
        rq_db_offset: RECEIVE_DOORBELL,
        rq_mmap_key: qp.area.mmap_key(receive_ring(&efa)),
        rq_mmap_size: receive_ring_size(&efa),
        ..Default::default()
    })
}

fn transport(qp_type: u64) -> Result<Transport, Error> {
    match u8::try_from(qp_type) {
        Ok(IB_UVERBS_QPT_UD) => Ok(Transport::Ud),
        Ok(IB_UVERBS_QPT_DRIVER) => Ok(Transport::Srd),
        Ok(
            known @ (IB_UVERBS_QPT_RC
            | IB_UVERBS_QPT_UC
            | IB_UVERBS_QPT_RAW_PACKET
            | IB_UVERBS_QPT_XRC_INI
            | IB_UVERBS_QPT_XRC_TGT),
        ) => Err(Error::Transport(known.into())),
        _ => Err(Error::Invalid { what: "QP type", value: qp_type }),
    }
}

fn create_on_card(
    Request { driver, call, .. }: &mut Request,
    pd: PdNumber,
    send_cq: CqNumber,
    receive_cq: CqNumber,
) -> Result<(Qp, efa_ibv_create_qp), Error> {
    /// The driver needs the receive ring in one block, and the kernel allocates none larger than this.
    const LARGEST_ALLOCATION: u32 = 4 << 20;
    let capacity: ib_uverbs_qp_cap =
        call.input(&CAP)?.ok_or(Error::Unsupported("such extension of qp_cap"))?;
    check_capacity(capacity, driver.profile())?;
    let transport = transport(call.number(&TYPE))?;
    if call.number(&FLAGS) & !IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0 {
        return Err(Error::Unsupported("QP creation flags"));
    }
    let efa: efa_ibv_create_qp = call.driver_input(std::mem::offset_of!(efa_ibv_create_qp, flags))?;
    require_no_extension(efa.comp_mask, efa.reserved_98)?;
    // An older driver takes the field for a reserved one.
    require(efa.sl == 0 || driver.card().system.has(Feature::ServiceLevel), "service level", efa.sl)?;
    if efa.flags & !(EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV | EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID) != 0
        || transport == Transport::Srd && efa.driver_qp_type != EFA_QP_DRIVER_TYPE_SRD
    {
        return Err(Error::Unsupported("such QP flags or driver QP type"));
    }
    require(efa.sq_ring_size <= driver.profile().max_llq_size, "size of send ring", efa.sq_ring_size)?;
    // A size that overflows when it is rounded up gets EINVAL later, as it does from efa.ko.
    if efa.rq_ring_size.checked_next_multiple_of(page_size().az()) > Some(LARGEST_ALLOCATION) {
        return Err(Error::RingTooLarge(efa.rq_ring_size));
    }

    let uar = driver.context.uar()?;
    let length = receive_ring(&efa) + receive_ring_size(&efa);
    let area = Area::allocate(driver.file, &mut driver.engine.platform.memory, length)?;
    let [send_doorbell, receive_doorbell] =
        [SEND_DOORBELL, RECEIVE_DOORBELL].map(|it| area.address(it.into()));
    let config = QpConfig {
        uar,
        pd,
        transport,
        send_cq,
        receive_cq,
        send_ring: WorkQueue::for_sends(
            area.address(send_ring_pages() + u64::from(SEND_RING)),
            efa.sq_ring_size,
            capacity.max_send_wr,
            send_doorbell,
        ),
        receive_ring: WorkQueue::for_receives(
            area.address(receive_ring(&efa)),
            efa.rq_ring_size,
            receive_doorbell,
        ),
        service_level: efa.sl,
        long_request_ids: efa.flags & EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID != 0,
        unsolicited_write_recv: efa.flags & EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV != 0,
    };
    let number = driver.engine.command(driver.context.card, Opcode::CreateQp, |card, platform, allocator| {
        card.create_qp(platform, allocator, config)
    });
    let number = number.inspect_err(|_| area.free(driver.file, &mut driver.engine.platform.memory))?;
    let qp = Qp {
        number,
        transport,
        pd,
        send_cq,
        recv_cq: receive_cq,
        psn: 0,
        state: QpState::Reset,
        capacity,
        area,
        cookie: call.number(&USER_HANDLE),
        counted_operations: 0,
    };
    Ok((qp, efa))
}

pub(super) const QUERY: Command = Command {
    name: "query_qp",
    request_size: size_of::<ib_uverbs_query_qp>(),
    response_size: size_of::<ib_uverbs_query_qp_resp>(),
    serve: query,
};

fn query(request: &mut Request) -> Result<Effect, Error> {
    let ib_uverbs_query_qp { qp_handle, attr_mask, .. } = request.core_input()?;
    let driver = &mut request.driver;
    let qp = *driver.context.qp(Handle(qp_handle.into()))?;
    if !AttributeMask::QUERIABLE.contains(AttributeMask::from_bits_retain(attr_mask)) {
        return Err(Error::Unsupported("such QP attribute"));
    }
    let found =
        driver.engine.command(driver.context.card, Opcode::QueryQp, |card, _, _| card.query_qp(qp.number))?;
    let response = ib_uverbs_query_qp_resp {
        max_send_wr: qp.capacity.max_send_wr,
        max_recv_wr: qp.capacity.max_recv_wr,
        max_send_sge: qp.capacity.max_send_sge,
        max_recv_sge: qp.capacity.max_recv_sge,
        max_inline_data: qp.capacity.max_inline_data,
        qkey: found.qkey,
        sq_psn: found.sq_psn,
        qp_state: found.state as u8,
        sq_draining: found.sq_draining.into(),
        port_num: PORT,
        rnr_retry: found.rnr_retry,
        ..Default::default()
    };
    request.respond(&response, &())
}

const DESTROY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_DESTROY_QP_HANDLE);
const DESTROY_RESP: Attribute = Attribute::of::<ib_uverbs_destroy_qp_resp>(UVERBS_ATTR_DESTROY_QP_RESP);

pub(super) const DESTROY: Method = Method {
    name: "destroy_qp",
    attributes: &[DESTROY_HANDLE, DESTROY_RESP],
    serve: |Request { driver, call, .. }| {
        let events_reported = driver.destroy(call.handle(&DESTROY_HANDLE), Kind::Qp)?;
        call.output(&DESTROY_RESP, &ib_uverbs_destroy_qp_resp { events_reported })?;
        Ok(Effect::None)
    },
};
