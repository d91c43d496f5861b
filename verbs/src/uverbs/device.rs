//! Opening a context, and what the device says about itself.

use std::os::fd::AsRawFd;

use az::{Az, SaturatingAs};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::profile::{Feature, Profile, System};
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_fabric::topology::ibdev::{
    IB_PORT_ACTIVE, IB_PORT_PHYS_STATE_LINK_UP, IB_SPEED_NDR, PORT, PortRate,
};
use softefa_os::page::page_size;

use super::pinned::duplicate;
use super::{Attribute, CORE_OUT, Call, Command, Driver, Effect, Method, Request};
use crate::Error;
use crate::abi::efa_abi::*;
use crate::abi::ib_user_ioctl_cmds::*;
use crate::abi::ib_user_ioctl_verbs::{
    IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS, ib_uverbs_gid_entry, ib_uverbs_query_port_resp_ex,
};
use crate::abi::ib_user_verbs::*;
use crate::abi::ib_verbs::IB_MTU_4096;
use crate::abi::magic::SOCKFS_MAGIC;
use crate::error::{Step, require};

/// Returns the number of event queues, of which the driver makes one for each CPU.
pub(super) fn completion_vectors() -> u32 {
    // SAFETY: `sysconf` takes no pointers.
    #[allow(unsafe_code, reason = "counts the machine's CPUs, whatever this process is bound to")]
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    cpus.max(1).saturating_as::<u32>().min(Profile::MAX_EQ.into())
}

const VECTORS: Attribute = Attribute::of::<u32>(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS).optional();
const CORE_SUPPORT: Attribute = Attribute::of::<u64>(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT).optional();

pub(super) const GET_CONTEXT: Method = Method {
    name: "get_context",
    attributes: &[VECTORS, CORE_SUPPORT, Attribute::DRIVER_IN, Attribute::DRIVER_OUT],
    serve: get_context,
};

const HAS_CONTEXT: Error = Error::Misuse("the device has a context already");

/// This always fails, because a `write` command is served only once there is a context.
pub(super) const LEGACY_GET_CONTEXT: Command = Command {
    name: "get_context",
    request_size: size_of::<ib_uverbs_get_context>(),
    response_size: size_of::<ib_uverbs_get_context_resp>(),
    serve: |request| request.core_input::<ib_uverbs_get_context>().and(Err(HAS_CONTEXT)),
};

/// Refuses a library that would not keep to the card's limits, as `efa_user_supp_handshake` does.
fn shake_hands(call: &Call, profile: &Profile) -> Result<(), Error> {
    let efa_ibv_alloc_ucontext_cmd { supported_caps, .. } = call.driver_input(0)?;
    let limits = [
        (EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH, profile.max_tx_batch),
        (EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR, profile.least_sq_depth()),
    ];
    if limits.iter().any(|&(bit, limit)| limit != 0 && supported_caps & bit == 0) {
        return Err(Error::Unsupported("support for a libefa that ignores max_tx_batch or min_sq_wr"));
    }
    Ok(())
}

fn get_context(request: &mut Request) -> Result<Effect, Error> {
    if request.driver.context.uar.is_some() {
        return Err(HAS_CONTEXT);
    }
    request.call.output(&VECTORS, &completion_vectors())?;
    request.call.output(&CORE_SUPPORT, &IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS)?;
    let profile = request.driver.profile();
    shake_hands(&request.call, profile)?;
    request.respond_as_driver(&efa_ibv_alloc_ucontext_resp {
        cmds_supp_udata_mask: EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
        sub_cqs_per_cq: profile.sub_cqs,
        max_tx_batch: profile.max_tx_batch,
        min_sq_wr: profile.least_sq_depth(),
        inline_buf_size: profile.max_inline,
        inline_buf_size_ex: profile.max_inline_wide,
        max_llq_size: profile.max_llq_size,
        ..Default::default()
    })?;
    let uar = request.create(DriverCounter::AllocUcontextErr, |Request { driver, .. }| {
        driver
            .engine
            .command(driver.context.card, Opcode::AllocUar, |card, _, allocator| card.alloc_uar(allocator))
    })?;
    let Driver { engine, context, .. } = request.driver;
    context.uar = Some(uar);
    context.restrack_slot = Some(engine.platform.list(context.card, Some(ResEntry::Context(uar))));
    Ok(Effect::None)
}

const ASYNC_FD: Attribute = Attribute::object(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE);

