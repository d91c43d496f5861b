/* What a real card refuses or does to a program, and the set-ups in which it must work. Some scenarios need a
 * particular instance type or rule, which tests/suite/strictness.rs gives them. */
#include "scenarios/endpoint.h"

#include <fcntl.h>

static struct endpoint a, b;

SCENARIO(an_empty_request_needs_good_keys)
{
	const enum ibv_wr_opcode operations[] = { IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM };
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 4; i++) {
		post_receive(&b, 1, span(&b, 0, 8));
		EQUAL(outcome(&a, operations[i], (struct ibv_sge){ 0 }, 0), INVALID_LKEY);
		EQUAL(outcome(&a, operations[i], span(&a, BUFFER_SIZE + 1, 0), 0), INVALID_LKEY);
		if (operations[i] != IBV_WR_SEND)
			EQUAL(outcome(&a, operations[i], span(&a, 0, 0), BUFFER_SIZE + 1), BAD_REMOTE_ADDRESS);
		EQUAL(outcome(&a, operations[i], span(&a, 0, 0), 0), OK);
	}
}

static int pin(struct ibv_pd *pd, int file, int sharing, unsigned access)
{
	void *pages = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, sharing, file, 0);
	CHECK(pages != MAP_FAILED);
	return ibv_reg_mr(pd, pages, 2 * PAGE, access) ? 0 : errno;
}

SCENARIO(memory_past_the_end_of_its_file_cannot_be_pinned)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_card());
	int file = memfd_create("", 0);
	EQUAL(ftruncate(file, PAGE), 0);
	EQUAL(pin(pd, file, MAP_SHARED, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	EQUAL(ftruncate(file, PAGE + 1), 0);
	EQUAL(pin(pd, file, MAP_SHARED, IBV_ACCESS_LOCAL_WRITE), 0);
}

/* The working directory is on a disk. */
SCENARIO(a_shared_file_is_not_pinned_for_writing)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_card());
	int file = open("file", O_CREAT | O_RDWR, 0600);
	EQUAL(ftruncate(file, 2 * PAGE), 0);
	EQUAL(pin(pd, file, MAP_PRIVATE, IBV_ACCESS_LOCAL_WRITE), 0);
	EQUAL(pin(pd, file, MAP_SHARED, 0), 0);
	EQUAL(pin(pd, file, MAP_SHARED, IBV_ACCESS_LOCAL_WRITE), EFAULT);
}

SCENARIO(a_destroyed_qp_leaves_its_sends_in_the_cq)
{
	struct ibv_wc completion;
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 8; i++)
		post(&a, IBV_WR_SEND, i, span(&a, 0, 8), 0);
	/* The card has fetched the sends once a later request has completed. */
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0), OK);
	EQUAL(ibv_destroy_qp(a.qp), 0);
	for (int i = 0; i < 8; i++)
		EQUAL(ibv_poll_cq(a.send_cq, 1, &completion), -EINVAL);
	EQUAL(ibv_poll_cq(a.send_cq, 1, &completion), 0);
}

static struct efadv_wq_attr send_ring(const struct endpoint *endpoint)
{
	struct efadv_wq_attr send, receive;
	EQUAL(efadv_query_qp_wqs(endpoint->qp, &send, &receive, sizeof(send)), 0);
	return send;
}

SCENARIO(a_batch_has_a_limit)
{
	const uint16_t wqe[32] = { [1] = 0x80 | 0x1c << 8 };
	open_pair(&a, &b, (struct options){ 0 });
	struct efadv_wq_attr ring = send_ring(&a);
	EQUAL(ring.max_batch, 64);
	for (unsigned i = 0; i < ring.max_batch; i++)
		memcpy(ring.buffer + i * sizeof(wqe), wqe, sizeof(wqe));
	usleep(50000);
	EQUAL(state_of(a.qp), IBV_QPS_RTS);
	memcpy(ring.buffer + ring.max_batch * sizeof(wqe), wqe, sizeof(wqe));
	while (state_of(a.qp) != IBV_QPS_ERR)
		;
}

