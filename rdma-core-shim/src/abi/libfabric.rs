//! Structures and constants from libfabric's `rdma/fabric.h`, `fi_domain.h`, `fi_endpoint.h`, `fi_eq.h`,
//! `fi_rma.h` and `fi_tagged.h`.
//!
//! `FidEp` is `struct fid_ep`, `FiOpsCq` is `struct fi_ops_cq`, and so on. libfabric adds fields only at
//! the end of a structure, and each one here stops at the last field that the shim needs.

use std::ffi::{c_int, c_void};

/// The address of a function, or zero.
type Function = usize;

pub const FI_CLASS_CQ: usize = 14;
pub const FI_CLASS_CNTR: usize = 15;
/// This is a command of `fi_ops.control`.
pub const FI_ENABLE: c_int = 6;

/// Does what the macro `FI_VERSION` does.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// `rdma/providers/fi_prov.h` defines this.
#[repr(C)]
pub struct FiProvider {
    pub version: u32,
    pub fi_version: u32,
    pub context: [usize; 4],
    pub name: usize,
    pub getinfo: Function,
    pub fabric: Function,
}

/// Every object starts with this.
#[repr(C)]
pub struct Fid {
    pub fclass: usize,
    pub context: *mut c_void,
    pub ops: *mut FiOps,
}

#[repr(C)]
pub struct FidFabric {
    pub fid: Fid,
    pub ops: *mut FiOpsFabric,
}

#[repr(C)]
pub struct FidDomain {
    pub fid: Fid,
    pub ops: *mut FiOpsDomain,
}

#[repr(C)]
pub struct FidCq {
    pub fid: Fid,
    pub ops: *mut FiOpsCq,
}

#[repr(C)]
pub struct FidCntr {
    pub fid: Fid,
    pub ops: *mut FiOpsCntr,
}

#[repr(C)]
pub struct FidEp {
    pub fid: Fid,
    pub ops: *mut c_void,
    pub cm: *mut c_void,
    pub msg: *mut FiOpsMsg,
    pub rma: *mut FiOpsRma,
    pub tagged: *mut FiOpsMsg,
}

/// Like every table of operations, this starts with its size in bytes.
#[repr(C)]
pub struct FiOps {
    pub size: usize,
    pub close: Function,
    pub bind: Function,
    pub control: Function,
}

#[repr(C)]
pub struct FiOpsFabric {
    pub size: usize,
    pub domain: Function,
    pub passive_ep: Function,
    pub eq_open: Function,
    pub wait_open: Function,
    pub trywait: Function,
    pub domain2: Function,
}

#[repr(C)]
pub struct FiOpsDomain {
    pub size: usize,
    pub av_open: Function,
    pub cq_open: Function,
    pub endpoint: Function,
    pub scalable_ep: Function,
    pub cntr_open: Function,
    pub poll_open: Function,
    pub stx_ctx: Function,
    pub srx_ctx: Function,
    pub query_atomic: Function,
    pub query_collective: Function,
    pub endpoint2: Function,
}

/// `struct fi_ops_tagged` has the same layout.
#[repr(C)]
pub struct FiOpsMsg {
    pub size: usize,
    pub recv: Function,
    pub recvv: Function,
    pub recvmsg: Function,
    pub send: Function,
    pub sendv: Function,
    pub sendmsg: Function,
    pub inject: Function,
    pub senddata: Function,
    pub injectdata: Function,
}

#[repr(C)]
pub struct FiOpsRma {
    pub size: usize,
    pub read: Function,
    pub readv: Function,
    pub readmsg: Function,
    pub write: Function,
    pub writev: Function,
    pub writemsg: Function,
    pub inject: Function,
    pub writedata: Function,
    pub injectdata: Function,
}

#[repr(C)]
pub struct FiOpsCq {
    pub size: usize,
    pub read: Function,
    pub readfrom: Function,
    pub readerr: Function,
    pub sread: Function,
    pub sreadfrom: Function,
}

#[repr(C)]
pub struct FiOpsCntr {
    pub size: usize,
    pub read: Function,
    pub readerr: Function,
    pub add: Function,
    pub set: Function,
    pub wait: Function,
}
