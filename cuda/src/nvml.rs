//! NVML: the node's GPUs, whatever `CUDA_VISIBLE_DEVICES` says. A handle is a position plus one.

use std::ffi::{c_char, c_int, c_uint};

use softefa_fabric::gpus::{CUDA_VERSION, DRIVER_VERSION};

use crate::api::{In, Out};
use crate::device::node;
use crate::status::{Error, Result};

fn position(handle: usize) -> Result<usize> {
    let count = node()?.addresses.len();
    handle.checked_sub(1).filter(|&it| it < count).ok_or(Error::InvalidValue)
}

#[repr(C)]
struct PciInfo {
    short_id: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    ids: [c_uint; 2],
    long_id: [u8; 32],
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

api! {
    fn [nvmlInit, nvmlInit_v2, nvmlInitWithFlags, nvmlShutdown]() {
        node().map(drop)
    }
    fn [nvmlSystemGetDriverVersion](text: Out<c_char>, room: c_int) {
        text.set_text(room, DRIVER_VERSION)
    }
    fn [nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2](version: Out<c_int>) {
        version.set(CUDA_VERSION)
    }
    fn [nvmlDeviceGetCount, nvmlDeviceGetCount_v2](count: Out<c_uint>) {
        count.set(node()?.addresses.len() as c_uint)
    }
    fn [nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2](index: c_uint, handle: Out<usize>) {
        handle.set(position(index as usize + 1)? + 1)
    }
    fn [nvmlDeviceGetHandleByPciBusId, nvmlDeviceGetHandleByPciBusId_v2, nvmlDeviceGetHandleByUUID](id: In<u8>, handle: Out<usize>) {
        handle.set(node()?.find(&id.text()?).ok_or(Error::NotFound)? + 1)
    }
    fn [nvmlDeviceGetIndex, nvmlDeviceGetMinorNumber](handle: usize, index: Out<c_uint>) {
        index.set(position(handle)? as c_uint)
    }
    fn [nvmlDeviceGetName](handle: usize, name: Out<c_char>, room: c_int) {
        name.set_text(room, &position(handle).and(node())?.model.name)
    }
    fn [nvmlDeviceGetUUID](handle: usize, uuid: Out<c_char>, room: c_int) {
        uuid.set_text(room, &node()?.uuid_text(position(handle)?))
    }
    fn [nvmlDeviceGetPciInfo_v3](handle: usize, info: Out<PciInfo>) {
        let (node, position) = (node()?, position(handle)?);
        let (address, id) = (node.addresses[position], node.bus_id(position));
        let ids = [c_uint::from(node.model.pci_device_id) << 16 | 0x10de; 2];
        info.set(PciInfo { short_id: padded(&id[4..]), domain: 0, bus: address.bus.into(), device: address.device.into(), ids, long_id: padded(&id) })
    }
    // Total, free and used. Each process has the whole of a GPU's memory to itself.
    fn [nvmlDeviceGetMemoryInfo](handle: usize, info: Out<[u64; 3]>) {
        let total = position(handle).and(node())?.memory();
        info.set([total, total, 0])
    }
    fn [nvmlDeviceGetCudaComputeCapability](handle: usize, major: Out<c_int>, minor: Out<c_int>) {
        let [high, low] = position(handle).and(node())?.model.compute_capability;
        major.set(high.into()).and(minor.set(low.into()))
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: c_int) -> *const c_char {
    let text = match code {
        0 => c"Success",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        6 => c"Not Found",
        9 => c"Driver Not Loaded",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
