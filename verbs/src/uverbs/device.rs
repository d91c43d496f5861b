//! Opening a context, and what the device says about itself.

use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softefa_device_model::abi::Gid;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::profile::Profile;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};

use super::pinned::duplicate;
use super::{Attribute, CORE_OUT, Call, Command, Driver, Effect, HANDLE, Method, PORT, Request, abi};
use crate::error::{Step, require};
use crate::{Error, PAGE_SIZE};

abi! {
    struct EfaContext {
        comp_mask: u32,
        commands_with_driver_data: u32,
        sub_cqs_per_cq: u16,
        max_inline: u16,
        max_llq_size: u32,
        max_tx_batch: u16,
        min_sq_depth: u16,
        max_inline_wide: u16,
        reserved: u16,
    }

    struct DeviceAttributes {
        firmware: u64,
        node_guid: [u8; 8],
        system_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        part_id: u32,
        hardware_version: u32,
        max_qp: u32,
        max_qp_wr: u32,
        capabilities: u32,
        max_sge: u32,
        max_read_sge: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        /// Atomics, reliable datagrams, memory windows, raw queue pairs and multicast.
        absent: [u32; 14],
        max_ah: u32,
        /// Fast memory regions and shared receive queues.
        absent2: [u32; 5],
        max_pkeys: u16,
        ack_delay: u8,
        ports: u8,
        reserved: u32,
    }

    struct ExtendedDeviceAttributes {
        base: DeviceAttributes,
        comp_mask: u32,
        response_length: u32,
        /// On-demand paging, timestamps, RSS, tag matching, CQ moderation and device memory.
        absent: [u64; 15],
    }

    struct EfaDeviceAttributes {
        comp_mask: u32,
        max_sq_depth: u32,
        max_rq_depth: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        max_rdma_size: u32,
        capabilities: u32,
    }

    struct PortAttributes {
        capabilities: u32,
        max_message_size: u32,
        violations: [u32; 2],
        gids: u32,
        pkeys: u16,
        lids: [u16; 2],
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        lmc: u8,
        virtual_lanes: u8,
        subnet_manager: [u8; 3],
        width: u8,
        speed: u8,
        physical_state: u8,
        link_layer: u8,
        flags: u8,
        reserved: [u8; 5],
        extended_speed: u32,
    }

    struct GidEntry { gid: Gid, index: u32, port: u32, kind: u32, netdev: u32 }
}

const _: () = assert!(size_of::<ExtendedDeviceAttributes>() == 304 && size_of::<PortAttributes>() == 48);

/// The driver makes an event queue for each CPU.
pub(super) fn completion_vectors() -> u32 {
    // SAFETY: `sysconf` takes no pointers.
    #[allow(unsafe_code, reason = "counts the machine's CPUs, whatever this process is bound to")]
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    (cpus.max(1) as u32).min(Profile::MAX_EQ.into())
}

const VECTORS: Attribute = Attribute::of::<u32>(0).optional();
const CORE_SUPPORT: Attribute = Attribute::of::<u64>(1).optional();

pub(super) const GET_CONTEXT: Method = Method {
    name: "get_context",
    attributes: &[VECTORS, CORE_SUPPORT, Attribute::DRIVER_IN, Attribute::DRIVER_OUT],
    serve: get_context,
};

const HAS_CONTEXT: Error = Error::Misuse("the device has a context already");

/// A command is served only in a context.
pub(super) const GET_CONTEXT_AGAIN: Command = Command {
    name: "get_context",
    sizes: (8, 8),
    serve: |request| request.core_input::<u64>().and(Err(HAS_CONTEXT)),
};

fn get_context(request: &mut Request) -> Result<Effect, Error> {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    const QUERY_DEVICE_AND_CREATE_AH: u32 = 0b11;
    if request.driver.context.uar.is_some() {
        return Err(HAS_CONTEXT);
    }
    request.call.output(&VECTORS, &completion_vectors())?;
    request.call.output(&CORE_SUPPORT, &OPTIONAL_MR_ACCESS)?;
    let profile = request.driver.profile();
    request.respond_as_driver(&EfaContext {
        commands_with_driver_data: QUERY_DEVICE_AND_CREATE_AH,
        sub_cqs_per_cq: 1,
        max_inline: profile.max_inline,
        max_inline_wide: profile.max_inline_wide,
        max_llq_size: profile.max_llq_size,
        ..Default::default()
    })?;
    let uar = request.create(DriverCounter::AllocUcontextErr, |Request { driver, .. }| {
        driver
            .engine
            .command(driver.context.card, Opcode::AllocUar, |card, _, allocator| card.alloc_uar(allocator))
    })?;
    let Driver { engine, context, .. } = request.driver;
    (context.uar, context.slot) =
        (Some(uar), Some(engine.platform.list(context.card, Some(ResEntry::Context(uar)))));
    Ok(Effect::None)
}