/// No asynchronous event can originate in an EFA card, so this descriptor never becomes readable.
pub(super) const ALLOC_ASYNC_EVENTS: Method = Method {
    name: "alloc_async_events",
    attributes: &[ASYNC_FD],
    serve: |request| {
        let fd = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let fd = fd.step("make the event descriptor")?;
        request.call.output_object(&ASYNC_FD, fd.as_raw_fd() as u64)?;
        Ok(Effect::Channel(fd))
    },
};

/// Checks the descriptor that a new queue names for its asynchronous events.
pub(super) fn check_async_events(call: &Call, attribute: &Attribute) -> Result<(), Error> {
    let fd = call.number(attribute).cast_signed();
    let wanted = "for asynchronous events";
    if call.has(attribute)
        && rustix::fs::fstatfs(duplicate(fd, wanted)?).map(|it| it.f_type) != Ok(SOCKFS_MAGIC)
    {
        return Err(Error::BadDescriptor { fd, wanted });
    }
    Ok(())
}

fn device_attributes(request: &Request) -> ib_uverbs_query_device_resp {
    let profile = request.driver.profile();
    ib_uverbs_query_device_resp {
        node_guid: request.driver.card().node_guid().to_be(),
        max_mr_size: profile.max_mr_pages * page_size(),
        page_size_cap: Profile::PAGE_SIZES,
        vendor_id: Profile::PCI_VENDOR_ID.into(),
        vendor_part_id: profile.pci_device_id.into(),
        hw_ver: profile.pci_device_id.into(),
        max_qp: profile.max_qp,
        max_qp_wr: profile.max_sq_depth.min(profile.max_rq_depth),
        max_sge: profile.max_sq_sge.min(profile.max_rq_sge).into(),
        max_sge_rd: 1,
        max_cq: profile.max_cq,
        max_cqe: profile.max_cq_depth,
        max_mr: profile.max_mr,
        max_pd: profile.max_pd,
        max_ah: profile.max_ah,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

pub(super) const QUERY_DEVICE: Command = Command {
    name: "query_device",
    request_size: size_of::<ib_uverbs_query_device>(),
    response_size: size_of::<ib_uverbs_query_device_resp>(),
    serve: |request| {
        request.core_input::<ib_uverbs_query_device>()?;
        request.respond(&device_attributes(request), &())
    },
};

pub(super) const QUERY_DEVICE_EX: Command =
    Command { name: "query_device_ex", request_size: 0, response_size: 0, serve: query_device_ex };

fn device_caps(profile: &Profile, system: &System) -> u32 {
    let has = profile.capabilities;
    let caps = [
        (EFA_QUERY_DEVICE_CAPS_RDMA_READ, has.rdma_read),
        (EFA_QUERY_DEVICE_CAPS_RNR_RETRY, has.rnr_retry),
        (EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS, system.has(Feature::CqEvents)),
        (EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID, system.has(Feature::SourceGid)),
        (EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128, has.ordered_blocks),
        (EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, has.rdma_write),
        (EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, has.unsolicited_write_recv),
        (EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM, system.has(Feature::OwnCqRing)),
        (EFA_QUERY_DEVICE_CAPS_COMP_CNTR, has.event_counters),
        (EFA_QUERY_DEVICE_CAPS_SQ_64_BIT_REQ_ID, has.long_request_ids),
    ];
    caps.into_iter().filter(|&(_, is_set)| is_set).fold(0, |bits, (bit, _)| bits | bit)
}

fn query_device_ex(request: &mut Request) -> Result<Effect, Error> {
    let ib_uverbs_ex_query_device { comp_mask, reserved } = request.core_input()?;
    let mask_and_reserved = u64::from(reserved) << 32 | u64::from(comp_mask);
    require(mask_and_reserved == 0, "comp_mask", mask_and_reserved)?;
    request.call.driver_input::<()>(0)?;
    let profile = request.driver.profile();
    let core = ib_uverbs_ex_query_device_resp {
        base: device_attributes(request),
        response_length: request.call.length(&CORE_OUT).min(size_of::<ib_uverbs_ex_query_device_resp>()).az(),
        ..Default::default()
    };
    let efa = efa_ibv_ex_query_device_resp {
        comp_mask: 0,
        max_sq_wr: profile.max_sq_depth,
        max_rq_wr: profile.max_rq_depth,
        max_sq_sge: profile.max_sq_sge,
        max_rq_sge: profile.max_rq_sge,
        max_rdma_size: profile.max_rdma_size,
        device_caps: device_caps(profile, &request.driver.card().system),
    };
    request.respond(&core, &efa)
}

fn require_port(request: &Request, attribute: &Attribute) -> Result<(), Error> {
    request.driver.context.uar()?;
    let port = request.call.number(attribute);
    require(port == PORT.into(), "port", port)
}

pub(super) const QUERY_PORT: Method = {
    const PORT_NUM: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_PORT_PORT_NUM);
    const RESP: Attribute = Attribute::at_least::<ib_uverbs_query_port_resp_ex>(UVERBS_ATTR_QUERY_PORT_RESP);
    Method {
        name: "query_port",
        attributes: &[PORT_NUM, RESP],
        serve: |request| {
            require_port(request, &PORT_NUM)?;
            let legacy_resp = port_attributes(request.driver.profile());
            let active_speed_ex = PortRate::of(request.driver.profile()).speed.into();
            let response =
                ib_uverbs_query_port_resp_ex { legacy_resp, active_speed_ex, ..Default::default() };
            request.call.output(&RESP, &response)?;
            Ok(Effect::None)
        },
    }
};

pub(super) const LEGACY_QUERY_PORT: Command = Command {
    name: "query_port",
    request_size: size_of::<ib_uverbs_query_port>(),
    response_size: size_of::<ib_uverbs_query_port_resp>(),
    serve: |request| {
        let ib_uverbs_query_port { port_num, .. } = request.core_input()?;
        require(port_num == PORT, "port", port_num)?;
        request.respond(&port_attributes(request.driver.profile()), &())
    },
};

fn port_attributes(profile: &Profile) -> ib_uverbs_query_port_resp {
    let rate = PortRate::of(profile);
    ib_uverbs_query_port_resp {
        max_msg_sz: profile.mtu,
        gid_tbl_len: 1,
        pkey_tbl_len: 1,
        state: IB_PORT_ACTIVE,
        phys_state: IB_PORT_PHYS_STATE_LINK_UP,
        max_mtu: IB_MTU_4096,
        active_mtu: IB_MTU_4096,
        lmc: 1,
        max_vl_num: 1,
        active_width: rate.width,
        // The field has no room for a higher speed.
        active_speed: rate.speed.min(IB_SPEED_NDR).az(),
        ..Default::default()
    }
}

pub(super) const QUERY_PORT_SPEED: Method = {
    const PORT_NUM: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM);
    const RESP: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_PORT_SPEED_RESP);
    Method {
        name: "query_port_speed",
        attributes: &[PORT_NUM, RESP],
        serve: |request| {
            require_port(request, &PORT_NUM)?;
            let hundreds_of_megabits = u64::from(request.driver.profile().link_gbps) * 10;
            request.call.output(&RESP, &hundreds_of_megabits)?;
            Ok(Effect::None)
        },
    }
};

