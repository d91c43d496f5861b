//! Memory registration.

use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{Access, Key, PdNumber};
use softefa_device_model::objects::MrConfig;
use softefa_fabric::telemetry::{DriverCounter, ResEntry};

use super::context::{Handle, Kind, Object};
use super::pinned::Range;
use super::{Attribute, Command, Driver, Effect, HANDLE, Method, Request, abi};
use crate::error::require;
use crate::{Error, PAGE_SIZE};

const REMOTE_ATOMIC: u64 = 1 << 3;
const ON_DEMAND: u64 = 1 << 6;
const RELAXED_ORDERING: u64 = 1 << 20;
/// Hints, which a driver may ignore.
const OPTIONAL: u64 = 0x3ff << 20;
const KNOWN_TO_CORE: u64 = 0x3ff | OPTIONAL;
const KNOWN_FOR_DMABUF: u64 = Access::all().bits() as u64 | REMOTE_ATOMIC | RELAXED_ORDERING;

/// The checks that the kernel makes for every driver.
fn check_access(flags: u64, known: u64) -> Result<(), Error> {
    require(flags & !known == 0, "set of access flags", flags)?;
    let rights = Access::from_bits_truncate(flags as u8);
    if (rights.contains(Access::REMOTE_WRITE) || flags & REMOTE_ATOMIC != 0)
        && !rights.contains(Access::LOCAL_WRITE)
    {
        return Err(Error::Misuse("remote write access needs local write access"));
    }
    if flags & ON_DEMAND != 0 { Err(Error::Unsupported("on-demand paging")) } else { Ok(()) }
}

fn efa_access(flags: u64) -> Result<Access, Error> {
    let rights = (flags & !OPTIONAL).try_into().ok().and_then(Access::from_bits);
    rights.ok_or(Error::Unsupported("atomics, memory windows or other such access"))
}

fn check_alignment(start: u64, iova: u64) -> Result<(), Error> {
    if start % PAGE_SIZE == iova % PAGE_SIZE {
        Ok(())
    } else {
        Err(Error::Misuse("the iova must have the same offset in its page as the memory"))
    }
}

/// The driver's part. Gives the handle and the key.
fn register(
    request: &mut Request,
    pd: PdNumber,
    iova: u64,
    range: Range,
    access: u64,
) -> Result<(u32, Key), Error> {
    let (key, memory) = request.create(DriverCounter::RegMrErr, |Request { driver, call, .. }| {
        call.driver_input::<()>(0)?;
        let access = efa_access(access)?;
        let memory = range.pin(driver, access.contains(Access::LOCAL_WRITE))?;
        if iova.checked_add(range.length - 1).is_none() {
            memory.release(driver.engine);
            return Err(Error::Unsupported("size of page for a region whose iova wraps around"));
        }
        // A large page counts as one if the iova has the same offset in it.
        let page_shift = ((iova ^ range.start) | memory.page_size).trailing_zeros() as u8;
        let command = MrConfig { pd, iova, extents: vec![memory.extent], page_shift, access };
        let key = driver.engine.command(driver.context.card, Opcode::RegMr, |card, _, allocator| {
            card.register_mr(allocator, &command)
        });
        Ok((key.inspect_err(|_| memory.release(driver.engine))?, memory))
    })?;
    request.driver.engine.registered(request.driver.context.card, key, memory.extent);
    Ok((request.adopt(Object::Mr(key, memory), Some(ResEntry::Mr { key, pd, length: range.length })), key))
}

fn report(request: &Request, (handle, key): (u32, Key), keys: [Attribute; 2]) -> Result<Effect, Error> {
    request.call.output_object(&HANDLE, handle.into())?;
    keys.iter().try_for_each(|attribute| request.call.output(attribute, &key)).map(|()| Effect::None)
}

abi! {
    struct Register { response: u64, start: u64, length: u64, iova: u64, pd: u32, access: u32 }
}

pub(super) const REGISTER: Command =
    Command { name: "reg_mr", sizes: (size_of::<Register>(), 12), serve: register_memory };

