//! Dispatches the uverbs ioctl to its method, and applies the rules that all methods share.
//!
//! Each submodule serves one kind of object, with the checks of the kernel's core first and those
//! of the efa driver after them, in the kernel's order, so that a bad call gets the same errno.

mod ah;
mod call;
mod comp_cntr;
pub(crate) mod context;
mod cq;
mod device;
pub(crate) mod device_file;
mod modify_qp;
mod mr;
mod pd;
mod pinned;
mod qp;

use std::os::fd::{BorrowedFd, OwnedFd};

use az::Az;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::profile::{Feature, Profile};
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_fabric::topology::CardInfo;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::call::{Attribute, Call};
use self::context::{Context, Cq, Handle, Kind, Object};
use crate::Error;
use crate::abi::efa_abi::EFA_IB_METHOD_MR_QUERY;
use crate::abi::ib_user_ioctl_cmds::*;
use crate::abi::ib_user_verbs::*;
pub use crate::abi::rdma_user_ioctl_cmds::RDMA_VERBS_IOCTL;
use crate::engine::channel::Channels;
use crate::engine::table::LockedEngine;
use crate::engine::{EngineId, calls};
use crate::error::require;

/// What a successful ioctl leaves for the shim to do.
pub enum Effect {
    None,
    /// The program now has the number of this event descriptor. The shim must report when it is closed.
    Channel(OwnedFd),
    /// A CQ was created, and `cookie` is its `user_handle`.
    CqMade {
        cookie: u64,
    },
    /// A QP was modified, so the library has finished creating it. `cookie` is its `user_handle`.
    QpInUse {
        cookie: u64,
        handle: u32,
        engine: EngineId,
    },
}

/// One opened device, ready for a command.
pub(crate) struct Driver<'a> {
    pub engine: LockedEngine<'a>,
    pub context: &'a mut Context,
    pub file: BorrowedFd<'a>,
}

/// One ioctl, with everything that its method may need.
struct Request<'a, 'b> {
    driver: &'a mut Driver<'b>,
    channels: &'a mut Channels,
    call: Call,
}

/// A method of the ioctl interface, as the kernel declares one with `DECLARE_UVERBS_NAMED_METHOD`.
struct Method {
    name: &'static str,
    attributes: &'static [Attribute],
    serve: fn(&mut Request) -> Result<Effect, Error>,
}

fn method(object: u16, method: u16) -> Option<&'static Method> {
    Some(match (object, method) {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => &INVOKE_WRITE,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT) => &device::QUERY_PORT,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT) => &device::GET_CONTEXT,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => &device::QUERY_GID_TABLE,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => &device::QUERY_GID_ENTRY,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT_SPEED) => &device::QUERY_PORT_SPEED,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_COMP_CNTR_CAPS) => &comp_cntr::QUERY_CAPS,
        (UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY) => &pd::DESTROY,
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE) => &cq::CREATE,
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY) => &cq::DESTROY,
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE) => &qp::CREATE,
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY) => &qp::DESTROY,
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_ATTACH_COMP_CNTR) => &comp_cntr::ATTACH,
        (UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY) => &ah::DESTROY,
        (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY) => &mr::DESTROY,
        (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR) => &mr::REGISTER_DMABUF,
        (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_MR) => &mr::REGISTER_EX,
        (UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY) => &mr::QUERY_INTERCONNECT,
        (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => &device::ALLOC_ASYNC_EVENTS,
        (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE) => &comp_cntr::CREATE,
        (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_DESTROY) => &comp_cntr::DESTROY,
        (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_MODIFY) => &comp_cntr::MODIFY,
        (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_READ) => &comp_cntr::READ,
        _ => return None,
    })
}

/// Serves the ioctl whose header is at `address`, and records a refusal as a finding.
///
/// # Safety
///
/// The requirements are those of [`crate::process::ioctl`].
#[allow(unsafe_code, reason = "passes on the address of an ioctl")]
pub(crate) unsafe fn serve(
    driver: &mut Driver,
    channels: &mut Channels,
    address: u64,
) -> Result<Effect, Error> {
    let decoded = call::read_header(address).and_then(|header| {
        let method = method(header.object_id, header.method_id).ok_or(Error::UnknownToAbi("method"))?;
        // SAFETY: the caller makes the same promise.
        Ok((method, unsafe { Call::read(address, &header, method.attributes) }?))
    });
    let (method, call) = decoded.inspect_err(|error| {
        driver.engine.platform.diagnostics.refused(driver.context.card, "an ioctl", error)
    })?;
    let mut request = Request { driver, channels, call };
    let result = (method.serve)(&mut request);
    match &result {
        Ok(_) => tracing::debug!("{}", request.name(method)),
        Err(error) => {
            request.driver.engine.platform.diagnostics.refused(
                request.driver.context.card,
                request.name(method),
                error,
            );
            if let Some((handle, kind)) = request.call.created {
                request.driver.destroy(handle, kind)?;
            }
        }
    }
    result
}

