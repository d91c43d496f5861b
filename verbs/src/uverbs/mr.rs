//! Memory registration.

use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Access, PdNumber};
use softefa_device_model::objects::{Layout, MrConfig};
use softefa_device_model::profile::Feature;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_os::page::page_size;

use super::context::{Handle, Kind, Object};
use super::pinned::Range;
use super::{Attribute, Command, Driver, Effect, Method, Request};
use crate::Error;
use crate::abi::efa_abi::*;
use crate::abi::ib_user_ioctl_cmds::*;
use crate::abi::ib_user_ioctl_verbs::*;
use crate::abi::ib_user_verbs::{ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp};
use crate::error::require;

/// These are the kernel's `IB_ACCESS_SUPPORTED`.
const KNOWN_TO_CORE: u32 = ((IB_UVERBS_ACCESS_FLUSH_PERSISTENT << 1) - 1) | IB_UVERBS_ACCESS_OPTIONAL_RANGE;
const KNOWN_FOR_DMABUF: u32 = IB_UVERBS_ACCESS_LOCAL_WRITE
    | IB_UVERBS_ACCESS_REMOTE_WRITE
    | IB_UVERBS_ACCESS_REMOTE_READ
    | IB_UVERBS_ACCESS_REMOTE_ATOMIC
    | IB_UVERBS_ACCESS_RELAXED_ORDERING;

/// Makes the checks that the kernel makes for every driver, and returns the flags.
fn check_access(flags: u64, known: u32) -> Result<u32, Error> {
    require(flags & !u64::from(known) == 0, "set of access flags", flags)?;
    let flags: u32 = flags.az();
    let is_written_remotely = flags & (IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_ATOMIC) != 0;
    if is_written_remotely && flags & IB_UVERBS_ACCESS_LOCAL_WRITE == 0 {
        return Err(Error::Misuse("remote write access needs local write access"));
    }
    if flags & IB_UVERBS_ACCESS_ON_DEMAND != 0 {
        return Err(Error::Unsupported("on-demand paging"));
    }
    Ok(flags)
}

/// Drops the optional flags, which are hints. The card numbers its rights as uverbs does.
fn efa_access(flags: u32) -> Result<Access, Error> {
    let rights = (flags & !IB_UVERBS_ACCESS_OPTIONAL_RANGE).try_into().ok().and_then(Access::from_bits);
    rights.ok_or(Error::Unsupported("atomics, memory windows or other such access"))
}

fn check_alignment(start: u64, iova: u64) -> Result<(), Error> {
    if start % page_size() == iova % page_size() {
        Ok(())
    } else {
        Err(Error::Misuse("the iova must have the same offset in its page as the memory"))
    }
}

/// Does the driver's part of a registration.
fn register(
    request: &mut Request,
    pd: PdNumber,
    iova: u64,
    range: Range,
    access: u32,
) -> Result<ib_uverbs_reg_mr_resp, Error> {
    let (key, memory) = request.create(DriverCounter::RegMrErr, |Request { driver, call, .. }| {
        call.driver_input::<()>(0)?;
        driver.require(range.dmabuf.is_some(), Feature::DmaBuf)?;
        let access = efa_access(access)?;
        let memory = range.pin(driver, access.contains(Access::LOCAL_WRITE))?;
        if iova.checked_add(range.length - 1).is_none() {
            memory.release(&mut driver.engine);
            return Err(Error::Unsupported("size of page for a region whose iova wraps around"));
        }
        // A large page counts as one if the iova has the same offset in it.
        let page_shift = ((iova ^ range.start) | memory.page_size).trailing_zeros().az();
        let config = MrConfig { pd, iova, layout: Layout::Extents(vec![memory.extent]), page_shift, access };
        let key = driver.engine.command(driver.context.card, Opcode::RegMr, |card, _, allocator| {
            card.register_mr(allocator, &config)
        });
        Ok((key.inspect_err(|_| memory.release(&mut driver.engine))?, memory))
    })?;
    request.driver.engine.registered(request.driver.context.card, key, memory.extent);
    let entry = ResEntry::Mr { key, pd, length: range.length };
    let mr_handle = request.insert(Object::Mr(key, memory), Some(entry));
    Ok(ib_uverbs_reg_mr_resp { mr_handle, lkey: key.0, rkey: key.0 })
}

