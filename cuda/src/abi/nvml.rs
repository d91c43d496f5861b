//! The structures and constants of `nvml.h`.

use std::ffi::{c_int, c_uint};

/// The `NVML_ERROR_*` values of `nvmlReturn_t` (`nvml.h`).
#[derive(Clone, Copy, strum::FromRepr)]
#[repr(i32)]
pub enum NvmlError {
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Unknown = 999,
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

/// This is `nvmlMemory_v2_t`.
#[repr(C)]
pub struct NvmlMemoryV2 {
    pub version: c_uint,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

/// This is `nvmlFieldValue_t`, whose value is a union.
#[repr(C)]
pub struct NvmlFieldValue {
    pub field_id: c_uint,
    pub scope_id: c_uint,
    pub timestamp: i64,
    pub latency_usec: i64,
    pub value_type: c_int,
    pub nvml_return: c_int,
    pub value: u64,
}

/// This is `nvmlProcessInfo_v1_t`, with which its later versions start.
#[repr(C)]
pub struct NvmlProcessInfo {
    pub pid: c_uint,
    pub used_gpu_memory: u64,
}

pub const NVML_FI_DEV_NVLINK_LINK_COUNT: c_uint = 91;
pub const NVML_NVLINK_DEVICE_TYPE_SWITCH: c_int = 2;
pub const NVML_P2P_STATUS_OK: c_int = 0;
pub const NVML_VALUE_TYPE_UNSIGNED_INT: c_int = 1;
