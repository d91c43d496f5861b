//! Protection domains.

use softefa_device_model::abi::admin::Opcode;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};

use super::context::{Kind, Object};
use super::{Command, HANDLE, Method, abi};

abi! {
    struct EfaResponse { comp_mask: u32, number: u16, reserved: u16 }
}

pub(super) const ALLOC: Command = Command {
    name: "alloc_pd",
    sizes: (8, 4),
    serve: |request| {
        request.core_input::<u64>()?;
        let pd = request.create(DriverCounter::AllocPdErr, |request| {
            request.call.driver_input::<()>(0)?;
            request.driver.engine.command(
                request.driver.context.card,
                Opcode::AllocPd,
                |card, _, allocator| card.alloc_pd(allocator),
            )
        })?;
        let handle = request
            .adopt(Object::Pd(pd), Some(ResEntry::Pd { number: pd, uar: request.driver.context.uar()? }));
        request.respond(&handle, &EfaResponse { number: pd.0, ..Default::default() })
    },
};

pub(super) const DESTROY: Method =
    Method { name: "dealloc_pd", attributes: &[HANDLE], serve: |request| request.destroy(Kind::Pd) };