pub(super) const REGISTER: Command = Command {
    name: "reg_mr",
    request_size: size_of::<ib_uverbs_reg_mr>(),
    response_size: size_of::<ib_uverbs_reg_mr_resp>(),
    serve: register_memory,
};

fn register_memory(request: &mut Request) -> Result<Effect, Error> {
    let ib_uverbs_reg_mr { start, length, hca_va, pd_handle, access_flags, .. } = request.core_input()?;
    check_alignment(start, hca_va)?;
    let access = check_access(access_flags.into(), KNOWN_TO_CORE)?;
    let pd = request.driver.context.pd(Handle(pd_handle.into()))?;
    let response = register(request, pd, hca_va, Range { dmabuf: None, start, length }, access)?;
    request.respond(&response, &())
}

pub(super) const REGISTER_DMABUF: Method = {
    const HANDLE: Attribute = Attribute::object(UVERBS_ATTR_REG_DMABUF_MR_HANDLE);
    const PD: Attribute = Attribute::object(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE);
    const OFFSET: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_DMABUF_MR_OFFSET);
    const LENGTH: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_DMABUF_MR_LENGTH);
    const IOVA: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_DMABUF_MR_IOVA);
    const FD: Attribute = Attribute::of::<u32>(UVERBS_ATTR_REG_DMABUF_MR_FD);
    const ACCESS: Attribute = Attribute::flags(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS);
    const LKEY: Attribute = Attribute::of::<u32>(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY);
    const RKEY: Attribute = Attribute::of::<u32>(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY);
    Method {
        name: "reg_dmabuf_mr",
        attributes: &[HANDLE, PD, OFFSET, LENGTH, IOVA, FD, ACCESS, LKEY, RKEY],
        serve: |request| {
            let [start, length, iova, fd, access] =
                [OFFSET, LENGTH, IOVA, FD, ACCESS].map(|it| request.call.number(&it));
            let pd = request.driver.context.pd(request.call.handle(&PD))?;
            check_alignment(start, iova)?;
            let access = check_access(access, KNOWN_FOR_DMABUF)?;
            let range = Range { dmabuf: Some(fd.wrapping_as()), start, length };
            let mr = register(request, pd, iova, range, access)?;
            request.call.output_object(&HANDLE, mr.mr_handle.into())?;
            request.call.output(&LKEY, &mr.lkey)?;
            request.call.output(&RKEY, &mr.rkey)?;
            Ok(Effect::None)
        },
    }
};

