//! Address handles.

use softefa_device_model::abi::Gid;
use softefa_device_model::abi::admin::Opcode;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_fabric::topology::ibdev::PORT;

use super::context::{Handle, Kind, Object};
use super::{Attribute, Command, Effect, Method, Request};
use crate::Error;
use crate::abi::efa_abi::efa_ibv_create_ah_resp;
use crate::abi::ib_user_ioctl_cmds::UVERBS_ATTR_DESTROY_AH_HANDLE;
use crate::abi::ib_user_verbs::{ib_uverbs_create_ah, ib_uverbs_create_ah_resp};
use crate::error::require;

pub(super) const CREATE: Command = Command {
    name: "create_ah",
    request_size: size_of::<ib_uverbs_create_ah>(),
    response_size: size_of::<ib_uverbs_create_ah_resp>(),
    serve: create,
};

fn create(request: &mut Request) -> Result<Effect, Error> {
    let ib_uverbs_create_ah { pd_handle, attr, .. } = request.core_input()?;
    require(attr.port_num == PORT, "port", attr.port_num)?;
    let pd = request.driver.context.pd(Handle(pd_handle.into()))?;
    // Without a global route the kernel leaves the GID zero, and the card finds no such destination.
    let mut destination = Gid::default();
    if attr.is_global != 0 {
        require(attr.grh.sgid_index == 0, "GID index", attr.grh.sgid_index)?;
        destination = Gid(attr.grh.dgid);
    }
    let ah = request.create(DriverCounter::CreateAhErr, |Request { driver, call, .. }| {
        call.driver_input::<()>(0)?;
        driver.engine.command(driver.context.card, Opcode::CreateAh, |card, platform, allocator| {
            card.create_ah(platform, allocator, pd, destination)
        })
    })?;
    let ah_handle = request.insert(Object::Ah(pd, ah), Some(ResEntry::Ah(pd)));
    let efa = efa_ibv_create_ah_resp { efa_address_handle: ah.0, ..Default::default() };
    request.respond(&ib_uverbs_create_ah_resp { ah_handle }, &efa)
}

const DESTROY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_DESTROY_AH_HANDLE);

pub(super) const DESTROY: Method = Method {
    name: "destroy_ah",
    attributes: &[DESTROY_HANDLE],
    serve: |request| request.destroy(&DESTROY_HANDLE, Kind::Ah),
};
