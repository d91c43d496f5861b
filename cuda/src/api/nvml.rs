//! NVML: the node's GPUs, whatever `CUDA_VISIBLE_DEVICES` says. A handle is a GPU's position plus one.

use std::ffi::{c_char, c_int, c_uint};

use az::Az;
use softefa_fabric::gpus::{CUDA_VERSION, DRIVER_VERSION, Region};

use super::{In, Out, padded};
use crate::abi::*;
use crate::device::{Device, node};
use crate::memory;
use crate::pages::PageTable;
use crate::status::{Error, Result, require_or};

fn position(handle: usize) -> Result<usize> {
    let count = node()?.addresses.len();
    handle.checked_sub(1).filter(|&it| it < count).ok_or(Error::InvalidValue)
}

/// NVML works without `cuInit`, so this uses nothing that needs it.
fn memory_of(handle: usize) -> Result<NvmlMemory> {
    let used = PageTable::open()?.file.bytes_in_use(Region::Gpu(position(handle)?))?;
    let total = node()?.memory();
    Ok(NvmlMemory { total, free: total.saturating_sub(used), used })
}

fn check_link(handle: usize, link: c_uint) -> Result {
    require_or(link < position(handle).and(node())?.model.nvlinks.into(), Error::NotSupported)
}

api!(
    #[aliases(nvmlInit_v2, nvmlInitWithFlags, nvmlShutdown)]
    fn nvmlInit() -> Result {
        node().map(drop)
    }

    fn nvmlSystemGetDriverVersion(text: Out<c_char>, capacity: c_int) -> Result {
        text.set_text(capacity, DRIVER_VERSION)
    }

    #[aliases(nvmlSystemGetCudaDriverVersion_v2)]
    fn nvmlSystemGetCudaDriverVersion(version: Out<c_int>) -> Result {
        version.set(CUDA_VERSION)
    }

    #[aliases(nvmlDeviceGetCount_v2)]
    fn nvmlDeviceGetCount(count: Out<c_uint>) -> Result {
        count.set(node()?.addresses.len().az())
    }

    #[aliases(nvmlDeviceGetHandleByIndex_v2)]
    fn nvmlDeviceGetHandleByIndex(index: c_uint, handle: Out<usize>) -> Result {
        handle.set(position(index as usize + 1)? + 1)
    }

    #[aliases(nvmlDeviceGetHandleByPciBusId_v2, nvmlDeviceGetHandleByUUID)]
    fn nvmlDeviceGetHandleByPciBusId(id: In<u8>, handle: Out<usize>) -> Result {
        handle.set(node()?.find(&id.text()?).ok_or(Error::NotFound)? + 1)
    }

    #[aliases(nvmlDeviceGetMinorNumber)]
    fn nvmlDeviceGetIndex(handle: usize, index: Out<c_uint>) -> Result {
        index.set(position(handle)?.az())
    }

    fn nvmlDeviceGetName(handle: usize, name: Out<c_char>, capacity: c_int) -> Result {
        name.set_text(capacity, &position(handle).and(node())?.model.name)
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: Out<c_char>, capacity: c_int) -> Result {
        uuid.set_text(capacity, &node()?.uuid_text(position(handle)?))
    }

    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: Out<NvmlPciInfo>) -> Result {
        let node = node()?;
        let position = position(handle)?;
        let address = node.addresses[position];
        let bus_id = node.bus_id(position);
        let id = c_uint::from(node.model.pci_device_id) << 16 | PCI_VENDOR_ID_NVIDIA;
        info.set(NvmlPciInfo {
            // The legacy form has four digits for the domain, and not eight.
            bus_id_legacy: padded(&bus_id[4..]),
            domain: 0,
            bus: address.bus.into(),
            device: address.device.into(),
            pci_device_id: id,
            pci_sub_system_id: id,
            bus_id: padded(&bus_id),
        })
    }

    fn nvmlDeviceGetMemoryInfo(handle: usize, info: Out<NvmlMemory>) -> Result {
        info.set(memory_of(handle)?)
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: usize, info: Out<NvmlMemoryV2>) -> Result {
        let (NvmlMemory { total, free, used }, version) = (memory_of(handle)?, info.get()?.version);
        info.set(NvmlMemoryV2 { version, total, reserved: 0, free, used })
    }

    /// The list has this process at most, because the node's file does not say whose memory is whose.
    #[aliases(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3)]
    fn nvmlDeviceGetComputeRunningProcesses(
        handle: usize,
        count: Out<c_uint>,
        list: Out<NvmlProcessInfo>,
    ) -> Result {
        let (device, room) = (Device(position(handle)?), count.get()?);
        let used_gpu_memory = memory::with(|memory| Ok(memory.pages.bytes_on(device))).unwrap_or(0);
        count.set((used_gpu_memory > 0).into())?;
        if used_gpu_memory == 0 {
            return Ok(());
        }
        require_or(room > 0, Error::OutOfMemory)?;
        list.set(NvmlProcessInfo { pid: std::process::id(), used_gpu_memory })
    }

    fn nvmlDeviceGetFieldValues(handle: usize, count: c_uint, fields: Out<NvmlFieldValue>) -> Result {
        let links = position(handle).and(node())?.model.nvlinks;
        (0..count as usize).map(|index| fields.at(index)).try_for_each(|place| {
            let field = place.get()?;
            let is_known = field.field_id == NVML_FI_DEV_NVLINK_LINK_COUNT;
            let nvml_return = if is_known { SUCCESS } else { NvmlError::NotSupported as c_int };
            place.set(NvmlFieldValue {
                value_type: NVML_VALUE_TYPE_UNSIGNED_INT,
                nvml_return,
                value: links.into(),
                ..field
            })
        })
    }

    fn nvmlDeviceGetNvLinkState(handle: usize, link: c_uint, is_active: Out<c_int>) -> Result {
        check_link(handle, link).and_then(|()| is_active.set(1))
    }

    fn nvmlDeviceGetNvLinkRemoteDeviceType(handle: usize, link: c_uint, kind: Out<c_int>) -> Result {
        check_link(handle, link).and_then(|()| kind.set(NVML_NVLINK_DEVICE_TYPE_SWITCH))
    }

    /// Each link leads to a switch that the node's PCI tree does not have, and NCCL knows that by this
    /// address.
    #[aliases(nvmlDeviceGetNvLinkRemotePciInfo_v2)]
    fn nvmlDeviceGetNvLinkRemotePciInfo(handle: usize, link: c_uint, info: Out<NvmlPciInfo>) -> Result {
        check_link(handle, link)?;
        let [domain, bus, device, id] = [c_uint::MAX, 0xff, 0xff, PCI_VENDOR_ID_NVIDIA];
        info.set(NvmlPciInfo {
            bus_id_legacy: padded("FFFF:FF:FF.0"),
            domain,
            bus,
            device,
            pci_device_id: id,
            pci_sub_system_id: id,
            bus_id: padded("FFFFFFFF:FF:FF.0"),
        })
    }

    fn nvmlDeviceGetP2PStatus(handle: usize, peer: usize, _capability: c_int, status: Out<c_int>) -> Result {
        position(handle).and(position(peer)).and_then(|_| status.set(NVML_P2P_STATUS_OK))
    }

    /// Zeros say that the GPU is in no NVLink fabric between nodes. The structure starts with its size and
    /// version.
    fn nvmlDeviceGetGpuFabricInfoV(handle: usize, info: Out<c_uint>) -> Result {
        let size = position(handle).and(info.get())? as usize & 0xff_ffff;
        (1..size / size_of::<c_uint>()).try_for_each(|index| info.at(index).set(0))
    }

    /// Real GPUs lack these too, and libraries ask in order to find out.
    #[aliases(
        nvmlDeviceGetMigMode,
        nvmlDeviceGetNvLinkCapability,
        nvmlDeviceGetPlatformInfo,
        nvmlSystemGetConfComputeSettings,
        nvmlSystemGetConfComputeState
    )]
    fn nvmlDeviceGetGpuFabricInfo() -> Result {
        Err(Error::NotSupported)
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<c_int>, minor: Out<c_int>) -> Result {
        let [high, low] = position(handle).and(node())?.model.compute_capability;
        major.set(high.into()).and(minor.set(low.into()))
    }
);

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: c_int) -> *const c_char {
    let text = match NvmlError::from_repr(code) {
        None if code == SUCCESS => c"Success",
        Some(NvmlError::InvalidArgument) => c"Invalid Argument",
        Some(NvmlError::NotSupported) => c"Not Supported",
        Some(NvmlError::NotFound) => c"Not Found",
        Some(NvmlError::InsufficientSize) => c"Insufficient Size",
        Some(NvmlError::DriverNotLoaded) => c"Driver Not Loaded",
        Some(NvmlError::Unknown) | None => c"Unknown Error",
    };
    text.as_ptr()
}
