//! Holds what the command passes to libibverbs, libefa and libfabric against their headers.

#[path = "../../../src/rdma/abi.rs"]
mod abi;

use softefa_abi_tests::{Headers, fields, layout};

fn headers() -> Headers {
    Headers::new(&["conda/include"], "#include <infiniband/efadv.h>\n#include <rdma/fabric.h>")
}

#[test]
fn the_constants_agree() {
    let mut headers = headers();
    macro_rules! constants {
        ($($name:ident),*) => { $(headers.value(stringify!($name), abi::$name);)* };
    }
    constants!(
        IBV_ACCESS_LOCAL_WRITE,
        IBV_ACCESS_REMOTE_WRITE,
        IBV_ACCESS_REMOTE_READ,
        IBV_QPT_UD,
        IBV_QPT_DRIVER,
        IBV_QP_INIT_ATTR_PD,
        IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        IBV_QP_EX_WITH_RDMA_WRITE,
        IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
        IBV_QP_EX_WITH_SEND,
        IBV_QP_EX_WITH_RDMA_READ,
        IBV_QP_STATE,
        IBV_QP_PKEY_INDEX,
        IBV_QP_PORT,
        IBV_QP_QKEY,
        IBV_QP_RNR_RETRY,
        IBV_QP_SQ_PSN,
        IBV_SEND_SIGNALED,
        IBV_WR_RDMA_WRITE,
        IBV_WR_SEND,
        IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS,
        IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES,
        IBV_QP_ATTACH_COMP_CNTR_OP_SEND,
        IBV_QP_ATTACH_COMP_CNTR_OP_RECV,
        IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE,
        EFADV_DEVICE_ATTR_CAPS_RDMA_READ,
        EFADV_DEVICE_ATTR_CAPS_RNR_RETRY,
        EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE,
        EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV,
        EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF,
        EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV,
        EFADV_QP_FLAGS_INLINE_WRITE,
        EFADV_WQ_CAPS_64_BIT_REQ_ID,
        EFADV_WC_EX_WITH_IS_UNSOLICITED
    );
    headers.value("FI_VERSION(2, 1)", abi::fi_version(2, 1));
    let distance = "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, create_qp_ex)";
    headers.value(distance, abi::CREATE_QP_EX_BEFORE_CONTEXT);
    headers.check();
}

#[test]
fn the_structures_agree() {
    let mut headers = headers();
    fields!(headers, abi::ibv_device, "struct ibv_device", [ibdev_path]);
    fields!(
        headers,
        abi::ibv_context,
        "struct ibv_context",
        [poll_cq = "ops.poll_cq", req_notify_cq = "ops.req_notify_cq", post_recv = "ops.post_recv"]
    );
    layout!(
        headers,
        abi::ibv_device_attr,
        "struct ibv_device_attr",
        [node_guid, max_mr_size, vendor_part_id, max_qp, max_cq, max_cqe, max_mr, max_pd, max_ah]
    );
    layout!(headers, abi::ibv_port_attr, "struct ibv_port_attr", [max_msg_sz]);
    fields!(headers, abi::ibv_comp_channel, "struct ibv_comp_channel", [fd]);
    layout!(headers, abi::ibv_cq_init_attr_ex, "struct ibv_cq_init_attr_ex", [cqe, channel]);
    fields!(headers, abi::ibv_mr, "struct ibv_mr", [lkey, rkey]);
    layout!(headers, abi::ibv_ah_attr, "struct ibv_ah_attr", [dgid = "grh.dgid", is_global, port_num]);
    layout!(
        headers,
        abi::ibv_qp_cap,
        "struct ibv_qp_cap",
        [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data]
    );
    layout!(
        headers,
        abi::ibv_qp_init_attr_ex,
        "struct ibv_qp_init_attr_ex",
        [send_cq, recv_cq, cap, qp_type, sq_sig_all, comp_mask, pd, send_ops_flags]
    );
    layout!(headers, abi::ibv_qp_attr, "struct ibv_qp_attr", [qp_state, qkey, port_num, rnr_retry]);
    fields!(
        headers,
        abi::ibv_qp_ex,
        "struct ibv_qp_ex",
        [
            qp_num = "qp_base.qp_num",
            wr_id,
            wr_flags,
            wr_rdma_read,
            wr_rdma_write,
            wr_rdma_write_imm,
            wr_send,
            wr_set_ud_addr,
            wr_set_sge,
            wr_start,
            wr_complete
        ]
    );
    layout!(headers, abi::ibv_sge, "struct ibv_sge", [addr, length, lkey]);
    layout!(headers, abi::ibv_recv_wr, "struct ibv_recv_wr", [sg_list, num_sge]);
    layout!(headers, abi::ibv_wc, "struct ibv_wc", [wr_id, status, vendor_err, slid]);
    layout!(headers, abi::ibv_comp_cntr_caps, "struct ibv_comp_cntr_caps", [max_value, max_counters]);
    layout!(headers, abi::ibv_comp_cntr_init_attr, "struct ibv_comp_cntr_init_attr", []);
    layout!(headers, abi::ibv_qp_attach_comp_cntr_attr, "struct ibv_qp_attach_comp_cntr_attr", [op_mask]);
    layout!(
        headers,
        abi::efadv_device_attr,
        "struct efadv_device_attr",
        [
            max_sq_wr,
            max_rq_wr,
            max_sq_sge,
            max_rq_sge,
            inline_buf_size,
            inline_buf_size_ex,
            device_caps,
            max_rdma_size
        ]
    );
    layout!(headers, abi::efadv_ah_attr, "struct efadv_ah_attr", [ahn]);
    fields!(headers, abi::efadv_cq_init_attr, "struct efadv_cq_init_attr", [wc_flags]);
    fields!(headers, abi::efadv_qp_init_attr, "struct efadv_qp_init_attr", [flags, sl]);
    layout!(
        headers,
        abi::efadv_wq_attr,
        "struct efadv_wq_attr",
        [buffer, entry_size, num_entries, doorbell, max_batch, caps]
    );
    layout!(headers, abi::efadv_cq_attr, "struct efadv_cq_attr", [buffer]);
    headers.check();
}