/// No asynchronous event can originate in an EFA card, so this descriptor never becomes readable.
pub(super) const ALLOC_ASYNC_EVENTS: Method = Method {
    name: "alloc_async_events",
    attributes: &[HANDLE],
    serve: |request| {
        let fd = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let fd = fd.step("make the event descriptor")?;
        request.call.output_object(&HANDLE, fd.as_raw_fd() as u64)?;
        Ok(Effect::Channel(fd))
    },
};

/// Checks the descriptor that a new queue names for its asynchronous events.
pub(super) fn check_async_events(call: &Call, attribute: &Attribute) -> Result<(), Error> {
    const SOCKETS: i64 = 0x534f_434b;
    let (fd, wanted) = (call.number(attribute) as i64, "for asynchronous events");
    if call.has(attribute) && rustix::fs::fstatfs(duplicate(fd, wanted)?).map(|it| it.f_type) != Ok(SOCKETS) {
        return Err(Error::BadDescriptor { fd, wanted });
    }
    Ok(())
}

fn device_attributes(request: &Request) -> DeviceAttributes {
    let profile = request.driver.profile();
    DeviceAttributes {
        node_guid: request.driver.card().node_guid().to_be_bytes(),
        max_mr_size: profile.max_mr_pages * PAGE_SIZE,
        page_size_cap: Profile::PAGE_SIZES,
        vendor_id: Profile::PCI_VENDOR_ID.into(),
        part_id: profile.pci_device_id.into(),
        hardware_version: profile.pci_device_id.into(),
        max_qp: profile.max_qp,
        max_qp_wr: profile.max_sq_depth.min(profile.max_rq_depth),
        max_sge: profile.max_sq_sge.min(profile.max_rq_sge).into(),
        max_read_sge: 1,
        max_cq: profile.max_cq,
        max_cqe: profile.max_cq_depth,
        max_mr: profile.max_mr,
        max_pd: profile.max_pd,
        max_ah: profile.max_ah,
        max_pkeys: 1,
        ports: 1,
        ..Default::default()
    }
}

pub(super) const QUERY_DEVICE: Command = Command {
    name: "query_device",
    sizes: (8, size_of::<DeviceAttributes>()),
    serve: |request| {
        request.core_input::<u64>().and_then(|_| request.respond(&device_attributes(request), &()))
    },
};

pub(super) const QUERY_DEVICE_EXTENDED: Command =
    Command { name: "query_device_ex", sizes: (0, 0), serve: query_device_extended };

fn query_device_extended(request: &mut Request) -> Result<Effect, Error> {
    let mask_and_reserved: u64 = request.core_input()?;
    require(mask_and_reserved == 0, "comp_mask", mask_and_reserved)?;
    request.call.driver_input::<()>(0)?;
    let profile = request.driver.profile();
    let has = profile.capabilities;
    // From bit 0; bits 2 and 3 are CQ events and the source GID,
    // and bit 7 is CQs in the program's memory.
    let capabilities = [
        has.rdma_read,
        has.rnr_retry,
        true,
        true,
        has.ordered_blocks,
        has.rdma_write,
        has.unsolicited_write_recv,
        true,
        has.event_counters,
        has.long_request_ids,
    ];
    let core = ExtendedDeviceAttributes {
        base: device_attributes(request),
        response_length: request.call.length(&CORE_OUT).min(size_of::<ExtendedDeviceAttributes>()) as u32,
        ..Default::default()
    };
    let efa = EfaDeviceAttributes {
        comp_mask: 0,
        max_sq_depth: profile.max_sq_depth,
        max_rq_depth: profile.max_rq_depth,
        max_sq_sge: profile.max_sq_sge,
        max_rq_sge: profile.max_rq_sge,
        max_rdma_size: profile.max_rdma_size,
        capabilities: capabilities.iter().rev().fold(0, |bits, &set| bits << 1 | u32::from(set)),
    };
    request.respond(&core, &efa)
}

