//! What is known about an address.

use std::ffi::{c_int, c_uint};

use crate::api::{In, Out};
use crate::context::Context;
use crate::device::{self, Device};
use crate::memory;
use crate::status::{Error, Result, require};

const HOST: c_int = 1;
const DEVICE: c_int = 2;
const NO_ORDINAL: c_int = -2;

#[derive(Clone, Copy)]
struct Facts {
    /// `HOST`, `DEVICE`, or zero for memory that CUDA does not know.
    kind: c_int,
    context: Context,
    ordinal: c_int,
    start: u64,
    length: u64,
    id: u64,
}

fn facts(address: u64) -> Result<Facts> {
    let unknown = Facts { kind: 0, context: Context::NONE, ordinal: NO_ORDINAL, start: 0, length: 0, id: 0 };
    memory::with(|memory| {
        if let Ok(&memory::Mapping { start, length, ref pages, context, id }) = memory.find(address) {
            let ordinal = pages.device.map_or(Ok(0), Device::ordinal).unwrap_or(NO_ORDINAL);
            return Ok(Facts {
                kind: if pages.device.is_some() { DEVICE } else { HOST },
                context,
                ordinal,
                start,
                length,
                id,
            });
        }
        Ok(memory.find_pinned(address).map_or(unknown, |(start, it)| Facts {
            kind: HOST,
            ordinal: 0,
            start,
            length: it.length,
            ..unknown
        }))
    })
}

/// Numbered as in `CUpointer_attribute`.
#[derive(strum::FromRepr)]
#[repr(i32)]
enum Attribute {
    Context = 1,
    MemoryType = 2,
    DevicePointer = 3,
    HostPointer = 4,
    SyncMemops = 6,
    BufferId = 7,
    IsManaged = 8,
    DeviceOrdinal = 9,
    IsIpcCapable = 10,
    RangeStart = 11,
    RangeSize = 12,
    IsMapped = 13,
    IsGpuDirectCapable = 15,
}

fn answer(facts: Facts, address: u64, attribute: c_int, value: Out<()>) -> Result {
    let address_if = |condition: bool| if condition { address } else { 0 };
    let flag = c_int::from;
    match Attribute::from_repr(attribute).ok_or(Error::InvalidValue)? {
        Attribute::Context => value.cast().set(facts.context),
        Attribute::MemoryType => value.cast().set(facts.kind),
        Attribute::DevicePointer => value.cast().set(address_if(facts.kind != 0)),
        Attribute::HostPointer => value.cast().set(address_if(facts.kind != DEVICE)),
        Attribute::SyncMemops | Attribute::IsMapped => value.cast().set(flag(facts.kind != 0)),
        Attribute::BufferId => value.cast().set(facts.id),
        Attribute::IsManaged => value.cast().set(flag(false)),
        Attribute::DeviceOrdinal => value.cast().set(facts.ordinal),
        Attribute::IsIpcCapable => value.cast().set(flag(facts.context != Context::NONE)),
        Attribute::RangeStart => value.cast().set(facts.start),
        Attribute::RangeSize => value.cast().set(facts.length),
        Attribute::IsGpuDirectCapable => {
            value.cast().set(flag(facts.kind == DEVICE && device::node()?.model.gpudirect))
        }
    }
}

fn known(address: u64) -> Result<Facts> {
    facts(address).and_then(|facts| require(facts.kind != 0).map(|()| facts))
}

#[repr(C)]
struct RuntimeAttributes {
    kind: c_int,
    ordinal: c_int,
    on_device: u64,
    on_host: u64,
}

api! {
    fn [cuPointerGetAttribute](value: Out<()>, attribute: c_int, address: u64) {
        answer(known(address)?, address, attribute, value)
    }
    fn [cuPointerGetAttributes](count: c_uint, attributes: In<c_int>, values: In<Out<()>>, address: u64) {
        let facts = facts(address)?;
        (0..count as usize).try_for_each(|index| answer(facts, address, attributes.get(index)?, values.get(index)?))
    }
    fn [cuPointerSetAttribute](_value: usize, attribute: c_int, address: u64) {
        known(address).and(require(attribute == Attribute::SyncMemops as c_int))
    }
    fn [cudaPointerGetAttributes](attributes: Out<RuntimeAttributes>, address: u64) {
        let Facts { kind, ordinal, .. } = facts(address)?;
        let [on_device, on_host] = [kind != 0, kind != DEVICE].map(|has| if has { address } else { 0 });
        attributes.set(RuntimeAttributes { kind, ordinal, on_device, on_host })
    }
    fn [cuMemGetAddressRange_v2](start: Out<u64>, length: Out<u64>, address: u64) {
        let facts = known(address).or(Err(Error::NotFound))?;
        start.offer(facts.start);
        length.offer(facts.length);
        Ok(())
    }
}
