//! The objects, methods and attributes of the uverbs ioctl, from `rdma/ib_user_ioctl_cmds.h`.

super::constants! {
    // enum uverbs_default_objects
    pub const UVERBS_OBJECT_DEVICE: u16 = 0;
    pub const UVERBS_OBJECT_PD: u16 = 1;
    pub const UVERBS_OBJECT_CQ: u16 = 3;
    pub const UVERBS_OBJECT_QP: u16 = 4;
    pub const UVERBS_OBJECT_AH: u16 = 6;
    pub const UVERBS_OBJECT_MR: u16 = 7;
    pub const UVERBS_OBJECT_ASYNC_EVENT: u16 = 16;
    pub const UVERBS_OBJECT_COMP_CNTR: u16 = 19;

    pub const UVERBS_ATTR_UHW_IN: u16 = 0x1000;
    pub const UVERBS_ATTR_UHW_OUT: u16 = 0x1001;

    // enum uverbs_methods_device
    pub const UVERBS_METHOD_INVOKE_WRITE: u16 = 0;
    pub const UVERBS_METHOD_QUERY_PORT: u16 = 2;
    pub const UVERBS_METHOD_GET_CONTEXT: u16 = 3;
    pub const UVERBS_METHOD_QUERY_GID_TABLE: u16 = 5;
    pub const UVERBS_METHOD_QUERY_GID_ENTRY: u16 = 6;
    pub const UVERBS_METHOD_QUERY_PORT_SPEED: u16 = 7;
    pub const UVERBS_METHOD_QUERY_COMP_CNTR_CAPS: u16 = 8;

    // enum uverbs_attrs_invoke_write_cmd_attr_ids
    pub const UVERBS_ATTR_CORE_IN: u16 = 0;
    pub const UVERBS_ATTR_CORE_OUT: u16 = 1;
    pub const UVERBS_ATTR_WRITE_CMD: u16 = 2;

    // enum uverbs_attrs_query_port_cmd_attr_ids
    pub const UVERBS_ATTR_QUERY_PORT_PORT_NUM: u16 = 0;
    pub const UVERBS_ATTR_QUERY_PORT_RESP: u16 = 1;

    // enum uverbs_attrs_query_port_speed_cmd_attr_ids
    pub const UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM: u16 = 0;
    pub const UVERBS_ATTR_QUERY_PORT_SPEED_RESP: u16 = 1;

    // enum uverbs_attrs_query_comp_cntr_caps_attr_ids
    pub const UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_COUNTERS: u16 = 0;
    pub const UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_VALUE: u16 = 1;
    pub const UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_SUPPORTED_QP_ATTACH_OPS: u16 = 2;

    // enum uverbs_attrs_get_context_attr_ids
    pub const UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS: u16 = 0;
    pub const UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT: u16 = 1;

    // enum uverbs_attrs_create_cq_cmd_attr_ids
    pub const UVERBS_ATTR_CREATE_CQ_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_CREATE_CQ_CQE: u16 = 1;
    pub const UVERBS_ATTR_CREATE_CQ_USER_HANDLE: u16 = 2;
    pub const UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL: u16 = 3;
    pub const UVERBS_ATTR_CREATE_CQ_COMP_VECTOR: u16 = 4;
    pub const UVERBS_ATTR_CREATE_CQ_FLAGS: u16 = 5;
    pub const UVERBS_ATTR_CREATE_CQ_RESP_CQE: u16 = 6;
    pub const UVERBS_ATTR_CREATE_CQ_EVENT_FD: u16 = 7;
    pub const UVERBS_ATTR_CREATE_CQ_BUFFER_VA: u16 = 8;
    pub const UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH: u16 = 9;
    pub const UVERBS_ATTR_CREATE_CQ_BUFFER_FD: u16 = 10;
    pub const UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET: u16 = 11;
    pub const UVERBS_ATTR_CREATE_CQ_BUF_UMEM: u16 = 12;

    // enum uverbs_attrs_destroy_cq_cmd_attr_ids
    pub const UVERBS_ATTR_DESTROY_CQ_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_DESTROY_CQ_RESP: u16 = 1;

    // enum uverbs_attrs_create_qp_cmd_attr_ids
    pub const UVERBS_ATTR_CREATE_QP_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_CREATE_QP_PD_HANDLE: u16 = 2;
    pub const UVERBS_ATTR_CREATE_QP_SRQ_HANDLE: u16 = 3;
    pub const UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE: u16 = 4;
    pub const UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE: u16 = 5;
    pub const UVERBS_ATTR_CREATE_QP_USER_HANDLE: u16 = 7;
    pub const UVERBS_ATTR_CREATE_QP_CAP: u16 = 8;
    pub const UVERBS_ATTR_CREATE_QP_TYPE: u16 = 9;
    pub const UVERBS_ATTR_CREATE_QP_FLAGS: u16 = 10;
    pub const UVERBS_ATTR_CREATE_QP_EVENT_FD: u16 = 12;
    pub const UVERBS_ATTR_CREATE_QP_RESP_CAP: u16 = 13;
    pub const UVERBS_ATTR_CREATE_QP_RESP_QP_NUM: u16 = 14;

    // enum uverbs_attrs_destroy_qp_cmd_attr_ids
    pub const UVERBS_ATTR_DESTROY_QP_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_DESTROY_QP_RESP: u16 = 1;

    // enum uverbs_attrs_qp_attach_comp_cntr_cmd_attr_ids
    pub const UVERBS_ATTR_QP_ATTACH_COMP_CNTR_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_QP_ATTACH_COMP_CNTR_CNTR_HANDLE: u16 = 1;
    pub const UVERBS_ATTR_QP_ATTACH_COMP_CNTR_OP_MASK: u16 = 2;

    // enum uverbs_methods_qp
    pub const UVERBS_METHOD_QP_CREATE: u16 = 0;
    pub const UVERBS_METHOD_QP_DESTROY: u16 = 1;
    pub const UVERBS_METHOD_QP_ATTACH_COMP_CNTR: u16 = 2;

    // enum uverbs_methods_cq
    pub const UVERBS_METHOD_CQ_CREATE: u16 = 0;
    pub const UVERBS_METHOD_CQ_DESTROY: u16 = 1;

    // enum uverbs_methods_mr
    pub const UVERBS_METHOD_MR_DESTROY: u16 = 1;
    pub const UVERBS_METHOD_REG_DMABUF_MR: u16 = 4;
    pub const UVERBS_METHOD_REG_MR: u16 = 5;

    // enum uverbs_attrs_mr_destroy_ids
    pub const UVERBS_ATTR_DESTROY_MR_HANDLE: u16 = 0;

    // enum uverbs_attrs_reg_dmabuf_mr_cmd_attr_ids
    pub const UVERBS_ATTR_REG_DMABUF_MR_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE: u16 = 1;
    pub const UVERBS_ATTR_REG_DMABUF_MR_OFFSET: u16 = 2;
    pub const UVERBS_ATTR_REG_DMABUF_MR_LENGTH: u16 = 3;
    pub const UVERBS_ATTR_REG_DMABUF_MR_IOVA: u16 = 4;
    pub const UVERBS_ATTR_REG_DMABUF_MR_FD: u16 = 5;
    pub const UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS: u16 = 6;
    pub const UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY: u16 = 7;
    pub const UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY: u16 = 8;

    // enum uverbs_attrs_reg_mr_cmd_attr_ids
    pub const UVERBS_ATTR_REG_MR_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_REG_MR_PD_HANDLE: u16 = 1;
    pub const UVERBS_ATTR_REG_MR_IOVA: u16 = 3;
    pub const UVERBS_ATTR_REG_MR_ADDR: u16 = 4;
    pub const UVERBS_ATTR_REG_MR_LENGTH: u16 = 5;
    pub const UVERBS_ATTR_REG_MR_ACCESS_FLAGS: u16 = 6;
    pub const UVERBS_ATTR_REG_MR_FD: u16 = 7;
    pub const UVERBS_ATTR_REG_MR_FD_OFFSET: u16 = 8;
    pub const UVERBS_ATTR_REG_MR_RESP_LKEY: u16 = 9;
    pub const UVERBS_ATTR_REG_MR_RESP_RKEY: u16 = 10;

    // enum uverbs_methods_pd
    pub const UVERBS_METHOD_PD_DESTROY: u16 = 0;

    // enum uverbs_attrs_pd_destroy_ids
    pub const UVERBS_ATTR_DESTROY_PD_HANDLE: u16 = 0;

    // enum uverbs_methods_ah
    pub const UVERBS_METHOD_AH_DESTROY: u16 = 0;

    // enum uverbs_attrs_ah_destroy_ids
    pub const UVERBS_ATTR_DESTROY_AH_HANDLE: u16 = 0;

    // enum uverbs_method_async_event
    pub const UVERBS_METHOD_ASYNC_EVENT_ALLOC: u16 = 0;

    // enum uverbs_attrs_async_event_create
    pub const UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE: u16 = 0;

    // enum uverbs_attrs_query_gid_table_cmd_attr_ids
    pub const UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE: u16 = 0;
    pub const UVERBS_ATTR_QUERY_GID_TABLE_FLAGS: u16 = 1;
    pub const UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES: u16 = 2;
    pub const UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES: u16 = 3;

    // enum uverbs_attrs_query_gid_entry_cmd_attr_ids
    pub const UVERBS_ATTR_QUERY_GID_ENTRY_PORT: u16 = 0;
    pub const UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX: u16 = 1;
    pub const UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS: u16 = 2;
    pub const UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY: u16 = 3;

    // enum uverbs_methods_comp_cntr
    pub const UVERBS_METHOD_COMP_CNTR_CREATE: u16 = 0;
    pub const UVERBS_METHOD_COMP_CNTR_DESTROY: u16 = 1;
    pub const UVERBS_METHOD_COMP_CNTR_MODIFY: u16 = 2;
    pub const UVERBS_METHOD_COMP_CNTR_READ: u16 = 3;

    // enum uverbs_attrs_create_comp_cntr_cmd_attr_ids
    pub const UVERBS_ATTR_CREATE_COMP_CNTR_HANDLE: u16 = 0;

    // enum uverbs_attrs_destroy_comp_cntr_cmd_attr_ids
    pub const UVERBS_ATTR_DESTROY_COMP_CNTR_HANDLE: u16 = 0;

    // enum uverbs_attrs_modify_comp_cntr_cmd_attr_ids
    pub const UVERBS_ATTR_MODIFY_COMP_CNTR_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_MODIFY_COMP_CNTR_ENTRY: u16 = 1;
    pub const UVERBS_ATTR_MODIFY_COMP_CNTR_OP: u16 = 2;
    pub const UVERBS_ATTR_MODIFY_COMP_CNTR_VALUE: u16 = 3;

    // enum uverbs_attrs_read_comp_cntr_cmd_attr_ids
    pub const UVERBS_ATTR_READ_COMP_CNTR_HANDLE: u16 = 0;
    pub const UVERBS_ATTR_READ_COMP_CNTR_ENTRY: u16 = 1;
    pub const UVERBS_ATTR_READ_COMP_CNTR_RESP_VALUE: u16 = 2;
}
