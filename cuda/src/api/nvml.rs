//! NVML: the node's GPUs, whatever `CUDA_VISIBLE_DEVICES` says. A handle is a GPU's position plus one.

use std::ffi::{c_char, c_int, c_uint};

use az::Az;
use softefa_fabric::gpus::{CUDA_VERSION, DRIVER_VERSION};

use super::{In, Out, padded};
use crate::abi::{NvmlError, NvmlMemory, NvmlPciInfo, PCI_VENDOR_ID_NVIDIA, SUCCESS};
use crate::device::node;
use crate::status::{Error, Result};

fn position(handle: usize) -> Result<usize> {
    let count = node()?.addresses.len();
    handle.checked_sub(1).filter(|&it| it < count).ok_or(Error::InvalidValue)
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

    /// Each process has the whole of a GPU's memory to itself.
    fn nvmlDeviceGetMemoryInfo(handle: usize, info: Out<NvmlMemory>) -> Result {
        let total = position(handle).and(node())?.memory();
        info.set(NvmlMemory { total, free: total, used: 0 })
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
        Some(NvmlError::DriverNotLoaded) => c"Driver Not Loaded",
        Some(NvmlError::Unknown) | None => c"Unknown Error",
    };
    text.as_ptr()
}
