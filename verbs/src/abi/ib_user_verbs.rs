//! The commands of the older `write` interface, from `rdma/ib_user_verbs.h`.

super::constants! {
    // enum ib_uverbs_write_cmds
    pub const IB_USER_VERBS_CMD_GET_CONTEXT: u64 = 0;
    pub const IB_USER_VERBS_CMD_QUERY_DEVICE: u64 = 1;
    pub const IB_USER_VERBS_CMD_QUERY_PORT: u64 = 2;
    pub const IB_USER_VERBS_CMD_ALLOC_PD: u64 = 3;
    pub const IB_USER_VERBS_CMD_CREATE_AH: u64 = 5;
    pub const IB_USER_VERBS_CMD_REG_MR: u64 = 9;
    pub const IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: u64 = 17;
    pub const IB_USER_VERBS_CMD_QUERY_QP: u64 = 25;
    pub const IB_USER_VERBS_CMD_MODIFY_QP: u64 = 26;

    pub const IB_USER_VERBS_EX_CMD_QUERY_DEVICE: u64 = 1;
    pub const IB_USER_VERBS_CMD_COMMAND_MASK: u64 = 0xff;
    pub const IB_USER_VERBS_CMD_FLAG_EXTENDED: u64 = 0x8000_0000;

    // enum ib_uverbs_ex_create_cq_flags
    pub const IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION: u64 = 1 << 0;
    pub const IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN: u64 = 1 << 1;
}

