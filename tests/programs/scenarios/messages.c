/* The forms that a request can take, and what its completions say. */
#include "endpoint.h"

static void send_list(struct endpoint *e, struct ibv_sge *list, int count, unsigned flags)
{
	struct ibv_send_wr *bad, request = {
		.sg_list = list, .num_sge = count, .opcode = IBV_WR_SEND_WITH_IMM, .send_flags = flags,
		.imm_data = 0x11223344, .wr.ud = { e->ah, e->peer.qp, QKEY },
	};
	EQUAL(ibv_post_send(e->qp, &request, &bad), 0);
	EQUAL(next_completion(e->send_cq).status, IBV_WC_SUCCESS);
}

SCENARIO(sends_gather_scatter_and_carry_immediate_data)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	fill(a.buffer, MTU, 1);
	memcpy(a.buffer + 65536, a.buffer + 1000, MTU - 1000);
	struct ibv_sge into[] = { span(&b, 0, 7), span(&b, 7, 5000), span(&b, 5007, 5000) };
	struct ibv_recv_wr *bad, receive = { .wr_id = 9, .sg_list = into, .num_sge = 3 };
	EQUAL(ibv_post_recv(b.qp, &receive, &bad), 0);
	send_list(&a, (struct ibv_sge[]){ span(&a, 0, 1000), span(&a, 65536, MTU - 1000) }, 2, 0);

	struct ibv_wc got = next_completion(b.receive_cq);
	struct efadv_ah_attr sender;
	EQUAL(efadv_query_ah(b.ah, &sender, sizeof(sender)), 0);
	CHECK(got.wr_id == 9 && got.opcode == IBV_WC_RECV && got.byte_len == MTU && got.slid == sender.ahn);
	CHECK(got.wc_flags & IBV_WC_WITH_IMM && got.imm_data == 0x11223344 && got.src_qp == a.qp->qp_num);
	CHECK(holds(b.buffer, MTU, 1) && !b.buffer[MTU]);

	uint8_t unregistered[32];
	fill(unregistered, 32, 2);
	post_receive(&b, 10, span(&b, 0, 32));
	send_list(&a, &(struct ibv_sge){ (uintptr_t)unregistered, 32, 0 }, 1, IBV_SEND_INLINE);
	CHECK(next_completion(b.receive_cq).byte_len == 32 && holds(b.buffer, 32, 2));
}

SCENARIO(datagrams_land_after_the_grh_or_vanish)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .datagram = true });
	uint64_t drops = port_counter(&b, "rx_drops");
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 100), 0), OK);
	while (port_counter(&b, "rx_drops") == drops)
		;
	fill(a.buffer, 200, 1);
	post_receive(&b, 1, span(&b, 0, GRH + 200));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 200), 0), OK);
	EQUAL(next_completion(b.receive_cq).byte_len, GRH + 200);
	CHECK(holds(b.buffer + GRH, 200, 1));
}

static struct ibv_cq_ex *start_poll(struct ibv_cq *cq)
{
	while (ibv_start_poll((struct ibv_cq_ex *)cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT)
		;
	return (struct ibv_cq_ex *)cq;
}

SCENARIO(a_sender_without_a_handle_is_named_by_its_gid)
{
	struct endpoint a = open_endpoint((struct options){ 0 }), b = open_endpoint((struct options){ .source_gid = true });
	aim(&a, address_of(&b));
	post_receive(&b, 1, span(&b, 0, 8));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), OK);
	union ibv_gid source, expected = address_of(&a).gid;
	struct ibv_cq_ex *cq = start_poll(b.receive_cq);
	EQUAL(ibv_wc_read_slid(cq), 0xffff);
	EQUAL(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &source), 0);
	EQUAL(memcmp(&source, &expected, sizeof(source)), 0);
}

SCENARIO(a_queue_pair_may_lack_a_receive_queue)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .send_only = true, .no_rnr_retry = true });
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), RNR);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), OK);
}

