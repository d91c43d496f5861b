//! The uverbs ioctl: finds the method, and keeps the rules that all methods share.
//!
//! Each submodule serves one kind of object, with the checks of the kernel's core first and those
//! of the efa driver after them, in the kernel's order, so that a bad call gets the same errno.

mod address_handle;
mod call;
mod completion_counter;
mod completion_queue;
pub(crate) mod context;
mod device;
pub(crate) mod device_file;
mod domain;
mod pinned;
mod queue_pair;
mod region;
mod transition;

use std::os::fd::{BorrowedFd, OwnedFd};

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::profile::Profile;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};
use softefa_fabric::topology::CardInfo;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::call::RDMA_VERBS_IOCTL;
use self::call::{Attribute, Call, Header};
use self::context::{Context, Handle, Kind, Object};
use crate::Error;
use crate::engine::Engine;
use crate::engine::channel::Channels;

/// What a successful ioctl leaves for the shim to do.
pub enum Effect {
    None,
    /// The program has been given the number of this descriptor of events. Report its closing.
    Channel(OwnedFd),
    /// The library knows the new completion queue as `cookie`.
    CqMade {
        cookie: u64,
    },
    /// The library has finished making the queue pair that it knows as `cookie`.
    QpInUse {
        cookie: u64,
        handle: u32,
    },
}

/// One opened device, ready for a command.
pub(crate) struct Driver<'a> {
    pub engine: &'a mut Engine,
    pub context: &'a mut Context,
    pub file: BorrowedFd<'a>,
}

struct Request<'a, 'b> {
    driver: &'a mut Driver<'b>,
    channels: &'a mut Channels,
    call: Call,
}

struct Method {
    name: &'static str,
    attributes: &'static [Attribute],
    serve: fn(&mut Request) -> Result<Effect, Error>,
}

fn method(object: u16, method: u16) -> Option<&'static Method> {
    Some(match (object, method) {
        (0, 0) => &INVOKE_WRITE,
        (0, 2) => &device::QUERY_PORT,
        (0, 3) => &device::GET_CONTEXT,
        (0, 5) => &device::QUERY_GID_TABLE,
        (0, 6) => &device::QUERY_GID_ENTRY,
        (0, 7) => &device::QUERY_PORT_SPEED,
        (0, 8) => &completion_counter::QUERY_LIMITS,
        (1, 0) => &domain::DESTROY,
        (3, 0) => &completion_queue::CREATE,
        (3, 1) => &completion_queue::DESTROY,
        (4, 0) => &queue_pair::CREATE,
        (4, 1) => &queue_pair::DESTROY,
        (4, 2) => &completion_counter::ATTACH,
        (6, 0) => &address_handle::DESTROY,
        (7, 1) => &region::DESTROY,
        (7, 4) => &region::REGISTER_DMABUF,
        (7, 5) => &region::REGISTER_EITHER,
        (7, 0x1000) => &region::QUERY_INTERCONNECT,
        (16, 0) => &device::ALLOC_ASYNC_EVENTS,
        (19, 0) => &completion_counter::CREATE,
        (19, 1) => &completion_counter::DESTROY,
        (19, 2) => &completion_counter::MODIFY,
        (19, 3) => &completion_counter::READ,
        _ => return None,
    })
}

