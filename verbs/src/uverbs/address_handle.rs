//! Address handles.

use softefa_device_model::abi::Gid;
use softefa_device_model::abi::admin::Opcode;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};

use super::context::{Handle, Kind, Object};
use super::{Command, Effect, HANDLE, Method, PORT, Request, abi};
use crate::Error;
use crate::error::require;

abi! {
    struct Create {
        response: u64,
        cookie: u64,
        pd: u32,
        reserved: u32,
        destination: Gid,
        flow_label: u32,
        source_gid_index: u8,
        /// Hop limit, traffic class, LID, service level and rate mean nothing to EFA.
        ignored: [u8; 8],
        is_global: u8,
        port: u8,
        reserved2: u8,
    }

    struct EfaResponse { comp_mask: u32, number: u16, reserved: u16 }
}

pub(super) const CREATE: Command =
    Command { name: "create_ah", sizes: (size_of::<Create>(), 4), serve: create };

fn create(request: &mut Request) -> Result<Effect, Error> {
    let command: Create = request.core_input()?;
    require(command.port == PORT, "port", command.port)?;
    let pd = request.driver.context.pd(Handle(command.pd.into()))?;
    // Without a global route the kernel leaves the GID zero, and the card finds no such destination.
    let mut destination = Gid::default();
    if command.is_global != 0 {
        require(command.source_gid_index == 0, "GID index", command.source_gid_index)?;
        destination = command.destination;
    }
    let ah = request.create(DriverCounter::CreateAhErr, |Request { driver, call, .. }| {
        call.driver_input::<()>(0)?;
        driver.engine.command(driver.context.card, Opcode::CreateAh, |card, _, allocator| {
            card.create_ah(allocator, pd, destination)
        })
    })?;
    let handle = request.adopt(Object::Ah(pd, ah), Some(ResEntry::Ah(pd)));
    request.respond(&handle, &EfaResponse { number: ah.0, ..Default::default() })
}

pub(super) const DESTROY: Method =
    Method { name: "destroy_ah", attributes: &[HANDLE], serve: |request| request.destroy(Kind::Ah) };