SCENARIO(the_counters_in_sysfs_are_live)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	const struct {
		const char *name;
		uint64_t growth;
	} expected[] = {
		{ "send_wrs", 1 }, { "send_bytes", 100 }, { "recv_wrs", 1 }, { "recv_bytes", 100 },
		{ "rdma_read_wrs", 2 }, { "rdma_read_bytes", 20000 }, { "rdma_read_resp_bytes", 20000 },
		{ "rdma_read_wr_err", 1 }, { "tx_bytes", 20100 }, { "rx_bytes", 20100 },
	};
	enum { COUNT = sizeof(expected) / sizeof(expected[0]) };
	uint64_t before[COUNT];
	for (size_t i = 0; i < COUNT; i++)
		before[i] = port_counter(&a, expected[i].name);
	check_delivery(&a, &b);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 20000), 0), OK);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), BUFFER_SIZE), BAD_REMOTE_ADDRESS);
	for (size_t i = 0; i < COUNT; i++)
		check_equal(port_counter(&a, expected[i].name) - before[i], expected[i].growth, expected[i].name, __FILE__, __LINE__);
}

#if HAS_WRITE
SCENARIO(a_write_with_immediate_data_completes_after_all_its_bytes)
{
	enum { LENGTH = 3000001 };
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	fill(a.buffer, LENGTH, 1);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, LENGTH), 3), OK);
	CHECK(holds(b.buffer + 3, LENGTH, 1) && !b.buffer[2] && !b.buffer[3 + LENGTH]);
	EQUAL(ibv_poll_cq(b.receive_cq, 1, &(struct ibv_wc){ 0 }), 0);

	fill(a.buffer, LENGTH, 2);
	post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 42, span(&a, 0, LENGTH), 0);
	post_receive(&b, 8, span(&b, 0, 0));
	struct ibv_wc got = next_completion(b.receive_cq);
	CHECK(got.wr_id == 8 && got.opcode == IBV_WC_RECV_RDMA_WITH_IMM && got.byte_len == LENGTH && got.imm_data == 42);
	CHECK(holds(b.buffer, LENGTH, 2));
	EQUAL(next_completion(a.send_cq).opcode, IBV_WC_RDMA_WRITE);
}

SCENARIO(an_unsolicited_write_needs_no_receive_but_both_ends_must_agree)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .unsolicited = true, .no_rnr_retry = true });
	fill(a.buffer, 64, 1);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 0, 64), 0), OK);
	struct ibv_cq_ex *cq = start_poll(b.receive_cq);
	CHECK(efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(cq)) && holds(b.buffer, 64, 1));
	ibv_end_poll(cq);

	struct endpoint plain = open_endpoint((struct options){ .beside = &b });
	a.peer.qp = plain.qp->qp_num;
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 0, 64), 0), FEATURE_MISMATCH);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 64), 0), OK);
}
#endif

#if HAS_RAW_QUEUES
SCENARIO(wide_requests_carry_eighty_inline_bytes)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .wide = true, .depth = 4 });
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	uint8_t bytes[80];
	for (unsigned round = 0; round < 10; round++) {
		fill(bytes, 80, round);
		post_receive(&b, 1, span(&b, 0, 80));
		send_list(&a, &(struct ibv_sge){ (uintptr_t)bytes, 80, 0 }, 1, IBV_SEND_INLINE);
		CHECK(next_completion(b.receive_cq).byte_len == 80 && holds(b.buffer, 80, round));

		ibv_wr_start(qp);
		ibv_wr_rdma_write(qp, a.peer.rkey, a.peer.buffer + 1000);
		ibv_wr_set_inline_data(qp, bytes, 80);
		ibv_wr_set_ud_addr(qp, a.ah, a.peer.qp, QKEY);
		EQUAL(ibv_wr_complete(qp), 0);
		CHECK(next_completion(a.send_cq).status == IBV_WC_SUCCESS && holds(b.buffer + 1000, 80, round));
	}
}
#endif
