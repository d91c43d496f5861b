//! The structures and constants of CUDA and NVML. `tests/abi` holds them against NVIDIA's headers.
//!
//! A field has its C name in snake case.

use std::ffi::{CStr, c_int, c_uint};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// This is `CUDA_SUCCESS`, `cudaSuccess` and `NVML_SUCCESS`.
pub const SUCCESS: c_int = 0;

/// A failure, which `CUresult` (`cuda.h`) and `cudaError_t` (`driver_types.h`) number alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(i32)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidHandle = 400,
    NotFound = 500,
    PeerAlreadyEnabled = 704,
    PeerNotEnabled = 705,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    NotSupported = 801,
    Unknown = 999,
}

/// How NVIDIA's libraries name and describe a status.
pub struct StatusNames {
    pub driver: &'static CStr,
    pub runtime: &'static CStr,
    pub description: &'static CStr,
}

impl StatusNames {
    pub fn of(status: c_int) -> Option<Self> {
        let names = |driver, runtime, description| Self { driver, runtime, description };
        if status == SUCCESS {
            return Some(names(c"CUDA_SUCCESS", c"cudaSuccess", c"no error"));
        }
        Some(match Error::from_repr(status)? {
            Error::InvalidValue => {
                names(c"CUDA_ERROR_INVALID_VALUE", c"cudaErrorInvalidValue", c"invalid argument")
            }
            Error::OutOfMemory => {
                names(c"CUDA_ERROR_OUT_OF_MEMORY", c"cudaErrorMemoryAllocation", c"out of memory")
            }
            Error::NotInitialized => {
                names(c"CUDA_ERROR_NOT_INITIALIZED", c"cudaErrorInitializationError", c"initialization error")
            }
            Error::NoDevice => {
                names(c"CUDA_ERROR_NO_DEVICE", c"cudaErrorNoDevice", c"no CUDA-capable device is detected")
            }
            Error::InvalidDevice => {
                names(c"CUDA_ERROR_INVALID_DEVICE", c"cudaErrorInvalidDevice", c"invalid device ordinal")
            }
            Error::InvalidContext => names(
                c"CUDA_ERROR_INVALID_CONTEXT",
                c"cudaErrorDeviceUninitialized",
                c"invalid device context",
            ),
            Error::InvalidHandle => names(
                c"CUDA_ERROR_INVALID_HANDLE",
                c"cudaErrorInvalidResourceHandle",
                c"invalid resource handle",
            ),
            Error::NotFound => {
                names(c"CUDA_ERROR_NOT_FOUND", c"cudaErrorSymbolNotFound", c"named symbol not found")
            }
            Error::PeerAlreadyEnabled => names(
                c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED",
                c"cudaErrorPeerAccessAlreadyEnabled",
                c"peer access is already enabled",
            ),
            Error::PeerNotEnabled => names(
                c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED",
                c"cudaErrorPeerAccessNotEnabled",
                c"peer access has not been enabled",
            ),
            Error::AlreadyRegistered => names(
                c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
                c"cudaErrorHostMemoryAlreadyRegistered",
                c"the memory is already registered",
            ),
            Error::NotRegistered => names(
                c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
                c"cudaErrorHostMemoryNotRegistered",
                c"the memory is not registered",
            ),
            Error::NotSupported => {
                names(c"CUDA_ERROR_NOT_SUPPORTED", c"cudaErrorNotSupported", c"operation not supported")
            }
            Error::Unknown => names(c"CUDA_ERROR_UNKNOWN", c"cudaErrorUnknown", c"unknown error"),
        })
    }
}

/// The `NVML_ERROR_*` values of `nvmlReturn_t` (`nvml.h`).
#[derive(Clone, Copy, strum::FromRepr)]
#[repr(i32)]
pub enum NvmlError {
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    DriverNotLoaded = 9,
    Unknown = 999,
}

/// The values of `CUdevice_attribute` (`cuda.h`) that the stand-in knows. `cudaDeviceAttr` has the same.
#[derive(Clone, Copy, Debug, strum::FromRepr)]
#[repr(i32)]
pub enum DeviceAttribute {
    WarpSize = 10,
    CanMapHostMemory = 19,
    PciBusId = 33,
    PciDeviceId = 34,
    UnifiedAddressing = 41,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    HostRegisterSupported = 99,
    VirtualMemoryManagementSupported = 102,
    HandleTypePosixFileDescriptorSupported = 103,
    GpuDirectRdmaWithCudaVmmSupported = 110,
    GpuDirectRdmaSupported = 116,
    GpuDirectRdmaFlushWritesOptions = 117,
    DmaBufSupported = 124,
}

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
    IsGpuDirectRdmaCapable = 15,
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
pub const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST: c_int = 1;
pub const CU_GET_PROC_ADDRESS_SUCCESS: c_int = 0;
pub const CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND: c_int = 1;
pub const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_HOST: c_int = 2;
pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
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
    pub alloc_flags: [u8; 8],
}

/// This is `CUipcMemHandle` (`cuda.h`), which is opaque. Ours tells another process where the pages are.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IpcMemHandle {
    /// The UUID of its first GPU identifies the node, because a handle is valid on no other.
    pub node: Uuid,
    pub pid: u32,
    pub fd: c_int,
    pub inode: u64,
    pub offset: u64,
    pub pages_length: u64,
    pub length: u64,
    /// This is the GPU's position on the node, or `u64::MAX` for host memory.
    pub device: u64,
}

/// This is `cudaPointerAttributes` (`driver_types.h`), without the fields that CUDA 13 appends.
#[repr(C)]
pub struct PointerAttributes {
    pub r#type: MemoryType,
    pub device: c_int,
    pub device_pointer: u64,
    pub host_pointer: u64,
}

/// This is the `cudaDeviceProp` of CUDA 12 (`driver_types.h`). The unnamed fields stay zero.
#[derive(FromBytes)]
#[repr(C)]
pub struct DeviceProp {
    pub name: [u8; 256],
    pub uuid: Uuid,
    _gap0: [u8; 16],
    pub total_global_mem: u64,
    _gap1: [u8; 12],
    pub warp_size: c_int,
    _gap2: [u8; 48],
    pub major: c_int,
    pub minor: c_int,
    _gap3: [u8; 32],
    pub can_map_host_memory: c_int,
    _gap4: [u8; 180],
    pub pci_bus_id: c_int,
    pub pci_device_id: c_int,
    _gap5: [u8; 12],
    pub unified_addressing: c_int,
    _gap6: [u8; 424],
}

/// This is `nvmlPciInfo_t` (`nvml.h`).
#[repr(C)]
pub struct NvmlPciInfo {
    pub bus_id_legacy: [u8; 16],
    pub domain: c_uint,
    pub bus: c_uint,
    pub device: c_uint,
    pub pci_device_id: c_uint,
    pub pci_sub_system_id: c_uint,
    pub bus_id: [u8; 32],
}

/// This is `nvmlMemory_t` (`nvml.h`).
#[repr(C)]
pub struct NvmlMemory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}
