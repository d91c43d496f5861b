//! What the trials need of libefa's `infiniband/efadv.h` and libfabric's `rdma/fabric.h`.

pub const EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE: u32 = 1 << 3;
pub const EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV: u32 = 1 << 4;

/// This is `struct efadv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub struct EfadvDeviceAttr {
    pub comp_mask: u64,
    pub max_sq_wr: u32,
    pub max_rq_wr: u32,
    pub max_sq_sge: u16,
    pub max_rq_sge: u16,
    pub inline_buf_size: u16,
    pub inline_buf_size_ex: u16,
    pub device_caps: u32,
    pub max_rdma_size: u32,
}

/// This is `FI_VERSION`.
pub const fn fi_version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
