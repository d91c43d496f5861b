//! The structures and constants of CUDA, NVML and GDRCopy. `tests/abi` holds them against NVIDIA's headers.
//!
//! A field has its C name in snake case.

mod device;
mod nvml;
mod status;

use std::ffi::{c_int, c_uint};

pub use self::device::*;
pub use self::nvml::*;
pub use self::status::*;

/// The values of `CUpointer_attribute` (`cuda.h`) that the stand-in knows.
#[derive(Clone, Copy, Debug, strum::FromRepr)]
#[repr(i32)]
pub enum PointerAttribute {
    Context = 1,
    MemoryType = 2,
    DevicePointer = 3,
    HostPointer = 4,
    SyncMemops = 6,
    BufferId = 7,
    IsManaged = 8,
    DeviceOrdinal = 9,
    IsLegacyCudaIpcCapable = 10,
    RangeStartAddr = 11,
    RangeSize = 12,
    Mapped = 13,
    AllowedHandleTypes = 14,
    IsGpuDirectRdmaCapable = 15,
    AccessFlags = 16,
    MempoolHandle = 17,
    MappingSize = 18,
    MappingBaseAddr = 19,
    MemoryBlockId = 20,
}

/// This is `cudaMemoryType` (`driver_types.h`). `CUmemorytype` numbers the host and the device alike.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum MemoryType {
    Unregistered = 0,
    Host = 1,
    Device = 2,
}

// These have their names in `cuda.h`.
pub const CU_DEVICE_INVALID: c_int = -2;
pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_EVENT_INTERPROCESS: c_uint = 4;
pub const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST: c_int = 1;
pub const CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM: u64 = 2;
pub const CU_GET_PROC_ADDRESS_SUCCESS: c_int = 0;
pub const CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND: c_int = 1;
pub const CU_MEM_ACCESS_FLAGS_PROT_READ: c_int = 1;
pub const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3;
pub const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_HOST: c_int = 2;
pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
pub const CU_STREAM_CAPTURE_STATUS_NONE: c_int = 0;
pub const CU_STREAM_LEGACY: usize = 1;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_PER_THREAD: usize = 2;

/// This has its name in `linux/pci_ids.h`.
pub const PCI_VENDOR_ID_NVIDIA: c_uint = 0x10de;

/// This is `CUuuid` (`cuda.h`).
pub type Uuid = [u8; 16];

/// This is `CUmemLocation` (`cuda.h`).
#[derive(Default)]
#[repr(C)]
pub struct MemLocation {
    pub r#type: c_int,
    pub id: c_int,
}

/// This is `CUmemAllocationProp` (`cuda.h`).
#[derive(Default)]
#[repr(C)]
pub struct MemAllocationProp {
    pub r#type: c_int,
    pub requested_handle_types: c_int,
    pub location: MemLocation,
    pub win32_handle_meta_data: u64,
    pub alloc_flags: AllocFlags,
}

/// This is the type of `CUmemAllocationProp::allocFlags`.
#[derive(Default)]
#[repr(C)]
pub struct AllocFlags {
    pub compression_type: u8,
    pub gpu_direct_rdma_capable: u8,
    pub rest: [u8; 6],
}

/// This is `CUmemAccessDesc` (`cuda.h`).
#[repr(C)]
pub struct MemAccessDesc {
    pub location: MemLocation,
    pub flags: c_int,
}

/// This is `CUipcMemHandle` (`cuda.h`), which is opaque. Ours tells another process where the pages are.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct IpcMemHandle {
    /// The UUID of its first GPU identifies the node, because a handle is valid on no other.
    pub node: Uuid,

    /// The pages are here in the node's file of GPU memory.
    pub offset: u64,
    pub length: u64,
    pub reserved: [u64; 4],
}

/// This is `cudaPointerAttributes` (`driver_types.h`), without the fields that CUDA 13 appends.
#[repr(C)]
pub struct PointerAttributes {
    pub r#type: MemoryType,
    pub device: c_int,
    pub device_pointer: u64,
    pub host_pointer: u64,
}

/// This is `gdr_info_v2_t` (`gdrapi.h`).
#[repr(C)]
pub struct GdrInfo {
    pub va: u64,
    pub mapped_size: u64,
    pub page_size: u32,
    pub tm_cycles: u64,
    pub cycles_per_ms: u32,
    /// This holds the bits `mapped` and `wc_mapping`.
    pub flags: u32,
    pub mapping_type: c_int,
}

/// This has its name in `gdrapi.h`.
pub const GDR_MAPPING_TYPE_WC: c_int = 1;
