//! Memory registration.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::SeekFrom;
use softefa_device_model::admin::RegisterMr;
use softefa_device_model::{Access, Address, Backing, BufferId, Extent, Key, PdNumber};
use softefa_fabric::DriverCounter;

use super::{Attribute, Command, Effect, HANDLE, Method, Request, abi};
use crate::context::{Handle, Kind, Object};
use crate::error::{Step, require};
use crate::memory::pinning;
use crate::{Error, PAGE_SIZE};

const REMOTE_ATOMIC: u64 = 1 << 3;
const ON_DEMAND: u64 = 1 << 6;
const RELAXED_ORDERING: u64 = 1 << 20;
/// Hints, which a driver may ignore.
const OPTIONAL: u64 = 0x3ff << 20;
const KNOWN_TO_CORE: u64 = 0x3ff | OPTIONAL;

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

fn register(
    request: &mut Request,
    pd: PdNumber,
    iova: u64,
    extent: Extent,
    access: Access,
) -> Result<Key, Error> {
    let command = RegisterMr { pd, iova, extents: vec![extent], page_shift: PAGE_SIZE.ilog2() as u8, access };
    let driver = &mut request.driver;
    driver.engine.command(driver.context.card, |card, _, lease| card.register_mr(lease, &command))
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
    let key = request.create(DriverCounter::RegMrErr, |request| {
        request.call.driver_input::<()>(0)?;
        let access = efa_access(access.into())?;
        let end = start.checked_add(length).filter(|end| length > 0 && end.checked_add(PAGE_SIZE).is_some());
        let end = end.ok_or(Error::Invalid { what: "length of region", value: length })?;
        pinning::check(start..end, access.contains(Access::LOCAL_WRITE))?;
        register(request, pd, iova, Extent { start: Address::host(start), length }, access)
    })?;
    let handle = request.adopt(Object::Mr(key, None));
    request.respond(&[handle, key.0, key.0], &())
}

const PD: Attribute = Attribute::object(1);
const OFFSET: Attribute = Attribute::of::<u64>(2);
const LENGTH: Attribute = Attribute::of::<u64>(3);
const IOVA: Attribute = Attribute::of::<u64>(4);
const FD: Attribute = Attribute::of::<u32>(5);
const ACCESS: Attribute = Attribute::flags(6);
const LKEY: Attribute = Attribute::of::<u32>(7);
const RKEY: Attribute = Attribute::of::<u32>(8);

pub(super) const REGISTER_DMABUF: Method = Method {
    name: "reg_dmabuf_mr",
    attributes: &[HANDLE, PD, OFFSET, LENGTH, IOVA, FD, ACCESS, LKEY, RKEY],
    serve: register_dmabuf,
};

fn register_dmabuf(request: &mut Request) -> Result<Effect, Error> {
    let [offset, length, iova, fd, access] =
        [OFFSET, LENGTH, IOVA, FD, ACCESS].map(|it| request.call.number(&it));
    let pd = request.driver.context.pd(request.call.handle(&PD))?;
    check_alignment(offset, iova)?;
    check_access(access, u64::from(Access::all().bits()) | REMOTE_ATOMIC | RELAXED_ORDERING)?;
    let (key, buffer) = request.create(DriverCounter::RegMrErr, |request| {
        let access = efa_access(access)?;
        let buffer = map_dmabuf(request, fd as i32, offset, length, access)?;
        let start = Address { backing: Backing::Buffer(buffer), offset: 0 };
        let key = register(request, pd, iova, Extent { start, length }, access);
        Ok((key.inspect_err(|_| request.driver.engine.machine.memory.unmap(buffer))?, buffer))
    })?;
    let handle = request.adopt(Object::Mr(key, Some(buffer)));
    request.call.output_object(&HANDLE, handle.into())?;
    request.call.output(&LKEY, &key)?;
    request.call.output(&RKEY, &key).map(|()| Effect::None)
}

/// The card's own mapping holds the pages, as pinning would, whatever the program unmaps or closes.
fn map_dmabuf(
    request: &mut Request,
    fd: i32,
    offset: u64,
    length: u64,
    access: Access,
) -> Result<BufferId, Error> {
    const DMA_BUF_MAGIC: i64 = 0x444d_4142;
    let end = offset.checked_add(length).ok_or(Error::Invalid { what: "length of region", value: length })?;
    let file = duplicate(fd.into(), "open")?;
    let size = if rustix::fs::fstatfs(&file).is_ok_and(|stat| stat.f_type == DMA_BUF_MAGIC) {
        rustix::fs::seek(&file, SeekFrom::End(0)).step("size the dma-buf")?
    } else if rustix::fs::fcntl_get_seals(&file).is_ok() {
        rustix::fs::fstat(&file).step("size the memfd")?.st_size as u64
    } else {
        return Err(Error::Misuse("the descriptor is neither a dma-buf nor a memfd"));
    };
    require(length > 0 && end <= size, "end of region in the dma-buf", end)?;
    request.driver.engine.machine.memory.map(&file, offset, length, access.contains(Access::LOCAL_WRITE))
}

/// Takes hold of a descriptor that the program names, and could close at any moment.
#[allow(unsafe_code, reason = "the number comes from the program")]
pub(super) fn duplicate(fd: i64, wanted: &'static str) -> Result<OwnedFd, Error> {
    let raw = i32::try_from(fd).ok().filter(|&raw| raw >= 0).ok_or(Error::BadDescriptor { fd, wanted })?;
    // SAFETY: it is borrowed for one system call, which fails cleanly if it is not open.
    match rustix::io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(raw) }, 0) {
        Err(rustix::io::Errno::BADF) => Err(Error::BadDescriptor { fd, wanted }),
        result => result.step("duplicate the program's descriptor"),
    }
}

pub(super) const DESTROY: Method =
    Method { name: "dereg_mr", attributes: &[HANDLE], serve: |request| request.destroy(Kind::Mr) };

const QUERIED: Attribute = Attribute::object(0x1000);
const VALIDITY: Attribute = Attribute::of::<u16>(0x1001);

/// Host memory is on no interconnect of its own, so none of the three ids is valid.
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
        request.driver.context.get(request.call.handle(&QUERIED), Kind::Mr)?;
        QUERY_INTERCONNECT.attributes[1..].iter().try_for_each(|id| request.call.output(id, &0u16))?;
        Ok(Effect::None)
    },
};