super::structures! {
    pub struct ib_uverbs_cq_moderation_caps {
        pub max_cq_moderation_count: u16,
        pub max_cq_moderation_period: u16,
        pub reserved: u32,
    }

    pub struct ib_uverbs_get_context {
        pub response: u64,
    }

    pub struct ib_uverbs_get_context_resp {
        pub async_fd: u32,
        pub num_comp_vectors: u32,
    }

    pub struct ib_uverbs_query_device {
        pub response: u64,
    }

    pub struct ib_uverbs_query_device_resp {
        pub fw_ver: u64,
        pub node_guid: u64,
        pub sys_image_guid: u64,
        pub max_mr_size: u64,
        pub page_size_cap: u64,
        pub vendor_id: u32,
        pub vendor_part_id: u32,
        pub hw_ver: u32,
        pub max_qp: u32,
        pub max_qp_wr: u32,
        pub device_cap_flags: u32,
        pub max_sge: u32,
        pub max_sge_rd: u32,
        pub max_cq: u32,
        pub max_cqe: u32,
        pub max_mr: u32,
        pub max_pd: u32,
        pub max_qp_rd_atom: u32,
        pub max_ee_rd_atom: u32,
        pub max_res_rd_atom: u32,
        pub max_qp_init_rd_atom: u32,
        pub max_ee_init_rd_atom: u32,
        pub atomic_cap: u32,
        pub max_ee: u32,
        pub max_rdd: u32,
        pub max_mw: u32,
        pub max_raw_ipv6_qp: u32,
        pub max_raw_ethy_qp: u32,
        pub max_mcast_grp: u32,
        pub max_mcast_qp_attach: u32,
        pub max_total_mcast_qp_attach: u32,
        pub max_ah: u32,
        pub max_fmr: u32,
        pub max_map_per_fmr: u32,
        pub max_srq: u32,
        pub max_srq_wr: u32,
        pub max_srq_sge: u32,
        pub max_pkeys: u16,
        pub local_ca_ack_delay: u8,
        pub phys_port_cnt: u8,
        pub reserved: [u8; 4],
    }

    pub struct ib_uverbs_ex_query_device {
        pub comp_mask: u32,
        pub reserved: u32,
    }

    pub struct ib_uverbs_odp_caps {
        pub general_caps: u64,
        pub per_transport_caps: [u32; 3],
        pub reserved: u32,
    }

    pub struct ib_uverbs_rss_caps {
        pub supported_qpts: u32,
        pub max_rwq_indirection_tables: u32,
        pub max_rwq_indirection_table_size: u32,
        pub reserved: u32,
    }

    pub struct ib_uverbs_tm_caps {
        pub max_rndv_hdr_size: u32,
        pub max_num_tags: u32,
        pub flags: u32,
        pub max_ops: u32,
        pub max_sge: u32,
        pub reserved: u32,
    }

    pub struct ib_uverbs_ex_query_device_resp {
        pub base: ib_uverbs_query_device_resp,
        pub comp_mask: u32,
        pub response_length: u32,
        pub odp_caps: ib_uverbs_odp_caps,
        pub timestamp_mask: u64,
        pub hca_core_clock: u64,
        pub device_cap_flags_ex: u64,
        pub rss_caps: ib_uverbs_rss_caps,
        pub max_wq_type_rq: u32,
        pub raw_packet_caps: u32,
        pub tm_caps: ib_uverbs_tm_caps,
        pub cq_moderation_caps: ib_uverbs_cq_moderation_caps,
        pub max_dm_size: u64,
        pub xrc_odp_caps: u32,
        pub reserved: u32,
    }

    pub struct ib_uverbs_query_port {
        pub response: u64,
        pub port_num: u8,
        pub reserved: [u8; 7],
    }

    pub struct ib_uverbs_query_port_resp {
        pub port_cap_flags: u32,
        pub max_msg_sz: u32,
        pub bad_pkey_cntr: u32,
        pub qkey_viol_cntr: u32,
        pub gid_tbl_len: u32,
        pub pkey_tbl_len: u16,
        pub lid: u16,
        pub sm_lid: u16,
        pub state: u8,
        pub max_mtu: u8,
        pub active_mtu: u8,
        pub lmc: u8,
        pub max_vl_num: u8,
        pub sm_sl: u8,
        pub subnet_timeout: u8,
        pub init_type_reply: u8,
        pub active_width: u8,
        pub active_speed: u8,
        pub phys_state: u8,
        pub link_layer: u8,
        pub flags: u8,
        pub reserved: u8,
    }

    pub struct ib_uverbs_alloc_pd {
        pub response: u64,
    }

    pub struct ib_uverbs_alloc_pd_resp {
        pub pd_handle: u32,
    }

    pub struct ib_uverbs_reg_mr {
        pub response: u64,
        pub start: u64,
        pub length: u64,
        pub hca_va: u64,
        pub pd_handle: u32,
        pub access_flags: u32,
    }

    pub struct ib_uverbs_reg_mr_resp {
        pub mr_handle: u32,
        pub lkey: u32,
        pub rkey: u32,
    }

    pub struct ib_uverbs_create_comp_channel {
        pub response: u64,
    }

    pub struct ib_uverbs_create_comp_channel_resp {
        pub fd: u32,
    }

    pub struct ib_uverbs_destroy_cq_resp {
        pub comp_events_reported: u32,
        pub async_events_reported: u32,
    }

    pub struct ib_uverbs_global_route {
        pub dgid: [u8; 16],
        pub flow_label: u32,
        pub sgid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
        pub reserved: u8,
    }

    pub struct ib_uverbs_ah_attr {
        pub grh: ib_uverbs_global_route,
        pub dlid: u16,
        pub sl: u8,
        pub src_path_bits: u8,
        pub static_rate: u8,
        pub is_global: u8,
        pub port_num: u8,
        pub reserved: u8,
    }

    pub struct ib_uverbs_qp_dest {
        pub dgid: [u8; 16],
        pub flow_label: u32,
        pub dlid: u16,
        pub reserved: u16,
        pub sgid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
        pub sl: u8,
        pub src_path_bits: u8,
        pub static_rate: u8,
        pub is_global: u8,
        pub port_num: u8,
    }

    pub struct ib_uverbs_query_qp {
        pub response: u64,
        pub qp_handle: u32,
        pub attr_mask: u32,
    }

    pub struct ib_uverbs_query_qp_resp {
        pub dest: ib_uverbs_qp_dest,
        pub alt_dest: ib_uverbs_qp_dest,
        pub max_send_wr: u32,
        pub max_recv_wr: u32,
        pub max_send_sge: u32,
        pub max_recv_sge: u32,
        pub max_inline_data: u32,
        pub qkey: u32,
        pub rq_psn: u32,
        pub sq_psn: u32,
        pub dest_qp_num: u32,
        pub qp_access_flags: u32,
        pub pkey_index: u16,
        pub alt_pkey_index: u16,
        pub qp_state: u8,
        pub cur_qp_state: u8,
        pub path_mtu: u8,
        pub path_mig_state: u8,
        pub sq_draining: u8,
        pub max_rd_atomic: u8,
        pub max_dest_rd_atomic: u8,
        pub min_rnr_timer: u8,
        pub port_num: u8,
        pub timeout: u8,
        pub retry_cnt: u8,
        pub rnr_retry: u8,
        pub alt_port_num: u8,
        pub alt_timeout: u8,
        pub sq_sig_all: u8,
        pub reserved: [u8; 5],
    }

    pub struct ib_uverbs_modify_qp {
        pub dest: ib_uverbs_qp_dest,
        pub alt_dest: ib_uverbs_qp_dest,
        pub qp_handle: u32,
        pub attr_mask: u32,
        pub qkey: u32,
        pub rq_psn: u32,
        pub sq_psn: u32,
        pub dest_qp_num: u32,
        pub qp_access_flags: u32,
        pub pkey_index: u16,
        pub alt_pkey_index: u16,
        pub qp_state: u8,
        pub cur_qp_state: u8,
        pub path_mtu: u8,
        pub path_mig_state: u8,
        pub en_sqd_async_notify: u8,
        pub max_rd_atomic: u8,
        pub max_dest_rd_atomic: u8,
        pub min_rnr_timer: u8,
        pub port_num: u8,
        pub timeout: u8,
        pub retry_cnt: u8,
        pub rnr_retry: u8,
        pub alt_port_num: u8,
        pub alt_timeout: u8,
        pub reserved: [u8; 2],
    }

    pub struct ib_uverbs_destroy_qp_resp {
        pub events_reported: u32,
    }

    pub struct ib_uverbs_create_ah {
        pub response: u64,
        pub user_handle: u64,
        pub pd_handle: u32,
        pub reserved: u32,
        pub attr: ib_uverbs_ah_attr,
    }

    pub struct ib_uverbs_create_ah_resp {
        pub ah_handle: u32,
    }
}