/// Serves `ibv_reg_mr_ex`, which takes an address or a dma-buf.
pub(super) const REGISTER_EX: Method = {
    const HANDLE: Attribute = Attribute::object(UVERBS_ATTR_REG_MR_HANDLE);
    const PD: Attribute = Attribute::object(UVERBS_ATTR_REG_MR_PD_HANDLE);
    const IOVA: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_MR_IOVA);
    const ADDRESS: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_MR_ADDR).optional();
    const LENGTH: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_MR_LENGTH);
    const ACCESS: Attribute = Attribute::flags(UVERBS_ATTR_REG_MR_ACCESS_FLAGS);
    const FD: Attribute = Attribute::object(UVERBS_ATTR_REG_MR_FD).optional();
    const OFFSET: Attribute = Attribute::of::<u64>(UVERBS_ATTR_REG_MR_FD_OFFSET).optional();
    const LKEY: Attribute = Attribute::of::<u32>(UVERBS_ATTR_REG_MR_RESP_LKEY);
    const RKEY: Attribute = Attribute::of::<u32>(UVERBS_ATTR_REG_MR_RESP_RKEY);
    Method {
        name: "reg_mr_ex",
        attributes: &[
            HANDLE,
            PD,
            IOVA,
            ADDRESS,
            LENGTH,
            ACCESS,
            FD,
            OFFSET,
            LKEY,
            RKEY,
            Attribute::DRIVER_IN,
            Attribute::DRIVER_OUT,
        ],
        serve: |request| {
            let call = &request.call;
            let [iova, length, access] = [IOVA, LENGTH, ACCESS].map(|it| call.number(&it));
            let pd = request.driver.context.pd(call.handle(&PD))?;
            let range = match [ADDRESS, FD, OFFSET].map(|it| call.has(&it)) {
                [true, false, false] => Range { dmabuf: None, start: call.number(&ADDRESS), length },
                [false, true, true] => Range {
                    dmabuf: Some(call.number(&FD).wrapping_as()),
                    start: call.number(&OFFSET),
                    length,
                },
                _ => return Err(Error::Misuse("give an address, or a descriptor with an offset")),
            };
            check_alignment(range.start, iova)?;
            let known = if range.dmabuf.is_some() { KNOWN_FOR_DMABUF } else { KNOWN_TO_CORE };
            let access = check_access(access, known)?;
            let mr = register(request, pd, iova, range, access)?;
            request.call.output_object(&HANDLE, mr.mr_handle.into())?;
            request.call.output(&LKEY, &mr.lkey)?;
            request.call.output(&RKEY, &mr.rkey)?;
            Ok(Effect::None)
        },
    }
};

const DESTROY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_DESTROY_MR_HANDLE);

pub(super) const DESTROY: Method = Method {
    name: "dereg_mr",
    attributes: &[DESTROY_HANDLE],
    serve: |request| request.destroy(&DESTROY_HANDLE, Kind::Mr),
};

const QUERY_HANDLE: Attribute = Attribute::object(EFA_IB_ATTR_QUERY_MR_HANDLE);
const VALIDITY: Attribute = Attribute::of::<u16>(EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY);
const RECV_IC_ID: Attribute = Attribute::of::<u16>(EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID);
const RDMA_READ_IC_ID: Attribute = Attribute::of::<u16>(EFA_IB_ATTR_QUERY_MR_RESP_RDMA_READ_IC_ID);
const RDMA_RECV_IC_ID: Attribute = Attribute::of::<u16>(EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID);
const ALL_VALID: u16 = EFA_QUERY_MR_VALIDITY_RECV_IC_ID
    | EFA_QUERY_MR_VALIDITY_RDMA_READ_IC_ID
    | EFA_QUERY_MR_VALIDITY_RDMA_RECV_IC_ID;

/// Serves `efadv_query_mr`, which says through which interconnect the card reaches an MR.
pub(super) const QUERY_INTERCONNECT: Method = Method {
    name: "query_mr",
    attributes: &[QUERY_HANDLE, VALIDITY, RECV_IC_ID, RDMA_READ_IC_ID, RDMA_RECV_IC_ID],
    serve: |request| {
        request.driver.require(true, Feature::QueryMr)?;
        let Driver { engine, context, .. } = request.driver;
        let Object::Mr(key, _) = *context.get(request.call.handle(&QUERY_HANDLE), Kind::Mr)? else {
            unreachable!("its kind was checked")
        };
        let interconnect =
            engine.cards[context.card].interconnect(&engine.platform.memory, key).map(u16::from);
        request.call.output(&VALIDITY, &if interconnect.is_some() { ALL_VALID } else { 0 })?;
        for attribute in [RECV_IC_ID, RDMA_READ_IC_ID, RDMA_RECV_IC_ID] {
            request.call.output(&attribute, &interconnect.unwrap_or(0))?;
        }
        Ok(Effect::None)
    },
};
