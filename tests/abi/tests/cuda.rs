//! The stand-in for CUDA against NVIDIA's headers.

#[allow(dead_code, reason = "the stand-in uses the rest")]
#[path = "../../../cuda/src/abi/mod.rs"]
mod abi;

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use abi::*;
use softefa_abi_tests::{Headers, fields, latest_uapi, layout};

/// The runtime's package lacks the compiler's header, from which `driver_types.h` takes only annotations.
const ANNOTATIONS: &str = "#define __device_builtin__\n#define __host__\n#define __device__\n\
    #define __align__(n) __attribute__((aligned(n)))\n#define __builtin_align__(n) __align__(n)\n";

const INCLUDES: [&str; 2] =
    ["cuda-bindings/nvidia/cuda_runtime/include", "cuda-bindings/nvidia/cu13/include"];

fn check(assert: impl FnOnce(&mut Headers)) {
    check_in(PropLayout::Cuda13, assert);
}

fn check_in(release: PropLayout, assert: impl FnOnce(&mut Headers)) {
    let compiler = tempfile::tempdir().unwrap();
    fs::create_dir(compiler.path().join("crt")).unwrap();
    fs::write(compiler.path().join("crt/host_defines.h"), ANNOTATIONS).unwrap();
    let pci_ids = latest_uapi().join("../linux/pci_ids.h");
    let mut headers = Headers::new(
        &[
            Path::new(INCLUDES[release as usize]),
            Path::new("cuda-bindings/nvidia/nvml_dev/include"),
            compiler.path(),
        ],
        &format!("#include <cuda.h>\n#include <nvml.h>\n#include <driver_types.h>\n#include {pci_ids:?}"),
    );
    assert(&mut headers);
    headers.check();
}

/// Turns `WarpSize` into `_WARP_SIZE`.
fn c_suffix(variant: impl Debug) -> String {
    let letter = |c: char| if c.is_uppercase() { format!("_{c}") } else { c.to_uppercase().to_string() };
    format!("{variant:?}").chars().map(letter).collect()
}

#[test]
fn each_status_has_the_number_of_both_its_names() {
    check(|headers| {
        for status in SUCCESS..=Error::Unknown as i32 {
            if let Some(names) = StatusNames::of(status) {
                headers.value(names.driver.to_str().unwrap(), status);
                headers.value(names.runtime.to_str().unwrap(), status);
            }
        }
    });
}

#[test]
fn attributes_have_their_numbers() {
    check(|headers| {
        for attribute in (0..1000).filter_map(DeviceAttribute::from_repr) {
            headers.value(&format!("CU_DEVICE_ATTRIBUTE{}", c_suffix(attribute)), attribute as i32);
        }
        for attribute in (0..1000).filter_map(PointerAttribute::from_repr) {
            headers.value(&format!("CU_POINTER_ATTRIBUTE{}", c_suffix(attribute)), attribute as i32);
        }
    });
}

#[test]
fn constants_have_their_values() {
    check(|headers| {
        macro_rules! same_name {
            ($($name:ident),* $(,)?) => { $(headers.value(stringify!($name), $name);)* };
        }
        same_name!(
            CU_DEVICE_INVALID,
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST,
            CU_GET_PROC_ADDRESS_SUCCESS,
            CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
            CU_MEM_ALLOCATION_TYPE_PINNED,
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            CU_MEM_LOCATION_TYPE_DEVICE,
            CU_MEM_LOCATION_TYPE_HOST,
            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
            CU_STREAM_PER_THREAD,
            CU_EVENT_DISABLE_TIMING,
            CU_EVENT_INTERPROCESS,
            CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
            CU_MEM_ACCESS_FLAGS_PROT_READ,
            CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            CU_STREAM_CAPTURE_STATUS_NONE,
            CU_STREAM_LEGACY,
            CU_STREAM_NON_BLOCKING,
            NVML_FI_DEV_NVLINK_LINK_COUNT,
            NVML_NVLINK_DEVICE_TYPE_SWITCH,
            NVML_P2P_STATUS_OK,
            NVML_VALUE_TYPE_UNSIGNED_INT,
            PCI_VENDOR_ID_NVIDIA
        );
        headers.value("cudaMemoryTypeUnregistered", MemoryType::Unregistered as i32);
        headers.value("cudaMemoryTypeHost", MemoryType::Host as i32);
        headers.value("cudaMemoryTypeDevice", MemoryType::Device as i32);
        headers.value("CU_MEMORYTYPE_HOST", MemoryType::Host as i32);
        headers.value("CU_MEMORYTYPE_DEVICE", MemoryType::Device as i32);
    });
}

#[test]
fn structures_have_their_layouts() {
    check(|headers| {
        headers.value("sizeof(CUuuid)", size_of::<Uuid>());
        headers.value("sizeof(CUipcMemHandle)", size_of::<IpcMemHandle>());
        headers.value("sizeof(cudaIpcMemHandle_t)", size_of::<IpcMemHandle>());
        layout!(headers, MemAccessDesc, "CUmemAccessDesc", [location, flags]);
        layout!(headers, NvmlMemoryV2, "nvmlMemory_v2_t", [version, total, reserved, free, used]);
        layout!(headers, NvmlProcessInfo, "nvmlProcessInfo_v1_t", [pid, used_gpu_memory = "usedGpuMemory"]);
        layout!(
            headers,
            NvmlFieldValue,
            "nvmlFieldValue_t",
            [field_id = "fieldId", value_type = "valueType", nvml_return = "nvmlReturn", value]
        );
        layout!(headers, MemLocation, "CUmemLocation", [r#type = "type", id]);
        layout!(
            headers,
            MemAllocationProp,
            "CUmemAllocationProp",
            [
                r#type = "type",
                requested_handle_types = "requestedHandleTypes",
                location,
                win32_handle_meta_data = "win32HandleMetaData",
                alloc_flags = "allocFlags"
            ]
        );
        fields!(
            headers,
            PointerAttributes,
            "struct cudaPointerAttributes",
            [r#type = "type", device, device_pointer = "devicePointer", host_pointer = "hostPointer"]
        );
    });
}

#[test]
fn each_runtime_has_its_device_properties() {
    for layout in [PropLayout::Cuda12, PropLayout::Cuda13] {
        check_in(layout, |headers| {
            headers.value("sizeof(struct cudaDeviceProp)", PropLayout::SIZES[layout as usize]);
            let own = [("uuid", PropLayout::UUID), ("totalGlobalMem", PropLayout::TOTAL_GLOBAL_MEM)];
            let repeated = PROPERTIES.iter().map(|&(_, field, offsets)| (field, offsets[layout as usize]));
            for (field, offset) in repeated.chain(own) {
                headers.value(&format!("offsetof(struct cudaDeviceProp, {field})"), offset);
            }
        });
    }
}
