//! The values that the attributes of the uverbs ioctl hold, from `rdma/ib_user_ioctl_verbs.h`.

use super::ib_user_verbs::ib_uverbs_query_port_resp;

super::constants! {
    // enum ib_uverbs_core_support
    pub const IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS: u64 = 1 << 0;

    // enum ib_uverbs_access_flags
    pub const IB_UVERBS_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
    pub const IB_UVERBS_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    pub const IB_UVERBS_ACCESS_REMOTE_READ: u32 = 1 << 2;
    pub const IB_UVERBS_ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    pub const IB_UVERBS_ACCESS_ON_DEMAND: u32 = 1 << 6;
    pub const IB_UVERBS_ACCESS_FLUSH_PERSISTENT: u32 = 1 << 9;
    pub const IB_UVERBS_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    pub const IB_UVERBS_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff0_0000;

    // enum ib_uverbs_qp_type
    pub const IB_UVERBS_QPT_RC: u8 = 2;
    pub const IB_UVERBS_QPT_UC: u8 = 3;
    pub const IB_UVERBS_QPT_UD: u8 = 4;
    pub const IB_UVERBS_QPT_RAW_PACKET: u8 = 8;
    pub const IB_UVERBS_QPT_XRC_INI: u8 = 9;
    pub const IB_UVERBS_QPT_XRC_TGT: u8 = 10;
    pub const IB_UVERBS_QPT_DRIVER: u8 = 0xff;

    // enum ib_uverbs_qp_create_flags
    pub const IB_UVERBS_QP_CREATE_SQ_SIG_ALL: u64 = 1 << 12;

    // enum rdma_driver_id
    pub const RDMA_DRIVER_EFA: u32 = 17;

    // enum ib_uverbs_buffer_type
    pub const IB_UVERBS_BUFFER_TYPE_DMABUF: u32 = 0;
    pub const IB_UVERBS_BUFFER_TYPE_VA: u32 = 1;

    // enum ib_uverbs_comp_cntr_entry
    pub const IB_UVERBS_COMP_CNTR_ENTRY_COMP: u64 = 0;
    pub const IB_UVERBS_COMP_CNTR_ENTRY_ERR: u64 = 1;

    // enum ib_uverbs_comp_cntr_modify_op
    pub const IB_UVERBS_COMP_CNTR_MODIFY_OP_SET: u64 = 0;
    pub const IB_UVERBS_COMP_CNTR_MODIFY_OP_INC: u64 = 1;

    // enum ib_uverbs_qp_attach_comp_cntr_op
    pub const IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_SEND: u32 = 1 << 0;
    pub const IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_RECV: u32 = 1 << 1;
    pub const IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_RDMA_READ: u32 = 1 << 2;
    pub const IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ: u32 = 1 << 3;
    pub const IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE: u32 = 1 << 4;
    pub const IB_UVERBS_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE: u32 = 1 << 5;
}

super::structures! {
    pub struct ib_uverbs_query_port_resp_ex {
        pub legacy_resp: ib_uverbs_query_port_resp,
        pub port_cap_flags2: u16,
        pub reserved: [u8; 2],
        pub active_speed_ex: u32,
    }

    pub struct ib_uverbs_qp_cap {
        pub max_send_wr: u32,
        pub max_recv_wr: u32,
        pub max_send_sge: u32,
        pub max_recv_sge: u32,
        pub max_inline_data: u32,
    }

    pub struct ib_uverbs_gid_entry {
        pub gid: [u8; 16],
        pub gid_index: u32,
        pub port_num: u32,
        pub gid_type: u32,
        pub netdev_ifindex: u32,
    }

    pub struct ib_uverbs_buffer_desc {
        pub r#type: u32,
        pub fd: i32,
        pub flags: u32,
        pub optional_flags: u32,
        pub addr: u64,
        pub length: u64,
    }
}
