//! How CUDA describes a device.

/// The values of `CUdevice_attribute` (`cuda.h`) that the stand-in knows. `cudaDeviceAttr` has the same.
#[derive(Clone, Copy, Debug, strum::FromRepr)]
#[repr(i32)]
pub enum DeviceAttribute {
    MaxThreadsPerBlock = 1,
    MaxBlockDimX = 2,
    MaxBlockDimY = 3,
    MaxBlockDimZ = 4,
    MaxGridDimX = 5,
    MaxGridDimY = 6,
    MaxGridDimZ = 7,
    MaxSharedMemoryPerBlock = 8,
    WarpSize = 10,
    MaxRegistersPerBlock = 12,
    MultiprocessorCount = 16,
    CanMapHostMemory = 19,
    PciBusId = 33,
    PciDeviceId = 34,
    MaxThreadsPerMultiprocessor = 39,
    AsyncEngineCount = 40,
    UnifiedAddressing = 41,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    StreamPrioritiesSupported = 78,
    CanUseHostPointerForRegisteredMem = 91,
    HostRegisterSupported = 99,
    VirtualMemoryManagementSupported = 102,
    HandleTypePosixFileDescriptorSupported = 103,
    GpuDirectRdmaWithCudaVmmSupported = 110,
    GpuDirectRdmaSupported = 116,
    GpuDirectRdmaFlushWritesOptions = 117,
    DmaBufSupported = 124,
    IpcEventSupported = 125,
}

/// The layouts of `cudaDeviceProp` (`driver_types.h`). That of CUDA 11 is the start of that of CUDA 12.
#[derive(Clone, Copy)]
pub enum PropLayout {
    Cuda12,
    Cuda13,
}

impl PropLayout {
    pub const SIZES: [usize; 2] = [1032, 1008];
    /// All layouts have `name` first, and `uuid` and `totalGlobalMem` at these offsets.
    pub const UUID: usize = 256;
    pub const TOTAL_GLOBAL_MEM: usize = 288;
}

/// Lists the fields of `cudaDeviceProp` that repeat an attribute, each with its offset in each layout.
pub const PROPERTIES: &[(DeviceAttribute, &str, [usize; 2])] = {
    use DeviceAttribute::*;
    &[
        (MaxThreadsPerBlock, "maxThreadsPerBlock", [320, 320]),
        (MaxBlockDimX, "maxThreadsDim[0]", [324, 324]),
        (MaxBlockDimY, "maxThreadsDim[1]", [328, 328]),
        (MaxBlockDimZ, "maxThreadsDim[2]", [332, 332]),
        (MaxGridDimX, "maxGridSize[0]", [336, 336]),
        (MaxGridDimY, "maxGridSize[1]", [340, 340]),
        (MaxGridDimZ, "maxGridSize[2]", [344, 344]),
        (MaxSharedMemoryPerBlock, "sharedMemPerBlock", [296, 296]),
        (WarpSize, "warpSize", [308, 308]),
        (MaxRegistersPerBlock, "regsPerBlock", [304, 304]),
        (MultiprocessorCount, "multiProcessorCount", [388, 384]),
        (CanMapHostMemory, "canMapHostMemory", [400, 392]),
        (PciBusId, "pciBusID", [584, 568]),
        (PciDeviceId, "pciDeviceID", [588, 572]),
        (MaxThreadsPerMultiprocessor, "maxThreadsPerMultiProcessor", [624, 604]),
        (AsyncEngineCount, "asyncEngineCount", [600, 584]),
        (UnifiedAddressing, "unifiedAddressing", [604, 588]),
        (ComputeCapabilityMajor, "major", [360, 360]),
        (ComputeCapabilityMinor, "minor", [364, 364]),
        (StreamPrioritiesSupported, "streamPrioritiesSupported", [628, 608]),
        (CanUseHostPointerForRegisteredMem, "canUseHostPointerForRegisteredMem", [684, 664]),
        (HostRegisterSupported, "hostRegisterSupported", [728, 704]),
        (GpuDirectRdmaSupported, "gpuDirectRDMASupported", [748, 724]),
        (GpuDirectRdmaFlushWritesOptions, "gpuDirectRDMAFlushWritesOptions", [752, 728]),
        (IpcEventSupported, "ipcEventSupported", [768, 744]),
    ]
};