/// # Safety
///
/// As for [`crate::process::ioctl`].
#[allow(unsafe_code, reason = "passes on the address of an ioctl")]
pub(crate) unsafe fn serve(
    driver: &mut Driver,
    channels: &mut Channels,
    address: u64,
) -> Result<Effect, Error> {
    let decoded = Header::read(address).and_then(|header| {
        let method = method(header.object, header.method).ok_or(Error::UnknownToAbi("method"))?;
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
    /// The least that the program must give, and leave room for.
    sizes: (usize, usize),
    serve: fn(&mut Request) -> Result<Effect, Error>,
}

const CORE_IN: Attribute = Attribute::at_least(0, 4).optional();
const CORE_OUT: Attribute = Attribute::at_least(1, 0).optional();
const COMMAND: Attribute = Attribute::of::<u64>(2);

fn command(number: u64) -> Result<&'static Command, Error> {
    const EXTENDED: u64 = 0x8000_0000;
    crate::error::require(number & !(EXTENDED | 0xff) == 0, "command", number)?;
    Ok(match (number & 0xff, number & EXTENDED != 0) {
        (0, false) => &device::GET_CONTEXT_AGAIN,
        (1, false) => &device::QUERY_DEVICE,
        (1, true) => &device::QUERY_DEVICE_EXTENDED,
        (2, false) => &device::QUERY_PORT_BRIEFLY,
        (3, false) => &domain::ALLOC,
        (5, false) => &address_handle::CREATE,
        (9, false) => &region::REGISTER,
        (17, false) => &completion_queue::CREATE_CHANNEL,
        (25, false) => &queue_pair::QUERY,
        (26, false) => &transition::MODIFY,
        _ => return Err(Error::Unsupported("such command")),
    })
}

const INVOKE_WRITE: Method = Method {
    name: "command",
    attributes: &[CORE_IN, CORE_OUT, COMMAND, Attribute::DRIVER_IN, Attribute::DRIVER_OUT],
    serve: |request| {
        let command = command(request.call.number(&COMMAND))?;
        if request.call.length(&CORE_IN) < command.sizes.0 || request.call.length(&CORE_OUT) < command.sizes.1
        {
            return Err(Error::ShortBuffers);
        }
        request.driver.context.uar()?;
        (command.serve)(request)
    },
};

impl Request<'_, '_> {
    fn name(&self, method: &Method) -> &'static str {
        let command = command(self.call.number(&COMMAND)).ok().filter(|_| method.name == INVOKE_WRITE.name);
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

    fn adopt(&mut self, object: Object, item: Option<ResEntry>) -> u32 {
        let slot = self.driver.engine.platform.list(self.driver.context.card, item);
        let handle = self.driver.context.insert(object, slot);
        self.call.created = Some((handle, object.kind()));
        handle.0 as u32
    }

    /// Serves a method whose first attribute is the handle to destroy.
    fn destroy(&mut self, kind: Kind) -> Result<Effect, Error> {
        self.driver.destroy(self.call.handle(&HANDLE), kind).map(|_| Effect::None)
    }
}

/// The object that a method makes or destroys.
const HANDLE: Attribute = Attribute::object(0);

impl Driver<'_> {
    fn card(&self) -> &CardInfo {
        &self.engine.port.cards()[self.context.card]
    }

    fn profile(&self) -> &Profile {
        &self.card().profile
    }

    /// Returns how many of the object's events the program has read.
    fn destroy(&mut self, handle: Handle, kind: Kind) -> Result<u32, Error> {
        let (engine, index) = (&mut *self.engine, self.context.card);
        let mut events_read = 0;
        match *self.context.get(handle, kind)? {
            Object::Pd(pd) => engine
                .command(index, Opcode::DeallocPd, |card, _, allocator| card.dealloc_pd(allocator, pd))?,
            Object::Ah(pd, ah) => engine.command(index, Opcode::DestroyAh, |card, platform, allocator| {
                card.destroy_ah(platform, allocator, pd, ah)
            })?,
            Object::Mr(key, memory) => {
                engine.platform.diagnostics.deregistering(key);
                engine.command(index, Opcode::DeregMr, |card, platform, allocator| {
                    card.deregister_mr(platform, allocator, key)
                })?;
                engine.deregistered(key, memory.extent);
                memory.release(engine);
            }
            Object::Counter(pair) => {
                for (counter, memory) in pair {
                    engine.command(index, Opcode::DestroyEventCounter, |card, _, allocator| {
                        card.destroy_counter(allocator, counter)
                    })?;
                    memory.release(engine);
                }
            }
            Object::Qp(qp) => {
                engine.command(index, Opcode::DestroyQp, |card, _, allocator| {
                    card.destroy_qp(allocator, qp.number)
                })?;
                qp.area.free(self.file, &mut engine.platform.memory);
            }
            Object::Cq(cq, area, ring) => {
                engine
                    .command(index, Opcode::DestroyCq, |card, _, allocator| card.destroy_cq(allocator, cq))?;
                area.free(self.file, &mut engine.platform.memory);
                ring.inspect(|ring| ring.release(engine));
                if let Some(sink) = engine.platform.sinks.remove(&(index, cq)) {
                    events_read = sink.posted.get().wrapping_sub(sink.channel.withdraw(sink.cookie));
                }
            }
        }
        engine.platform.unlist(self.context.slot(handle));
        self.context.remove(handle);
        Ok(events_read)
    }

    /// Closing the device destroys whatever the program left.
    pub fn destroy_all(&mut self) {
        for kind in Kind::IN_ORDER_OF_TEARDOWN {
            for handle in self.context.handles(kind) {
                let _ = self.destroy(handle, kind);
            }
        }
        self.context.slot.inspect(|&slot| self.engine.platform.unlist(slot));
        if let Some(uar) = self.context.uar {
            let _ = self.engine.command(self.context.card, Opcode::DeallocUar, |card, _, allocator| {
                card.dealloc_uar(allocator, uar)
            });
        }
    }
}

/// Declares structures of the kernel's ABI, which are in the machine's own byte order.
macro_rules! abi {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident { $($body:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        $vis struct $name { $($body)* }
    )*};
}
use abi;

/// For the driver's request to make a queue, which could grow in two ways.
fn require_no_extension(comp_mask: u32, reserved: [u8; 5]) -> Result<(), Error> {
    if comp_mask != 0 {
        return Err(Error::Unsupported("such comp_mask"));
    }
    if reserved == [0; 5] { Ok(()) } else { Err(Error::Misuse("a reserved field is not zero")) }
}

/// The card's only port.
const PORT: u8 = 1;
