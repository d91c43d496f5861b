//! Protection domains.

use softefa_device_model::abi::admin::Opcode;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};

use super::context::{Kind, Object};
use super::{Attribute, Command, Effect, Method, Request};
use crate::Error;
use crate::abi::efa_abi::efa_ibv_alloc_pd_resp;
use crate::abi::ib_user_ioctl_cmds::UVERBS_ATTR_DESTROY_PD_HANDLE;
use crate::abi::ib_user_verbs::{ib_uverbs_alloc_pd, ib_uverbs_alloc_pd_resp};

pub(super) const ALLOC: Command = Command {
    name: "alloc_pd",
    request_size: size_of::<ib_uverbs_alloc_pd>(),
    response_size: size_of::<ib_uverbs_alloc_pd_resp>(),
    serve: alloc,
};

fn alloc(request: &mut Request) -> Result<Effect, Error> {
    request.core_input::<ib_uverbs_alloc_pd>()?;
    let pd = request.create(DriverCounter::AllocPdErr, |Request { driver, call, .. }| {
        call.driver_input::<()>(0)?;
        driver
            .engine
            .command(driver.context.card, Opcode::AllocPd, |card, _, allocator| card.alloc_pd(allocator))
    })?;
    let entry = ResEntry::Pd { number: pd, uar: request.driver.context.uar()? };
    let pd_handle = request.insert(Object::Pd(pd), Some(entry));
    let efa = efa_ibv_alloc_pd_resp { pdn: pd.0, ..Default::default() };
    request.respond(&ib_uverbs_alloc_pd_resp { pd_handle }, &efa)
}

const DESTROY_HANDLE: Attribute = Attribute::object(UVERBS_ATTR_DESTROY_PD_HANDLE);

pub(super) const DESTROY: Method = Method {
    name: "dealloc_pd",
    attributes: &[DESTROY_HANDLE],
    serve: |request| request.destroy(&DESTROY_HANDLE, Kind::Pd),
};
