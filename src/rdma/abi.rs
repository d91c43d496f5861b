//! What the command passes to libibverbs and libefa, from `infiniband/verbs.h` and `infiniband/efadv.h`.
//!
//! Everything has its upstream name. A field that starts with `_` covers members that we do not use. The
//! structures that the libraries allocate end after the last member that we read.
#![allow(non_camel_case_types, reason = "the names are upstream's")]

use std::ffi::{c_char, c_int};

use zerocopy::FromZeros;

/// The address of an object or a buffer. It is an integer, so that every structure can start as zeros.
pub type Pointer = usize;

pub const IBV_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
pub const IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub const IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
pub const IBV_QPT_UD: u32 = 4;
pub const IBV_QPT_DRIVER: u32 = 0xff;
pub const IBV_QP_INIT_ATTR_PD: u32 = 1 << 0;
pub const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
pub const IBV_QP_EX_WITH_RDMA_WRITE: u64 = 1 << 0;
pub const IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u64 = 1 << 1;
pub const IBV_QP_EX_WITH_SEND: u64 = 1 << 2;
pub const IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << 4;
pub const IBV_QP_STATE: c_int = 1 << 0;
pub const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub const IBV_QP_PORT: c_int = 1 << 5;
pub const IBV_QP_QKEY: c_int = 1 << 6;
pub const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub const IBV_SEND_SIGNALED: u32 = 1 << 1;
pub const IBV_WR_RDMA_WRITE: u32 = 0;
pub const IBV_WR_SEND: u32 = 2;
pub const IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS: u32 = 1 << 0;
pub const IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES: c_int = 1 << 1;
pub const IBV_QP_ATTACH_COMP_CNTR_OP_SEND: u32 = 1 << 0;
pub const IBV_QP_ATTACH_COMP_CNTR_OP_RECV: u32 = 1 << 1;
pub const IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE: u32 = 1 << 5;

pub const EFADV_DEVICE_ATTR_CAPS_RDMA_READ: u32 = 1 << 0;
pub const EFADV_DEVICE_ATTR_CAPS_RNR_RETRY: u32 = 1 << 1;
pub const EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE: u32 = 1 << 3;
pub const EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV: u32 = 1 << 4;
pub const EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF: u32 = 1 << 5;
pub const EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV: u16 = 1 << 0;
pub const EFADV_QP_FLAGS_INLINE_WRITE: u16 = 1 << 1;
pub const EFADV_WQ_CAPS_64_BIT_REQ_ID: u16 = 1 << 0;
pub const EFADV_WC_EX_WITH_IS_UNSOLICITED: u64 = 1 << 1;

/// In a `struct verbs_context`, `create_qp_ex` lies this many bytes before `context`.
pub const CREATE_QP_EX_BEFORE_CONTEXT: usize = 56;

/// This is `FI_VERSION` in libfabric's `rdma/fabric.h`.
pub const fn fi_version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Copy, FromZeros)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }
    )*};
}

