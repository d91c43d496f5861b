//! The calls that list and describe the GPUs.

use std::ffi::{c_char, c_int, c_uint};
use std::ops::Range;

use az::Az;
use softefa_fabric::gpus::CUDA_VERSION;

use super::{In, Out, initialize};
use crate::abi::{
    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, DeviceAttribute, PROPERTIES, PropLayout, Uuid,
};
use crate::device::{Device, initialized, node};
use crate::status::{Error, Result, require};

/// A number in this range that is no [`DeviceAttribute`] is a feature that the stand-in lacks.
const VALID_ATTRIBUTES: Range<c_int> = 1..200;

impl Device {
    fn attribute(self, attribute: DeviceAttribute) -> Result<c_int> {
        use DeviceAttribute::*;
        let model = &node()?.model;
        let [major, minor] = model.compute_capability;
        Ok(match attribute {
            // No kernel runs, but a framework divides by these before it tries to launch one.
            WarpSize => 32,
            MaxThreadsPerBlock | MaxBlockDimX | MaxBlockDimY => 1024,
            MaxBlockDimZ => 64,
            MaxGridDimX => c_int::MAX,
            MaxGridDimY | MaxGridDimZ => 65_535,
            MaxSharedMemoryPerBlock => 48 << 10,
            MaxRegistersPerBlock => 64 << 10,
            MaxThreadsPerMultiprocessor => 2048,
            MultiprocessorCount => 132,
            AsyncEngineCount => 3,
            PciBusId => self.address()?.bus.into(),
            PciDeviceId => self.address()?.device.into(),
            ComputeCapabilityMajor => major.into(),
            ComputeCapabilityMinor => minor.into(),
            CanMapHostMemory
            | UnifiedAddressing
            | HostRegisterSupported
            | StreamPrioritiesSupported
            | CanUseHostPointerForRegisteredMem
            | IpcEventSupported
            | VirtualMemoryManagementSupported
            | HandleTypePosixFileDescriptorSupported => true.into(),
            GpuDirectRdmaWithCudaVmmSupported | GpuDirectRdmaSupported | DmaBufSupported => {
                model.gpudirect.into()
            }
            GpuDirectRdmaFlushWritesOptions if model.gpudirect => CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST,
            GpuDirectRdmaFlushWritesOptions => 0,
        })
    }

    /// Fills in a `cudaDeviceProp`. The fields that the stand-in does not know are zero.
    fn write_properties(self, layout: PropLayout, properties: Out<u8>) -> Result {
        let node = node()?;
        let mut bytes = vec![0; PropLayout::SIZES[layout as usize]];
        let mut put = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
        put(0, node.model.name.as_bytes());
        put(PropLayout::UUID, &node.uuid(self.0));
        put(PropLayout::TOTAL_GLOBAL_MEM, &node.memory().to_le_bytes());
        for &(attribute, _, offsets) in PROPERTIES {
            put(offsets[layout as usize], &self.attribute(attribute)?.to_le_bytes());
        }
        bytes.into_iter().enumerate().try_for_each(|(index, byte)| properties.at(index).set(byte))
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
        version.set(CUDA_VERSION)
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

    fn cudaGetDeviceProperties_v2(properties: Out<u8>, device: c_int) -> Result {
        Device::of(device)?.write_properties(PropLayout::Cuda12, properties)
    }

    /// `runtime.c` hides the first name, and calls the second.
    #[aliases(softefa_device_properties_13)]
    fn cudaGetDeviceProperties(properties: Out<u8>, device: c_int) -> Result {
        Device::of(device)?.write_properties(PropLayout::Cuda13, properties)
    }

    fn cuDeviceComputeCapability(major: Out<c_int>, minor: Out<c_int>, device: c_int) -> Result {
        let [high, low] = Device::of(device).and(node())?.model.compute_capability;
        major.set(high.into()).and(minor.set(low.into()))
    }

    /// The stand-in's driver logs nothing, and PyTorch asks for its log whenever a call has failed.
    #[aliases(cuLogsUnregisterCallback)]
    fn cuLogsRegisterCallback() -> Result {
        Ok(())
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
