//! Holds the shim's offsets into libibverbs' objects against `verbs.h`.

#[path = "../../../rdma-core-shim/src/abi/libibverbs.rs"]
mod abi;

use abi::*;
use softefa_abi_tests::Headers;

fn check(include_directory: &str) {
    let mut headers = Headers::new(&[include_directory], "#include <infiniband/efadv.h>");
    for (structure, field, ours) in [
        ("ibv_context", "ops.alloc_mw", ibv_context::ALLOC_MW),
        ("ibv_context", "ops.poll_cq", ibv_context::POLL_CQ),
        ("ibv_context", "ops.req_notify_cq", ibv_context::REQ_NOTIFY_CQ),
        ("ibv_context", "ops._compat_create_srq", ibv_context::COMPAT_CREATE_SRQ),
        ("ibv_context", "ops._compat_create_qp", ibv_context::COMPAT_CREATE_QP),
        ("ibv_context", "ops.post_send", ibv_context::POST_SEND),
        ("ibv_context", "ops.post_recv", ibv_context::POST_RECV),
        ("ibv_context", "ops._compat_attach_mcast", ibv_context::COMPAT_ATTACH_MCAST),
        ("ibv_context", "cmd_fd", ibv_context::CMD_FD),
        ("ibv_cq", "context", ibv_cq_ex::CONTEXT),
        ("ibv_cq_ex", "context", ibv_cq_ex::CONTEXT),
        ("ibv_cq_ex", "start_poll", ibv_cq_ex::START_POLL),
        ("ibv_cq_ex", "next_poll", ibv_cq_ex::NEXT_POLL),
        ("ibv_qp", "context", ibv_qp::CONTEXT),
        ("ibv_qp", "send_cq", ibv_qp::SEND_CQ),
        ("ibv_qp", "recv_cq", ibv_qp::RECV_CQ),
        ("ibv_qp", "handle", ibv_qp::HANDLE),
        ("ibv_qp", "qp_num", ibv_qp::QP_NUM),
        ("ibv_pd", "context", ibv_pd::CONTEXT),
        ("ibv_send_wr", "wr_id", ibv_send_wr::WR_ID),
        ("ibv_send_wr", "next", ibv_send_wr::NEXT),
        ("ibv_qp_ex", "wr_id", ibv_qp_ex::WR_ID),
        ("ibv_qp_ex", "qp_base.context", ibv_qp::CONTEXT),
        ("ibv_qp_ex", "wr_start", ibv_qp_ex::WR_START),
        ("ibv_qp_ex", "wr_complete", ibv_qp_ex::WR_COMPLETE),
        ("ibv_qp_ex", "wr_abort", ibv_qp_ex::WR_ABORT),
        ("ibv_qp_init_attr", "qp_type", ibv_qp_init_attr::QP_TYPE),
        ("ibv_qp_init_attr_ex", "qp_type", ibv_qp_init_attr::QP_TYPE),
        ("ibv_qp_init_attr", "cap", ibv_qp_init_attr::CAP),
        ("ibv_qp_init_attr_ex", "cap", ibv_qp_init_attr::CAP),
        ("ibv_qp_init_attr_ex", "comp_mask", ibv_qp_init_attr_ex::COMP_MASK),
        ("ibv_qp_init_attr_ex", "send_ops_flags", ibv_qp_init_attr_ex::SEND_OPS_FLAGS),
        ("efadv_qp_init_attr", "flags", efadv_qp_init_attr::FLAGS),
    ] {
        headers.value(&format!("offsetof(struct {structure}, {field})"), ours);
    }
    for (field, ours) in [
        ("query_device_ex", verbs_context::QUERY_DEVICE_EX),
        ("priv", verbs_context::PRIV),
        ("create_qp_ex", verbs_context::CREATE_QP_EX),
        ("create_srq_ex", verbs_context::CREATE_SRQ_EX),
    ] {
        let offset = |field| format!("offsetof(struct verbs_context, {field})");
        headers.value(&format!("{} - {}", offset(field), offset("context")), ours);
    }
    headers.value("IBV_QPT_RC", IBV_QPT_RC);
    headers.value("IBV_QPT_UC", IBV_QPT_UC);
    headers.value("IBV_QPT_RAW_PACKET", IBV_QPT_RAW_PACKET);
    headers.value("IBV_QPT_XRC_SEND", IBV_QPT_XRC_SEND);
    headers.value("IBV_QPT_XRC_RECV", IBV_QPT_XRC_RECV);
    headers.value("IBV_QP_INIT_ATTR_SEND_OPS_FLAGS", IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
    headers.value("IBV_QP_EX_WITH_RDMA_WRITE", IBV_QP_EX_WITH_RDMA_WRITE);
    headers.value("IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM", IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
    headers.value("IBV_QP_EX_WITH_SEND", IBV_QP_EX_WITH_SEND);
    headers.value("IBV_QP_EX_WITH_SEND_WITH_IMM", IBV_QP_EX_WITH_SEND_WITH_IMM);
    headers.value("IBV_QP_EX_WITH_RDMA_READ", IBV_QP_EX_WITH_RDMA_READ);
    headers.value("EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV", EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV);
    headers.check();
}

#[test]
fn the_offsets_are_those_of_debian_13() {
    check("debian13/usr/include");
}

#[test]
fn the_offsets_are_those_of_conda_forge() {
    check("conda/include");
}