SCENARIO(the_card_chooses_nothing_convenient)
{
	struct efadv_cq_attr cq;
	struct efadv_ah_attr ah;
	open_pair(&a, &b, (struct options){ .depth = 2 });
	struct efadv_wq_attr ring = send_ring(&a);
	EQUAL(efadv_query_cq(a.send_cq, &cq, sizeof(cq)), 0);
	EQUAL(efadv_query_ah(a.ah, &ah, sizeof(ah)), 0);
	CHECK((uintptr_t)ring.buffer % PAGE && (uintptr_t)ring.doorbell % PAGE && (uintptr_t)cq.doorbell % PAGE);
	CHECK(a.qp->qp_num >> 15 && a.mr->lkey >> 23 && ah.ahn > UINT8_MAX);
	EQUAL(ring.num_entries, 16);
	check_delivery(&a, &b);
	/* This is where a receive's CQE has its immediate data. */
	EQUAL(cq.buffer[12], 0xa5);
}

SCENARIO(a_small_write_overtakes_a_large_one_within_a_process)
{
	int overtaken = 0;
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 200; i++) {
		post(&a, IBV_WR_RDMA_WRITE, 1, span(&a, 0, 1 << 20), 0);
		post(&a, IBV_WR_RDMA_WRITE, 2, span(&a, 0, 8), 1 << 20);
		overtaken += next_completion(a.send_cq).wr_id == 2;
		next_completion(a.send_cq);
	}
	CHECK(overtaken > 0);
}

SCENARIO(a_full_cq_fails_the_initiator)
{
	open_pair(&a, &b, (struct options){ .unsolicited = true, .depth = 8 });
	for (int i = 0; i < 16; i++)
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 0, 8), 0), OK);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 0, 8), 0), ABORTED);
	next_completion(b.receive_cq);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 0, 8), 0), OK);
}

/* Under `duplicate=100%`, it prints how many of its writes landed again after it had seen them. */
SCENARIO(a_payload_may_land_twice_but_not_after_its_completion)
{
	int twice = 0;
	open_pair(&a, &b, (struct options){ 0 });
	volatile uint8_t *flag = b.buffer;
	a.buffer[0] = 1;
	for (int i = 0; i < 2000 && twice < 3; i++) {
		struct ibv_wc completion;
		post(&a, IBV_WR_RDMA_WRITE, 1, span(&a, 0, 8), 0);
		while (!*flag)
			ibv_poll_cq(b.receive_cq, 1, &completion);
		*flag = 0;
		EQUAL(next_completion(a.send_cq).vendor_err, OK);
		twice += *flag;
		*flag = 0;
		usleep(200);
		EQUAL(*flag, 0);
	}
	printf("%d landed twice\n", twice);
}

/* The profile's card takes ten seconds to learn of an AH. */
SCENARIO(a_new_ah_is_not_reported_at_once)
{
	open_pair(&a, &b, (struct options){ 0 });
	post_receive(&b, 1, span(&b, 0, 8));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), OK);
	EQUAL(next_completion(b.receive_cq).slid, 0xffff);
}

/* The profile's card has 5 contexts, and room for 100 of the pages that it reports. */
SCENARIO(contexts_and_pages_run_out)
{
	struct ibv_device_attr limits;
	struct ibv_context *context = open_card();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	for (int i = 1; i < 5; i++)
		open_card();
	REFUSED(ibv_open_device(context->device), ENOMEM);
	EQUAL(ibv_query_device(context, &limits), 0);
	EQUAL(limits.max_mr_size, 192ul << 30);
	CHECK(ibv_reg_mr(pd, map_pages(100 * PAGE, PROT_READ), 100 * PAGE, 0));
	REFUSED(ibv_reg_mr(pd, map_pages(PAGE, PROT_READ), PAGE, 0), ENOMEM);
}

static struct ibv_qp *create_plain_qp(struct ibv_pd *pd, struct ibv_cq *cq, struct efadv_qp_init_attr efa, unsigned more_operations)
{
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = cq, .recv_cq = cq, .cap = { 16, 16, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER, .sq_sig_all = 1, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | more_operations,
	};
	return efadv_create_qp_ex(pd->context, &attributes, &efa, sizeof(efa));
}

SCENARIO(an_older_card_has_no_wide_wqes)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_card());
	struct ibv_cq *cq = ibv_create_cq(pd->context, 16, NULL, NULL, 0);
	CHECK(create_plain_qp(pd, cq, (struct efadv_qp_init_attr){ .sl = 8 }, IBV_QP_EX_WITH_RDMA_WRITE));
	REFUSED(create_plain_qp(pd, cq, (struct efadv_qp_init_attr){ .flags = EFADV_QP_FLAGS_INLINE_WRITE }, IBV_QP_EX_WITH_RDMA_WRITE), EOPNOTSUPP);
}