const PORT_NUMBER: Attribute = Attribute::of::<u64>(0);
const PORT_RESPONSE: Attribute = Attribute::at_least(1, size_of::<PortAttributes>() as u16);

fn require_port(request: &Request) -> Result<(), Error> {
    request.driver.context.uar()?;
    let port = request.call.number(&PORT_NUMBER);
    require(port == PORT.into(), "port", port)
}

pub(super) const QUERY_PORT: Method = Method {
    name: "query_port",
    attributes: &[PORT_NUMBER, PORT_RESPONSE],
    serve: |request| {
        require_port(request)?;
        request.call.output(&PORT_RESPONSE, &port_attributes(request.driver.profile())).map(|()| Effect::None)
    },
};

pub(super) const QUERY_PORT_BRIEFLY: Command = Command {
    name: "query_port",
    sizes: (16, 40),
    serve: |request| {
        let port = request.core_input::<[u8; 16]>()?[8];
        require(port == PORT, "port", port)?;
        request
            .respond(&PortAttributes { extended_speed: 0, ..port_attributes(request.driver.profile()) }, &())
    },
};

fn port_attributes(profile: &Profile) -> PortAttributes {
    const MTU_4096: u8 = 5;
    let link = softefa_fabric::topology::ibdev::PortRate::of(profile);
    PortAttributes {
        max_message_size: profile.mtu,
        gids: 1,
        pkeys: 1,
        state: softefa_fabric::topology::ibdev::PORT_ACTIVE,
        physical_state: softefa_fabric::topology::ibdev::LINK_UP,
        max_mtu: MTU_4096,
        active_mtu: MTU_4096,
        lmc: 1,
        virtual_lanes: 1,
        width: link.width,
        speed: link.speed,
        extended_speed: link.speed.into(),
        ..Default::default()
    }
}

const SPEED: Attribute = Attribute::of::<u64>(1);

pub(super) const QUERY_PORT_SPEED: Method = Method {
    name: "query_port_speed",
    attributes: &[PORT_NUMBER, SPEED],
    serve: |request| {
        require_port(request)?;
        let hundreds_of_megabits = u64::from(request.driver.profile().link_gbps) * 10;
        request.call.output(&SPEED, &hundreds_of_megabits).map(|()| Effect::None)
    },
};

fn gid_entry(request: &Request, flags: &Attribute) -> Result<GidEntry, Error> {
    let flags = request.call.number(flags);
    require(flags == 0, "set of flags", flags)?;
    Ok(GidEntry { gid: request.driver.card().gid, port: PORT.into(), ..Default::default() })
}

const GID_INDEX: Attribute = Attribute::of::<u64>(1);
const ENTRY_FLAGS: Attribute = Attribute::flags(2).required();
const ENTRY: Attribute = Attribute::at_least(3, size_of::<GidEntry>() as u16);

pub(super) const QUERY_GID_ENTRY: Method = Method {
    name: "query_gid",
    attributes: &[PORT_NUMBER, GID_INDEX, ENTRY_FLAGS, ENTRY],
    serve: |request| {
        require_port(request)?;
        let index = request.call.number(&GID_INDEX);
        require(index == 0, "GID index", index)?;
        request.call.output(&ENTRY, &gid_entry(request, &ENTRY_FLAGS)?).map(|()| Effect::None)
    },
};

const ENTRY_SIZE: Attribute = Attribute::of::<u64>(0);
const TABLE_FLAGS: Attribute = Attribute::flags(1);
const ENTRIES: Attribute = Attribute::at_least(2, 1);
const ENTRY_COUNT: Attribute = Attribute::of::<u64>(3);

pub(super) const QUERY_GID_TABLE: Method = Method {
    name: "query_gid_table",
    attributes: &[ENTRY_SIZE, TABLE_FLAGS, ENTRIES, ENTRY_COUNT],
    serve: |request| {
        let (call, size) = (&request.call, request.call.number(&ENTRY_SIZE));
        require((call.length(&ENTRIES) as u64).is_multiple_of(size), "size of GID entry", size)?;
        call.output(&ENTRIES, &gid_entry(request, &TABLE_FLAGS)?)?;
        call.output(&ENTRY_COUNT, &1u64).map(|()| Effect::None)
    },
};