/// A command of the older `write` interface, which libraries still send inside an ioctl.
struct Command {
    name: &'static str,
    /// The program must give at least this many bytes.
    request_size: usize,
    /// The program must leave room for at least this many bytes.
    response_size: usize,
    serve: fn(&mut Request) -> Result<Effect, Error>,
}

const CORE_IN: Attribute = Attribute::at_least::<u32>(UVERBS_ATTR_CORE_IN).optional();
const CORE_OUT: Attribute = Attribute::at_least::<()>(UVERBS_ATTR_CORE_OUT).optional();
const WRITE_CMD: Attribute = Attribute::of::<u64>(UVERBS_ATTR_WRITE_CMD);

fn command(number: u64) -> Result<&'static Command, Error> {
    const EXTENDED: u64 = IB_USER_VERBS_CMD_FLAG_EXTENDED;
    require(number & !(EXTENDED | IB_USER_VERBS_CMD_COMMAND_MASK) == 0, "command", number)?;
    if number == EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE {
        return Ok(&device::QUERY_DEVICE_EX);
    }
    Ok(match number {
        IB_USER_VERBS_CMD_GET_CONTEXT => &device::LEGACY_GET_CONTEXT,
        IB_USER_VERBS_CMD_QUERY_DEVICE => &device::QUERY_DEVICE,
        IB_USER_VERBS_CMD_QUERY_PORT => &device::LEGACY_QUERY_PORT,
        IB_USER_VERBS_CMD_ALLOC_PD => &pd::ALLOC,
        IB_USER_VERBS_CMD_CREATE_AH => &ah::CREATE,
        IB_USER_VERBS_CMD_REG_MR => &mr::REGISTER,
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => &cq::CREATE_CHANNEL,
        IB_USER_VERBS_CMD_QUERY_QP => &qp::QUERY,
        IB_USER_VERBS_CMD_MODIFY_QP => &modify_qp::MODIFY,
        _ => return Err(Error::Unsupported("such command")),
    })
}

const INVOKE_WRITE: Method = Method {
    name: "command",
    attributes: &[CORE_IN, CORE_OUT, WRITE_CMD, Attribute::DRIVER_IN, Attribute::DRIVER_OUT],
    serve: |request| {
        let command = command(request.call.number(&WRITE_CMD))?;
        if request.call.length(&CORE_IN) < command.request_size
            || request.call.length(&CORE_OUT) < command.response_size
        {
            return Err(Error::ShortBuffers);
        }
        request.driver.context.uar()?;
        (command.serve)(request)
    },
};

impl Request<'_, '_> {
    fn name(&self, method: &Method) -> &'static str {
        let command = command(self.call.number(&WRITE_CMD)).ok().filter(|_| method.name == INVOKE_WRITE.name);
        command.map_or(method.name, |command| command.name)
    }

    fn core_input<T: FromBytes + IntoBytes>(&self) -> Result<T, Error> {
        self.call.input(&CORE_IN)?.ok_or(Error::Unsupported("such extension of the command"))
    }

    fn respond(
        &self,
        core: &(impl IntoBytes + Immutable),
        driver: &(impl IntoBytes + Immutable),
    ) -> Result<Effect, Error> {
        self.call.output(&CORE_OUT, core)?;
        self.respond_as_driver(driver)
    }

    fn respond_as_driver(&self, response: &(impl IntoBytes + Immutable)) -> Result<Effect, Error> {
        self.call.output(&Attribute::DRIVER_OUT, response).map(|()| Effect::None)
    }

    /// Runs the driver's part of a creation, and counts its failure as the driver does.
    fn create<T>(
        &mut self,
        errors: DriverCounter,
        create: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        create(self).inspect_err(|_| self.driver.engine.stats(self.driver.context.card).count_driver(errors))
    }

    /// Enters a new object in the context and in the resource table, and returns its handle.
    fn insert(&mut self, object: Object, entry: Option<ResEntry>) -> u32 {
        let slot = self.driver.engine.platform.list(self.driver.context.card, entry);
        self.driver.engine.platform.telemetry.count_object();
        let handle = self.driver.context.insert(object, slot);
        self.call.created = Some((handle, object.kind()));
        handle.0.az()
    }

    /// Destroys the object whose handle is in `attribute`.
    fn destroy(&mut self, attribute: &Attribute, kind: Kind) -> Result<Effect, Error> {
        self.driver.destroy(self.call.handle(attribute), kind)?;
        Ok(Effect::None)
    }
}

