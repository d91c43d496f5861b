//! The calls that list and describe the GPUs.

use std::ffi::{c_char, c_int, c_uint};
use std::ops::Range;

use az::Az;
use softefa_fabric::gpus::CUDA_VERSION;
use zerocopy::FromZeros;

use super::{In, Out, initialize, padded};
use crate::abi::{CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, DeviceAttribute, DeviceProp, Uuid};
use crate::device::{Device, initialized, node};
use crate::status::{Error, Result, require};

const RUNTIME_VERSION: c_int = 12_090;
/// A number in this range that is no [`DeviceAttribute`] is a feature that the stand-in lacks.
const VALID_ATTRIBUTES: Range<c_int> = 1..200;

impl Device {
    fn attribute(self, attribute: DeviceAttribute) -> Result<c_int> {
        use DeviceAttribute::*;
        let model = &node()?.model;
        let [major, minor] = model.compute_capability;
        Ok(match attribute {
            WarpSize => 32,
            PciBusId => self.address()?.bus.into(),
            PciDeviceId => self.address()?.device.into(),
            ComputeCapabilityMajor => major.into(),
            ComputeCapabilityMinor => minor.into(),
            CanMapHostMemory
            | UnifiedAddressing
            | HostRegisterSupported
            | VirtualMemoryManagementSupported
            | HandleTypePosixFileDescriptorSupported => true.into(),
            GpuDirectRdmaWithCudaVmmSupported | GpuDirectRdmaSupported | DmaBufSupported => {
                model.gpudirect.into()
            }
            GpuDirectRdmaFlushWritesOptions if model.gpudirect => CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST,
            GpuDirectRdmaFlushWritesOptions => 0,
        })
    }

    fn properties(self) -> Result<DeviceProp> {
        let node = node()?;
        let mut properties = DeviceProp::new_zeroed();
        properties.name = padded(&node.model.name);
        properties.uuid = node.uuid(self.0);
        properties.total_global_mem = node.memory();
        properties.warp_size = self.attribute(DeviceAttribute::WarpSize)?;
        properties.major = self.attribute(DeviceAttribute::ComputeCapabilityMajor)?;
        properties.minor = self.attribute(DeviceAttribute::ComputeCapabilityMinor)?;
        properties.can_map_host_memory = self.attribute(DeviceAttribute::CanMapHostMemory)?;
        properties.pci_bus_id = self.attribute(DeviceAttribute::PciBusId)?;
        properties.pci_device_id = self.attribute(DeviceAttribute::PciDeviceId)?;
        properties.unified_addressing = self.attribute(DeviceAttribute::UnifiedAddressing)?;
        Ok(properties)
    }
}

api!(
    fn cuInit(flags: c_uint) -> Result {
        require(flags == 0).and_then(|()| initialize())
    }

    #[aliases(cudaDriverGetVersion)]
    fn cuDriverGetVersion(version: Out<c_int>) -> Result {
        version.set(CUDA_VERSION)
    }

    fn cudaRuntimeGetVersion(version: Out<c_int>) -> Result {
        version.set(RUNTIME_VERSION)
    }

    #[aliases(cudaGetDeviceCount)]
    fn cuDeviceGetCount(count: Out<c_int>) -> Result {
        count.set(initialized()?.len().az())
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Result {
        Device::of(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(name: Out<c_char>, capacity: c_int, device: c_int) -> Result {
        name.set_text(capacity, &Device::of(device).and(node())?.model.name)
    }

    #[aliases(cuDeviceGetUuid_v2)]
    fn cuDeviceGetUuid(uuid: Out<Uuid>, device: c_int) -> Result {
        uuid.set(node()?.uuid(Device::of(device)?.0))
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: c_int) -> Result {
        bytes.set(Device::of(device).and(node())?.memory())
    }

    #[aliases(cudaDeviceGetAttribute)]
    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, device: c_int) -> Result {
        let device = Device::of(device)?;
        require(VALID_ATTRIBUTES.contains(&attribute))?;
        value.set(DeviceAttribute::from_repr(attribute).map_or(Ok(0), |known| device.attribute(known))?)
    }

    fn cudaGetDeviceProperties_v2(properties: Out<DeviceProp>, device: c_int) -> Result {
        properties.set(Device::of(device)?.properties()?)
    }

    #[aliases(cudaDeviceGetPCIBusId)]
    fn cuDeviceGetPCIBusId(id: Out<c_char>, capacity: c_int, device: c_int) -> Result {
        id.set_text(capacity, &Device::of(device)?.address()?.to_string().to_uppercase())
    }

    #[aliases(cudaDeviceGetByPCIBusId)]
    fn cuDeviceGetByPCIBusId(device: Out<c_int>, id: In<u8>) -> Result {
        device.set(Device(node()?.find(&id.text()?).ok_or(Error::InvalidDevice)?).ordinal()?)
    }

    #[aliases(cudaDeviceCanAccessPeer)]
    fn cuDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) -> Result {
        can.set((Device::of(device)? != Device::of(peer)?).into())
    }
);