/* A first-generation card, which also has two sub-CQs. */
SCENARIO(the_oldest_card_has_no_service_levels)
{
	a.pd = ibv_alloc_pd(a.context = open_card());
	a.send_cq = a.receive_cq = ibv_create_cq(a.context, 4, NULL, NULL, 0);
	REFUSED(create_plain_qp(a.pd, a.send_cq, (struct efadv_qp_init_attr){ .sl = 8 }, 0), EINVAL);
	make_ready(a.qp = create_plain_qp(a.pd, a.send_cq, (struct efadv_qp_init_attr){ 0 }, 0), false);
	CHECK(a.mr = ibv_reg_mr(a.pd, a.buffer = map_pages(PAGE, PROT_READ | PROT_WRITE), PAGE, IBV_ACCESS_LOCAL_WRITE));
	aim(&a, address_of(&a));
	/* Eight CQEs fit a CQ of four only if the sends and the receives have a ring each. */
	for (int lap = 0; lap < 3; lap++) {
		for (int i = 0; i < 4; i++) {
			post_receive(&a, i, span(&a, 8 * (1 + i), 8));
			post(&a, IBV_WR_SEND, i, span(&a, 0, 8), 0);
		}
		usleep(50000);
		for (int i = 0; i < 8; i++)
			EQUAL(next_completion(a.send_cq).vendor_err, OK);
	}
}

/* node0 is a P4d, and node1 is not. */
SCENARIO(a_p4d_cannot_read_from_a_later_card)
{
	struct partner partner = fork_onto("node1");
	a.pd = ibv_alloc_pd(a.context = open_card());
	a.send_cq = ibv_create_cq(a.context, 16, NULL, NULL, 0);
	make_ready(a.qp = create_plain_qp(a.pd, a.send_cq, (struct efadv_qp_init_attr){ 0 }, IBV_QP_EX_WITH_RDMA_READ), false);
	a.buffer = map_pages(PAGE, PROT_READ | PROT_WRITE);
	CHECK(a.mr = ibv_reg_mr(a.pd, a.buffer, PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ));
	connect_to(partner, &a);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 8), partner.child ? 12 : OK);
	meet(partner);
	join(partner);
}

/* It prints what the driver offers, for the cases about older systems. */
SCENARIO(features)
{
	struct efadv_device_attr card;
	struct ibv_pd *pd = ibv_alloc_pd(open_card());
	int file = memfd_create("", 0);
	EQUAL(ftruncate(file, PAGE), 0);
	EQUAL(efadv_query_device(pd->context, &card, sizeof(card)), 0);
	printf("%s%s%s%s%s\n", ibv_is_fork_initialized() == IBV_FORK_UNNEEDED ? "fork " : "",
	       ibv_create_cq(pd->context, 16, NULL, ibv_create_comp_channel(pd->context), 0) ? "events " : "",
	       ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, file, 0) ? "dmabuf " : "",
	       card.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE ? "write " : "",
	       card.device_caps & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV ? "unsolicited " : "");
}

/* Only two huge pages are free, so none is left for a copy. */
SCENARIO(a_fork_needs_huge_pages)
{
	const size_t size = 4 << 20;
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
	CHECK(pages != MAP_FAILED && ibv_reg_mr(ibv_alloc_pd(open_card()), pages, size, IBV_ACCESS_LOCAL_WRITE));
	if (getenv("KEEP_FROM_CHILD"))
		EQUAL(madvise(pages, size, MADV_DONTFORK), 0);
	pid_t child = fork();
	if (!child)
		_exit(0);
	printf("fork %s\n", child < 0 ? strerror(errno) : "works");
}

SCENARIO(receives_overflow_their_sub_cq)
{
	enum { DEPTH = 16 };
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_qp_init_attr attributes = { .send_cq = b.send_cq, .recv_cq = ibv_create_cq(b.context, DEPTH, NULL, NULL, 0),
		.cap = { 1, 2 * DEPTH, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER };
	CHECK(b.qp = efadv_create_driver_qp(b.pd, &attributes, EFADV_QP_DRIVER_TYPE_SRD));
	make_ready(b.qp, false);
	aim(&a, address_of(&b));
	for (int i = 0; i <= DEPTH; i++) {
		post_receive(&b, i, span(&b, 8 * i, 8));
		EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), OK);
	}
}

SCENARIO(the_second_card_has_no_srq)
{
	struct endpoint e = open_endpoint((struct options){ .card = 1 });
	REFUSED(ibv_create_srq(e.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } }), EOPNOTSUPP);
}
