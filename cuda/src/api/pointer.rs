//! What is known about an address.

use std::ffi::{c_int, c_uint};

use super::{In, Out};
use crate::abi::{CU_DEVICE_INVALID, MemoryType, PointerAttribute, PointerAttributes};
use crate::context::Context;
use crate::device::{self, Device};
use crate::memory::{self, Mapping};
use crate::status::{Error, Result, require};

/// An address, and the allocation that contains it.
#[derive(Clone, Copy)]
struct PointerInfo {
    address: u64,
    memory_type: MemoryType,
    context: Context,
    ordinal: c_int,
    start: u64,
    length: u64,
    id: u64,
}

impl PointerInfo {
    fn of(address: u64) -> Result<Self> {
        let unregistered = Self {
            address,
            memory_type: MemoryType::Unregistered,
            context: Context::NONE,
            ordinal: CU_DEVICE_INVALID,
            start: 0,
            length: 0,
            id: 0,
        };
        memory::with(|memory| {
            if let Ok(&Mapping { start, length, ref pages, context, id }) = memory.find(address) {
                let memory_type = if pages.device.is_some() { MemoryType::Device } else { MemoryType::Host };
                let ordinal = pages.device.map_or(Ok(0), Device::ordinal).unwrap_or(CU_DEVICE_INVALID);
                Ok(Self { address, memory_type, context, ordinal, start, length, id })
            } else if let Some((start, pinned)) = memory.find_pinned(address) {
                Ok(Self {
                    memory_type: MemoryType::Host,
                    ordinal: 0,
                    start,
                    length: pinned.length,
                    ..unregistered
                })
            } else {
                Ok(unregistered)
            }
        })
    }

    fn of_registered(address: u64) -> Result<Self> {
        let info = Self::of(address)?;
        require(info.is_registered())?;
        Ok(info)
    }

    fn is_registered(self) -> bool {
        self.memory_type != MemoryType::Unregistered
    }

    fn is_on_device(self) -> bool {
        self.memory_type == MemoryType::Device
    }

    fn device_pointer(self) -> u64 {
        if self.is_registered() { self.address } else { 0 }
    }

    fn host_pointer(self) -> u64 {
        if self.is_on_device() { 0 } else { self.address }
    }

    fn write_attribute(self, attribute: c_int, value: Out<()>) -> Result {
        use PointerAttribute as Attribute;
        let flag = c_int::from;
        match Attribute::from_repr(attribute).ok_or(Error::InvalidValue)? {
            Attribute::Context => value.cast().set(self.context),
            Attribute::MemoryType => value.cast().set(self.memory_type),
            Attribute::DevicePointer => value.cast().set(self.device_pointer()),
            Attribute::HostPointer => value.cast().set(self.host_pointer()),
            Attribute::SyncMemops | Attribute::Mapped => value.cast().set(flag(self.is_registered())),
            Attribute::BufferId => value.cast().set(self.id),
            Attribute::IsManaged => value.cast().set(flag(false)),
            Attribute::DeviceOrdinal => value.cast().set(self.ordinal),
            Attribute::IsLegacyCudaIpcCapable => value.cast().set(flag(self.context != Context::NONE)),
            Attribute::RangeStartAddr => value.cast().set(self.start),
            Attribute::RangeSize => value.cast().set(self.length),
            Attribute::IsGpuDirectRdmaCapable => {
                value.cast().set(flag(self.is_on_device() && device::node()?.model.gpudirect))
            }
        }
    }
}

api!(
    fn cuPointerGetAttribute(value: Out<()>, attribute: c_int, address: u64) -> Result {
        PointerInfo::of_registered(address)?.write_attribute(attribute, value)
    }

    fn cuPointerGetAttributes(
        count: c_uint,
        attributes: In<c_int>,
        values: In<Out<()>>,
        address: u64,
    ) -> Result {
        let info = PointerInfo::of(address)?;
        for index in 0..count as usize {
            info.write_attribute(attributes.get(index)?, values.get(index)?)?;
        }
        Ok(())
    }

    fn cuPointerSetAttribute(_value: usize, attribute: c_int, address: u64) -> Result {
        PointerInfo::of_registered(address)?;
        require(attribute == PointerAttribute::SyncMemops as c_int)
    }

    fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: u64) -> Result {
        let info = PointerInfo::of(address)?;
        attributes.set(PointerAttributes {
            r#type: info.memory_type,
            device: info.ordinal,
            device_pointer: info.device_pointer(),
            host_pointer: info.host_pointer(),
        })
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, length: Out<u64>, address: u64) -> Result {
        let info = PointerInfo::of_registered(address).or(Err(Error::NotFound))?;
        start.set_optional(info.start);
        length.set_optional(info.length);
        Ok(())
    }
);
