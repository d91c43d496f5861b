/* Programs that fail in ways whose explanations could mislead. */
#include "../scenarios/endpoint.h"

static struct endpoint a, b;

static struct ibv_sge beyond(const struct ibv_mr *mr, uint32_t excess)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr, mr->length + excess, mr->lkey };
}

SCENARIO(two_sends_miss_one_mr)
{
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_mr *mr = ibv_reg_mr(a.pd, a.buffer, 64, 0);
	EQUAL(outcome(&a, IBV_WR_SEND, beyond(mr, 1), 0), INVALID_LKEY);
	EQUAL(outcome(&a, IBV_WR_SEND, beyond(mr, 2), 0), INVALID_LKEY);
}

SCENARIO(three_refusals)
{
	struct ibv_context *context = open_card();
	REFUSED(ibv_create_cq(context, 1 << 20, NULL, NULL, 0), EINVAL);
	REFUSED(ibv_create_cq(context, 1 << 21, NULL, NULL, 0), EINVAL);
	REFUSED(ibv_create_cq(context, 1 << 22, NULL, NULL, 0), EINVAL);
}

SCENARIO(a_loop_over_mrs_and_another_bug)
{
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 2000; i++) {
		struct ibv_mr *mr = ibv_reg_mr(a.pd, a.buffer + i, 64, 0);
		EQUAL(outcome(&a, IBV_WR_SEND, beyond(mr, 1), 0), INVALID_LKEY);
	}
	EQUAL(outcome(&a, IBV_WR_SEND, beyond(a.mr, 0), 0), TOO_LONG);
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, BUFFER_SIZE - 1, 8), 0), INVALID_LKEY);
}

SCENARIO(a_local_and_a_remote_miss)
{
	open_pair(&a, &b, (struct options){ 0 });
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, BUFFER_SIZE - 1, 8), 0), INVALID_LKEY);
	a.peer.buffer = 0;
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 16), BAD_REMOTE_ADDRESS);
}

/* The kinds come in the opposite order to that of the manual. */
SCENARIO(an_error_ends_the_peer)
{
	struct partner partner = fork_onto("node1");
	struct endpoint own = open_endpoint((struct options){ 0 });
	connect_to(partner, &own);
	if (!partner.child) {
		REFUSED(ibv_create_cq(own.context, 1 << 20, NULL, NULL, 0), EINVAL);
		_exit(1);
	}
	EQUAL(status_of(partner.child), 1);
	CHECK(outcome(&own, IBV_WR_SEND, span(&own, 0, 8), 0) != OK);
	exit(1);
}

SCENARIO(a_handled_error_and_a_fatal_one)
{
	open_pair(&a, &b, (struct options){ 0 });
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, BUFFER_SIZE - 1, 8), 0), INVALID_LKEY);
	check_delivery(&a, &b);
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, MTU + 1), 0), TOO_LONG);
	exit(1);
}

SCENARIO(a_hasty_teardown_after_an_error)
{
	open_pair(&a, &b, (struct options){ 0 });
	post(&a, IBV_WR_SEND, 1, span(&a, 0, 8), 0);
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, MTU + 1), 0), TOO_LONG);
	ibv_dereg_mr(a.mr);
}

SCENARIO(a_send_on_the_second_card)
{
	struct partner partner = fork_onto("node1");
	struct endpoint own = open_endpoint((struct options){ .card = 1 });
	connect_to(partner, &own);
	if (partner.child)
		EQUAL(outcome(&own, IBV_WR_SEND, span(&own, 0, 8), 0), UNREACHABLE);
	meet(partner);
	join(partner);
}

/* Each process has one QP and 16 pages before the parent asks for more. */
SCENARIO(two_processes_use_up_the_card)
{
	struct partner partner = fork_onto("node0");
	struct endpoint own = open_endpoint((struct options){ 0 });
	meet(partner);
	if (partner.child) {
		struct ibv_qp_init_attr attributes = { .send_cq = own.send_cq, .recv_cq = own.send_cq, .cap = { 8, 8, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
		while (ibv_create_qp(own.pd, &attributes))
			;
		REFUSED(ibv_reg_mr(own.pd, map_pages(100 * PAGE, PROT_READ), 100 * PAGE, 0), ENOMEM);
	}
	meet(partner);
	join(partner);
}

SCENARIO(a_qp_with_write)
{
	struct endpoint without_mr = { .context = open_card() };
	CHECK(without_mr.pd = ibv_alloc_pd(without_mr.context));
	open_endpoint((struct options){ .beside = &without_mr });
}

SCENARIO(a_qp_that_is_too_deep)
{
	open_endpoint((struct options){ .depth = 8192 });
}

SCENARIO(the_second_of_a_list_fails)
{
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_sge good = span(&a, 0, 8), bad = span(&a, 0, MTU + 1);
	struct ibv_send_wr requests[3], *refused;
	for (int i = 0; i < 3; i++)
		requests[i] = (struct ibv_send_wr){
			.wr_id = 41 + i,
			.next = i < 2 ? &requests[i + 1] : NULL,
			.sg_list = i == 1 ? &bad : &good,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.wr.ud = { a.ah, a.peer.qp, QKEY },
		};
	EQUAL(ibv_post_send(a.qp, requests, &refused), 0);
	EQUAL(next_completion(a.send_cq).wr_id, 42);
}

SCENARIO(both_of_a_batch_fail)
{
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	for (int i = 0; i < 2; i++) {
		qp->wr_id = i ? 0x123456789a : 41;
		ibv_wr_rdma_read(qp, a.peer.rkey, a.peer.buffer + BUFFER_SIZE - 1 - i);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, 8);
		ibv_wr_set_ud_addr(qp, a.ah, a.peer.qp, QKEY);
	}
	EQUAL(ibv_wr_complete(qp), 0);
	next_completion(a.send_cq);
	next_completion(a.send_cq);
}