fn register_memory(request: &mut Request) -> Result<Effect, Error> {
    let Register { start, length, iova, pd, access, .. } = request.core_input()?;
    check_alignment(start, iova)?;
    check_access(access.into(), KNOWN_TO_CORE)?;
    let pd = request.driver.context.pd(Handle(pd.into()))?;
    let (handle, key) = register(request, pd, iova, Range { dmabuf: None, start, length }, access.into())?;
    request.respond(&[handle, key.0, key.0], &())
}

const PD: Attribute = Attribute::object(1);

pub(super) const REGISTER_DMABUF: Method = {
    const OFFSET: Attribute = Attribute::of::<u64>(2);
    const LENGTH: Attribute = Attribute::of::<u64>(3);
    const IOVA: Attribute = Attribute::of::<u64>(4);
    const FD: Attribute = Attribute::of::<u32>(5);
    const ACCESS: Attribute = Attribute::flags(6);
    const LKEY: Attribute = Attribute::of::<u32>(7);
    const RKEY: Attribute = Attribute::of::<u32>(8);
    Method {
        name: "reg_dmabuf_mr",
        attributes: &[HANDLE, PD, OFFSET, LENGTH, IOVA, FD, ACCESS, LKEY, RKEY],
        serve: |request| {
            let [start, length, iova, fd, access] =
                [OFFSET, LENGTH, IOVA, FD, ACCESS].map(|it| request.call.number(&it));
            let pd = request.driver.context.pd(request.call.handle(&PD))?;
            check_alignment(start, iova)?;
            check_access(access, KNOWN_FOR_DMABUF)?;
            let made = register(request, pd, iova, Range { dmabuf: Some(fd as i32), start, length }, access)?;
            report(request, made, [LKEY, RKEY])
        },
    }
};

/// `ibv_reg_mr_ex`, which takes an address or a dma-buf.
pub(super) const REGISTER_EITHER: Method = {
    const IOVA: Attribute = Attribute::of::<u64>(3);
    const ADDRESS: Attribute = Attribute::of::<u64>(4).optional();
    const LENGTH: Attribute = Attribute::of::<u64>(5);
    const ACCESS: Attribute = Attribute::flags(6);
    const FD: Attribute = Attribute::object(7).optional();
    const OFFSET: Attribute = Attribute::of::<u64>(8).optional();
    const LKEY: Attribute = Attribute::of::<u32>(9);
    const RKEY: Attribute = Attribute::of::<u32>(10);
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
                [false, true, true] => {
                    Range { dmabuf: Some(call.number(&FD) as i32), start: call.number(&OFFSET), length }
                }
                _ => return Err(Error::Misuse("give an address, or a descriptor with an offset")),
            };
            check_alignment(range.start, iova)?;
            check_access(access, if range.dmabuf.is_some() { KNOWN_FOR_DMABUF } else { KNOWN_TO_CORE })?;
            let made = register(request, pd, iova, range, access)?;
            report(request, made, [LKEY, RKEY])
        },
    }
};

pub(super) const DESTROY: Method =
    Method { name: "dereg_mr", attributes: &[HANDLE], serve: |request| request.destroy(Kind::Mr) };

const QUERIED: Attribute = Attribute::object(0x1000);
const VALIDITY: Attribute = Attribute::of::<u16>(0x1001);

pub(super) const QUERY_INTERCONNECT: Method = Method {
    name: "query_mr",
    attributes: &[
        QUERIED,
        VALIDITY,
        Attribute::of::<u16>(0x1002),
        Attribute::of::<u16>(0x1003),
        Attribute::of::<u16>(0x1004),
    ],
    serve: |request| {
        let Driver { engine, context, .. } = request.driver;
        let Object::Mr(key, _) = *context.get(request.call.handle(&QUERIED), Kind::Mr)? else {
            unreachable!("its kind was checked")
        };
        let interconnect =
            engine.cards[context.card].interconnect(&engine.platform.memory, key).map(u16::from);
        request.call.output(&VALIDITY, &interconnect.map_or(0u16, |_| 0b111))?;
        QUERY_INTERCONNECT.attributes[2..]
            .iter()
            .try_for_each(|id| request.call.output(id, &interconnect.unwrap_or(0)))?;
        Ok(Effect::None)
    },
};