fn gid_entry(request: &Request, flags: &Attribute) -> Result<ib_uverbs_gid_entry, Error> {
    let flags = request.call.number(flags);
    require(flags == 0, "set of flags", flags)?;
    Ok(ib_uverbs_gid_entry { gid: request.driver.card().gid.0, port_num: PORT.into(), ..Default::default() })
}

pub(super) const QUERY_GID_ENTRY: Method = {
    const PORT_NUM: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_GID_ENTRY_PORT);
    const GID_INDEX: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
    const FLAGS: Attribute = Attribute::flags(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS).required();
    const ENTRY: Attribute =
        Attribute::at_least::<ib_uverbs_gid_entry>(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY);
    Method {
        name: "query_gid",
        attributes: &[PORT_NUM, GID_INDEX, FLAGS, ENTRY],
        serve: |request| {
            require_port(request, &PORT_NUM)?;
            let index = request.call.number(&GID_INDEX);
            require(index == 0, "GID index", index)?;
            request.call.output(&ENTRY, &gid_entry(request, &FLAGS)?)?;
            Ok(Effect::None)
        },
    }
};

pub(super) const QUERY_GID_TABLE: Method = {
    const ENTRY_SIZE: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE);
    const FLAGS: Attribute = Attribute::flags(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS);
    const ENTRIES: Attribute = Attribute::at_least::<u8>(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    const NUM_ENTRIES: Attribute = Attribute::of::<u64>(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES);
    Method {
        name: "query_gid_table",
        attributes: &[ENTRY_SIZE, FLAGS, ENTRIES, NUM_ENTRIES],
        serve: |request| {
            let call = &request.call;
            let size = call.number(&ENTRY_SIZE);
            require((call.length(&ENTRIES) as u64).is_multiple_of(size), "size of GID entry", size)?;
            call.output(&ENTRIES, &gid_entry(request, &FLAGS)?)?;
            call.output(&NUM_ENTRIES, &1u64)?;
            Ok(Effect::None)
        },
    }
};
