/* Each error completion that a program can cause, and the state in which it leaves the queue pair. */
#include "endpoint.h"

static void check_still_usable(struct endpoint *a, struct endpoint *b)
{
	a->peer = address_of(b);
	EQUAL(state_of(a->qp), IBV_QPS_RTS);
	EQUAL(state_of(b->qp), IBV_QPS_RTS);
	check_delivery(a, b);
}

SCENARIO(local_errors_leave_the_queue_pair_usable)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	const struct ibv_mr *read_only = ibv_reg_mr(a.pd, a.buffer, PAGE, 0);
	struct ibv_mr *gone = ibv_reg_mr(a.pd, a.buffer, PAGE, 0);
	uint32_t stale_key = gone->lkey;
	EQUAL(ibv_dereg_mr(gone), 0);

	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, BUFFER_SIZE - 7, 8), 0), INVALID_LKEY);
	EQUAL(outcome(&a, IBV_WR_SEND, span(&b, 0, 8), 0), INVALID_LKEY);
	EQUAL(outcome(&a, IBV_WR_SEND, (struct ibv_sge){ (uintptr_t)a.buffer, 8, stale_key }, 0), INVALID_LKEY);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, (struct ibv_sge){ (uintptr_t)a.buffer, 8, read_only->lkey }, 0), INVALID_LKEY);
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, MTU + 1), 0), TOO_LONG);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, (1 << 30) + 1), 0), TOO_LONG);
	struct ibv_ah *own = a.ah;
	a.ah = b.ah;
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), INVALID_AH);
	a.ah = own;
	check_still_usable(&a, &b);
}

SCENARIO(remote_errors_leave_both_queue_pairs_usable)
{
	struct endpoint a = open_endpoint((struct options){ .no_rnr_retry = true }), b = open_endpoint((struct options){ 0 });
	aim(&a, address_of(&b));
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), UNKNOWN_PEER);
	aim(&b, address_of(&a));
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), OK);
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), RNR);

	post_receive(&b, 1, span(&b, 0, 7));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), REMOTE_TOO_SHORT);
	EQUAL(next_completion(b.receive_cq).vendor_err, TOO_LONG);
	post_receive(&b, 2, span(&b, BUFFER_SIZE - 4, 8));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), ABORTED);
	EQUAL(next_completion(b.receive_cq).vendor_err, INVALID_LKEY);

	a.peer.rkey = ibv_reg_mr(b.pd, b.buffer, PAGE, IBV_ACCESS_LOCAL_WRITE)->rkey;
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), BAD_REMOTE_ADDRESS);
#if HAS_WRITE
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0), BAD_REMOTE_ADDRESS);
#endif
	a.peer.qp ^= 0x4000;
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), BAD_DEST_QP);
	struct endpoint broken = open_endpoint((struct options){ .beside = &b });
	set_state(broken.qp, IBV_QPS_ERR);
	a.peer.qp = broken.qp->qp_num;
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), BAD_DEST_QP);
	check_still_usable(&a, &b);
}

SCENARIO(outstanding_requests_are_flushed_and_a_reset_starts_afresh)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	post(&a, IBV_WR_SEND, 1, span(&a, 0, 8), 0);
	EQUAL(ibv_destroy_ah(a.ah), 0);
	EQUAL(next_completion(a.send_cq).vendor_err, FLUSHED);
	aim(&a, address_of(&b));

	for (unsigned id = 0; id < 3; id++) {
		post(&a, IBV_WR_SEND, id, span(&a, 0, 8), 0);
		post_receive(&a, id, span(&a, 0, 8));
	}
	set_state(a.qp, IBV_QPS_ERR);
	for (unsigned id = 0; id < 3; id++) {
		struct ibv_wc sent = next_completion(a.send_cq), received = next_completion(a.receive_cq);
		CHECK(sent.wr_id == id && sent.status == IBV_WC_WR_FLUSH_ERR && sent.vendor_err == FLUSHED);
		CHECK(received.wr_id == id && received.vendor_err == FLUSHED);
	}
	EQUAL(state_of(a.qp), IBV_QPS_ERR);
	set_state(a.qp, IBV_QPS_RESET);
	make_ready(a.qp, false);
	/* Answered after any packet of the flushed sends, which could otherwise take the next receive. */
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), OK);
	check_still_usable(&a, &b);
	check_delivery(&b, &a);
}

#if HAS_RAW_QUEUES
/* Writes the rings itself, as libfabric's direct path and GPU kernels do. */
SCENARIO(malformed_descriptors_get_error_completions)
{
	const struct {
		uint8_t control[2], length;
		enum vendor_err status;
	} requests[] = {
		{ { 0x00, 0x1c }, 0, MALFORMED },      { { 0x80, 0x10 }, 0, MALFORMED },
		{ { 0x80, 0x1c }, 3, MALFORMED },      { { 0xa0, 0x1c }, 33, MALFORMED },
		{ { 0x87, 0x1c }, 0, UNSUPPORTED_OP },
	};
	struct endpoint e = open_endpoint((struct options){ .depth = 8 });
	struct efadv_wq_attr send, receive;
	struct efadv_cq_attr cq;
	EQUAL(efadv_query_qp_wqs(e.qp, &send, &receive, sizeof(send)), 0);
	EQUAL(efadv_query_cq(e.send_cq, &cq, sizeof(cq)), 0);
	for (unsigned i = 0; i < sizeof(requests) / sizeof(requests[0]); i++) {
		const uint8_t wqe[64] = { i, 0, requests[i].control[0], requests[i].control[1], 0, 0, requests[i].length };
		memcpy(send.buffer + i * send.entry_size, wqe, sizeof(wqe));
		__atomic_store_n(send.doorbell, i + 1, __ATOMIC_RELEASE);
		const uint8_t *cqe = cq.buffer + i * cq.entry_size;
		while (!(__atomic_load_n(&cqe[3], __ATOMIC_ACQUIRE) & 1))
			;
		EQUAL(cqe[0], i);
		EQUAL(cqe[2], requests[i].status);
	}
	EQUAL(state_of(e.qp), IBV_QPS_RTS);
	__atomic_store_n(send.doorbell, 1000, __ATOMIC_RELEASE);
	while (state_of(e.qp) != IBV_QPS_ERR)
		;
}
#endif