impl Driver<'_> {
    fn card(&self) -> &CardInfo {
        &self.engine.port.cards()[self.context.card]
    }

    fn profile(&self) -> &Profile {
        self.engine.cards[self.context.card].profile()
    }

    /// Refuses the call if it is `asked` for a feature that the node's kernel or driver is too old for.
    fn require(&self, asked: bool, feature: Feature) -> Result<(), Error> {
        let lack = self.card().system.lack_of(feature).filter(|_| asked);
        lack.map_or(Ok(()), |lack| Err(Error::TooOld(lack)))
    }

    /// Destroys an object, and returns how many of its events the program has read.
    fn destroy(&mut self, handle: Handle, kind: Kind) -> Result<u32, Error> {
        let engine = &mut self.engine;
        let index = self.context.card;
        let mut events_read = 0;
        match *self.context.get(handle, kind)? {
            Object::Pd(pd) => engine
                .command(index, Opcode::DeallocPd, |card, _, allocator| card.dealloc_pd(allocator, pd))?,
            Object::Ah(pd, ah) => engine.command(index, Opcode::DestroyAh, |card, platform, allocator| {
                card.destroy_ah(platform, allocator, pd, ah)
            })?,
            Object::Mr(key, memory) => {
                engine.platform.diagnostics.mr_history.deregistering(key);
                engine
                    .command(index, Opcode::DeregMr, |card, platform, allocator| {
                        card.deregister_mr(platform, allocator, key)
                    })
                    .inspect_err(|_| engine.platform.diagnostics.mr_history.kept(key))?;
                engine.deregistered(key, memory.extent);
                memory.release(engine);
            }
            Object::Counter(pair) => {
                let mut destroy = |number| {
                    engine.command(index, Opcode::DestroyEventCounter, |card, _, allocator| {
                        card.destroy_counter(allocator, number)
                    })
                };
                destroy(pair.completions.number)?;
                // With one half gone the object cannot stay, and the other half keeps its memory if it must.
                if destroy(pair.errors.number).is_ok() {
                    pair.errors.memory.release(engine);
                }
                pair.completions.memory.release(engine);
            }
            Object::Qp(qp) => {
                engine.command(index, Opcode::DestroyQp, |card, platform, allocator| {
                    card.destroy_qp(platform, allocator, qp.number)
                })?;
                qp.area.free(self.file, &mut engine.platform.memory);
                engine.waits.qp_cookies.remove(&(index, qp.number));
                calls::ended_batch(qp.cookie);
            }
            Object::Cq(Cq { number: cq, area, own_ring }) => {
                engine
                    .command(index, Opcode::DestroyCq, |card, _, allocator| card.destroy_cq(allocator, cq))?;
                area.free(self.file, &mut engine.platform.memory);
                if let Some(ring) = own_ring {
                    ring.release(engine);
                }
                if let Some(sink) = engine.destroyed_cq(index, cq) {
                    events_read = sink.posted.get().wrapping_sub(sink.channel.withdraw(sink.cookie));
                }
            }
        }
        engine.platform.unlist(self.context.restrack_slot_of(handle));
        self.context.remove(handle);
        Ok(events_read)
    }

    /// Destroys whatever the program left, as the kernel does when a device is closed.
    pub fn destroy_all(&mut self) {
        for kind in Kind::IN_ORDER_OF_TEARDOWN {
            for handle in self.context.handles(kind) {
                let _ = self.destroy(handle, kind);
            }
        }
        if let Some(slot) = self.context.restrack_slot {
            self.engine.platform.unlist(slot);
        }
        if let Some(uar) = self.context.uar {
            let _ = self.engine.command(self.context.card, Opcode::DeallocUar, |card, _, allocator| {
                card.dealloc_uar(allocator, uar)
            });
        }
    }
}

/// Refuses the driver's part of a request to create a queue, if a newer library has extended it.
fn require_no_extension(comp_mask: u32, reserved: [u8; 5]) -> Result<(), Error> {
    if comp_mask != 0 {
        return Err(Error::Unsupported("such comp_mask"));
    }
    if reserved == [0; 5] { Ok(()) } else { Err(Error::Misuse("a reserved field is not zero")) }
}