structures! {
    ibv_device {
        _head: [u8; 408],
        ibdev_path: [c_char; 256],
    }
    ibv_context {
        _head: [Pointer; 12],
        poll_cq: Option<unsafe extern "C" fn(Pointer, c_int, &mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(Pointer, c_int) -> c_int>,
        _middle: [Pointer; 13],
        post_recv: Option<unsafe extern "C" fn(Pointer, &ibv_recv_wr, &mut Pointer) -> c_int>,
    }
    ibv_device_attr {
        _fw_ver: [u8; 64],
        node_guid: u64,
        _sys_image_guid: u64,
        max_mr_size: u64,
        _page_size_cap_and_vendor_id: [u32; 3],
        vendor_part_id: u32,
        _hw_ver: u32,
        max_qp: u32,
        _limits_of_qps: [u32; 4],
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        _limits_of_others: [u32; 14],
        max_ah: u32,
        _tail: [u32; 7],
    }
    ibv_port_attr {
        _head: [u32; 5],
        max_msg_sz: u32,
        _tail: [u32; 8],
    }
    ibv_comp_channel {
        _context: Pointer,
        fd: c_int,
    }
    ibv_cq_init_attr_ex {
        cqe: u32,
        _cq_context: Pointer,
        channel: Pointer,
        _tail: [u64; 4],
    }
    ibv_mr {
        _head: [u32; 9],
        lkey: u32,
        rkey: u32,
    }
    ibv_ah_attr {
        dgid: [u8; 16],
        _middle: [u8; 13],
        is_global: u8,
        port_num: u8,
        _align: [u64; 0],
    }
    ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    ibv_qp_init_attr_ex {
        _qp_context: Pointer,
        send_cq: Pointer,
        recv_cq: Pointer,
        _srq: Pointer,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: Pointer,
        _middle: [u64; 7],
        send_ops_flags: u64,
    }
    ibv_qp_attr {
        qp_state: u32,
        _states: [u32; 3],
        qkey: u32,
        _middle: [u8; 109],
        port_num: u8,
        _timeout_and_retry_cnt: [u8; 2],
        rnr_retry: u8,
        _tail: [u8; 11],
    }
    ibv_qp_ex {
        _head: [u32; 13],
        qp_num: u32,
        _mutex: [u8; size_of::<libc::pthread_mutex_t>()],
        _middle: [u64; 9],
        wr_id: u64,
        wr_flags: u32,
        _atomics_and_windows: [Pointer; 4],
        wr_rdma_read: Option<unsafe extern "C" fn(Pointer, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(Pointer, u32, u64)>,
        wr_rdma_write_imm: Option<unsafe extern "C" fn(Pointer, u32, u64, u32)>,
        wr_send: Option<unsafe extern "C" fn(Pointer)>,
        _other_sends: [Pointer; 3],
        wr_set_ud_addr: Option<unsafe extern "C" fn(Pointer, Pointer, u32, u32)>,
        _xrc_and_inline: [Pointer; 3],
        wr_set_sge: Option<unsafe extern "C" fn(Pointer, u32, u64, u32)>,
        _wr_set_sge_list: Pointer,
        wr_start: Option<unsafe extern "C" fn(Pointer)>,
        wr_complete: Option<unsafe extern "C" fn(Pointer) -> c_int>,
    }
    ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    ibv_recv_wr {
        _wr_id_and_next: [u64; 2],
        sg_list: Pointer,
        num_sge: c_int,
    }
    ibv_wc {
        wr_id: u64,
        status: u32,
        _opcode: u32,
        vendor_err: u32,
        _middle: [u8; 22],
        slid: u16,
        _tail: [u8; 4],
    }
    ibv_comp_cntr_caps {
        max_value: u64,
        max_counters: u32,
        _supported_qp_attach_ops: u32,
    }
    ibv_comp_cntr_init_attr {
        _all: [u32; 3],
    }
    ibv_qp_attach_comp_cntr_attr {
        _comp_mask: u32,
        op_mask: u32,
    }
    efadv_device_attr {
        _comp_mask: u64,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        inline_buf_size: u16,
        inline_buf_size_ex: u16,
        device_caps: u32,
        max_rdma_size: u32,
    }
    efadv_ah_attr {
        _comp_mask: u64,
        ahn: u16,
    }
    efadv_cq_init_attr {
        _comp_mask: u64,
        wc_flags: u64,
    }
    efadv_qp_init_attr {
        _comp_mask: u64,
        _driver_qp_type: u32,
        flags: u16,
        sl: u8,
        _reserved: u8,
    }
    efadv_wq_attr {
        _comp_mask: u64,
        buffer: Pointer,
        entry_size: u32,
        num_entries: u32,
        doorbell: Pointer,
        max_batch: u32,
        caps: u16,
    }
    efadv_cq_attr {
        _comp_mask: u64,
        buffer: Pointer,
        _tail: [u64; 2],
    }
}
