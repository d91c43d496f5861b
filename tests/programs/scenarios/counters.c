/* Completion counters, and request ids of 64 bits. */
#include "endpoint.h"

#if HAS_RAW_QUEUES
static struct ibv_comp_cntr *attach_counter(const struct endpoint *e, uint32_t operations)
{
	struct ibv_comp_cntr *counter = ibv_create_comp_cntr(e->context, &(struct ibv_comp_cntr_init_attr){ 0 });
	struct ibv_qp_attach_comp_cntr_attr attachment = { .op_mask = operations };
	CHECK(counter);
	EQUAL(ibv_qp_attach_comp_cntr(e->qp, counter, &attachment), EINVAL);
	set_state(e->qp, IBV_QPS_RESET);
	EQUAL(ibv_qp_attach_comp_cntr(e->qp, counter, &attachment), 0);
	EQUAL(ibv_qp_attach_comp_cntr(e->qp, counter, &attachment), EBUSY);
	make_ready(e->qp, false);
	return counter;
}

static void check_counts(struct ibv_comp_cntr *counter, uint64_t successes, uint64_t errors)
{
	uint64_t found[2];
	EQUAL(ibv_read_comp_cntr(counter, &found[0]) | ibv_read_err_comp_cntr(counter, &found[1]), 0);
	EQUAL(found[0], successes);
	EQUAL(found[1], errors);
}

SCENARIO(completion_counters_count_what_they_are_attached_for)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_comp_cntr *requests = attach_counter(&a, IBV_QP_ATTACH_COMP_CNTR_OP_SEND | IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE);
	struct ibv_comp_cntr *arrivals = attach_counter(&b, IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE);
	check_delivery(&a, &b);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 3 * MTU), 0), OK);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), OK);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 8), BUFFER_SIZE), BAD_REMOTE_ADDRESS);
	check_counts(requests, 2, 1);
	check_counts(arrivals, 1, 0);
	EQUAL(ibv_set_comp_cntr(requests, UINT64_C(1) << 30) | ibv_inc_err_comp_cntr(requests, 5), 0);
	check_counts(requests, UINT64_C(1) << 30, 6);
	/* Were it UINT64_MAX, libfabric would give these counters to programs that never read their CQs. */
	struct ibv_comp_cntr_caps caps;
	EQUAL(ibv_query_comp_cntr_caps(a.context, &caps), 0);
	CHECK(caps.max_value == INT32_MAX && caps.max_counters == 32);
	EQUAL(ibv_inc_comp_cntr(arrivals, INT32_MAX), 0);
	check_counts(arrivals, 0, 0);
	EQUAL(ibv_destroy_comp_cntr(requests), EBUSY);
	EQUAL(ibv_destroy_qp(a.qp), 0);
	EQUAL(ibv_destroy_comp_cntr(requests), 0);
}

SCENARIO(the_card_itself_echoes_a_64_bit_request_id)
{
	struct endpoint a, b;
	struct efadv_wq_attr send, receive;
	open_pair(&a, &b, (struct options){ 0 });
	EQUAL(efadv_query_qp_wqs(a.qp, &send, &receive, sizeof(send)), 0);
	CHECK(send.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID);
	post(&a, IBV_WR_RDMA_READ, UINT64_C(0xfedcba9876543210), span(&a, 0, 8), 0);
	CHECK(next_completion(a.send_cq).wr_id == UINT64_C(0xfedcba9876543210));
}
#endif
