//! What is known about an address.

use std::ffi::{c_int, c_uint};
use std::ops::Range;

use super::{In, Out};
use crate::abi::{
    CU_DEVICE_INVALID, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    MemoryType, PointerAttribute, PointerAttributes,
};
use crate::context::{self, Context};
use crate::device::{self, Device};
use crate::memory::{self, Memory};
use crate::pages::Uses;
use crate::pinned::Pinned;
use crate::status::{Error, Result, require, require_or};

/// An address, and the allocation that contains it.
struct PointerInfo {
    address: u64,
    memory_type: MemoryType,
    context: Context,
    ordinal: c_int,
    mapping: Range<u64>,
    reservation: Range<u64>,
    id: u64,
    uses: Uses,
    access: c_int,
    sync_memops: bool,
}

impl PointerInfo {
    fn of(address: u64) -> Result<Self> {
        memory::with(|memory| Ok(Self::within(memory, address)))
    }

    fn within(memory: &mut Memory, address: u64) -> Self {
        let unregistered = Self {
            address,
            memory_type: MemoryType::Unregistered,
            context: Context::NONE,
            ordinal: CU_DEVICE_INVALID,
            mapping: 0..0,
            reservation: 0..0,
            id: 0,
            uses: Uses::default(),
            access: 0,
            sync_memops: false,
        };
        let ordinal =
            |device: Option<Device>| device.map_or(Ok(0), Device::ordinal).unwrap_or(CU_DEVICE_INVALID);
        let reservation = memory.arena.reservation_with(address);
        if let Ok(mapping) = memory.find(address) {
            let device = mapping.pages.device();
            let user = context::on_top().checked().ok().map(Context::device);
            return Self {
                address,
                memory_type: if device.is_some() { MemoryType::Device } else { MemoryType::Host },
                context: mapping.context().unwrap_or(Context::NONE),
                ordinal: ordinal(device),
                mapping: mapping.range.clone(),
                reservation: reservation
                    .filter(|_| mapping.context().is_none())
                    .unwrap_or(mapping.range.clone()),
                id: mapping.id,
                uses: mapping.pages.uses,
                access: mapping.access(user.or(device)),
                sync_memops: mapping.sync_memops,
            };
        }
        let Some(&Pinned { ref range, context, .. }) = memory.pinned.find(address) else {
            return unregistered;
        };
        Self {
            memory_type: MemoryType::Host,
            context,
            ordinal: ordinal(Some(context.device())),
            mapping: range.clone(),
            reservation: range.clone(),
            access: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            ..unregistered
        }
    }

    fn of_registered(address: u64) -> Result<Self> {
        let info = Self::of(address)?;
        require(info.is_registered()).map(|()| info)
    }

    fn is_registered(&self) -> bool {
        self.memory_type != MemoryType::Unregistered
    }

    fn is_on_device(&self) -> bool {
        self.memory_type == MemoryType::Device
    }

    fn device_pointer(&self) -> u64 {
        if self.is_registered() { self.address } else { 0 }
    }

    fn host_pointer(&self) -> u64 {
        if self.is_on_device() { 0 } else { self.address }
    }

    fn write_attribute(&self, attribute: c_int, value: Out<()>) -> Result {
        use PointerAttribute as Attribute;
        let flag = c_int::from;
        match Attribute::from_repr(attribute).ok_or(Error::InvalidValue)? {
            Attribute::Context => value.cast().set(self.context),
            Attribute::MemoryType => value.cast().set(self.memory_type),
            Attribute::DevicePointer => value.cast().set(self.device_pointer()),
            Attribute::HostPointer => value.cast().set(self.host_pointer()),
            Attribute::SyncMemops => value.cast().set(flag(self.sync_memops)),
            Attribute::Mapped => value.cast().set(flag(self.is_registered())),
            Attribute::BufferId | Attribute::MemoryBlockId => value.cast().set(self.id),
            Attribute::IsManaged => value.cast().set(flag(false)),
            Attribute::DeviceOrdinal => value.cast().set(self.ordinal),
            Attribute::IsLegacyCudaIpcCapable => {
                value.cast().set(flag(self.is_on_device() && self.context != Context::NONE))
            }
            Attribute::RangeStartAddr => value.cast().set(self.reservation.start),
            Attribute::RangeSize => value.cast().set(self.reservation.end - self.reservation.start),
            Attribute::MappingBaseAddr => value.cast().set(self.mapping.start),
            Attribute::MappingSize => value.cast().set(self.mapping.end - self.mapping.start),
            Attribute::AllowedHandleTypes => {
                value.cast().set(if self.uses.sharing { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR } else { 0 })
            }
            Attribute::AccessFlags => value.cast().set(self.access),
            Attribute::MempoolHandle => value.cast().set(0usize),
            Attribute::IsGpuDirectRdmaCapable => {
                value.cast().set(flag(self.uses.rdma && device::node()?.model.gpudirect))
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

    /// The attribute changes nothing, because every synchronous call has finished its work when it returns.
    fn cuPointerSetAttribute(value: In<u8>, attribute: c_int, address: u64) -> Result {
        PointerInfo::of_registered(address)?;
        require(attribute == PointerAttribute::SyncMemops as c_int)?;
        memory::with(|memory| {
            let Ok(mapping) = memory.find(address) else { return Ok(()) };
            require_or(mapping.context().is_some(), Error::NotSupported)?;
            value.get(0).map(|value| mapping.sync_memops = value != 0)
        })
    }

    /// Only managed memory has these attributes.
    #[aliases(cuMemRangeGetAttributes, cudaMemRangeGetAttribute, cudaMemRangeGetAttributes)]
    fn cuMemRangeGetAttribute() -> Result {
        Err(Error::InvalidValue)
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
        start.set_optional(info.mapping.start);
        length.set_optional(info.mapping.end - info.mapping.start);
        Ok(())
    }
);
