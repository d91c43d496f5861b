/* Each asks for its own faults, as a user's test would, and checks how the cards take them. */
#include <signal.h>
#include <sys/resource.h>
#include <time.h>

#include "endpoint.h"

#if HAS_WRITE
#define FAULT(arguments) EQUAL(system("softefa fault " arguments " >/dev/null"), 0)

static double seconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static void check_outcome(struct endpoint *e, enum ibv_wc_status status, enum vendor_err code)
{
	post(e, IBV_WR_RDMA_WRITE, 1, span(e, 0, 8), 0);
	struct ibv_wc completion = next_completion(e->send_cq);
	EQUAL(completion.vendor_err, code);
	EQUAL(completion.status, status);
}

SCENARIO(a_peer_that_falls_silent_gives_13_and_a_strange_one_15)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add block timeout=100ms");
	check_outcome(&a, IBV_WC_RESP_TIMEOUT_ERR, UNREACHABLE);
	FAULT("clear 1");
	check_outcome(&a, IBV_WC_SUCCESS, OK);
	FAULT("add block");
	/* More than a window, and all fail together. */
	for (int i = 0; i < 200; i++)
		post(&a, IBV_WR_RDMA_WRITE, i, span(&a, 0, 8), 0);
	for (int i = 0; i < 200; i++)
		EQUAL(next_completion(a.send_cq).vendor_err, UNRESPONSIVE);
	CHECK(port_counter(&a, "unresponsive_remote_events") >= 2);
	FAULT("clear");
	check_delivery(&a, &b);
}

SCENARIO(a_partition_that_heals_in_time_goes_unnoticed)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add block,after=1,for=300ms");
	check_delivery(&a, &b);
	EQUAL(port_counter(&a, "retrans_pkts"), 0);
	const double start = seconds();
	check_delivery(&a, &b);
	CHECK(seconds() - start >= 0.3);
	CHECK(port_counter(&a, "retrans_pkts") > 0);
	EQUAL(port_counter(&a, "unresponsive_remote_events"), 0);
}

SCENARIO(a_one_way_block_delivers_once_and_fails_the_sender)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	for (int i = 0; i < 2; i++)
		post_receive(&e, i, span(&e, 0, 8));
	connect_to(partner, &e);
	if (partner.child) {
		FAULT("add block,from=node1,to=node0 timeout=100ms");
		EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 8), 0), UNREACHABLE);
	}
	meet(partner);
	EQUAL(ibv_poll_cq(e.receive_cq, 2, (struct ibv_wc[2]){ 0 }), !partner.child);
	join(partner);
}

SCENARIO(a_blocked_destination_holds_up_no_other)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	if (partner.child) {
		FAULT("add block,node=node1 timeout=60min");
		for (int i = 0; i < 200; i++)
			post(&e, IBV_WR_RDMA_WRITE, i, span(&e, 0, 8), 0);
		aim(&e, address_of(&e));
		check_delivery(&e, &e);
		FAULT("clear");
		for (int i = 0; i < 200; i++)
			EQUAL(next_completion(e.send_cq).vendor_err, OK);
	}
	meet(partner);
	join(partner);
}

SCENARIO(a_stopped_peer_outlasts_the_time_out)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	if (partner.child) {
		FAULT("add chaos timeout=200ms");
		EQUAL(kill(partner.child, SIGSTOP), 0);
		EQUAL(waitpid(partner.child, NULL, WUNTRACED), partner.child);
		post(&e, IBV_WR_RDMA_WRITE, 1, span(&e, 0, 1 << 20), 0);
		sleep(1);
		EQUAL(kill(partner.child, SIGCONT), 0);
		EQUAL(next_completion(e.send_cq).vendor_err, OK);
	}
	meet(partner);
	join(partner);
}

SCENARIO(a_status_is_injected_on_the_nth_operation)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add status=7,op=write,nth=2");
	check_delivery(&a, &b);
	check_outcome(&a, IBV_WC_SUCCESS, OK);
	check_outcome(&a, IBV_WC_REM_ACCESS_ERR, BAD_REMOTE_ADDRESS);
	check_outcome(&a, IBV_WC_SUCCESS, OK);
}

SCENARIO(a_late_receive_holds_up_its_caller)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add late=100ms,nth=1");
	check_outcome(&a, IBV_WC_SUCCESS, OK);
	double start = seconds();
	check_delivery(&a, &b);
	CHECK(seconds() - start >= 0.1);
}

SCENARIO(a_rule_kills_a_peer_at_its_nth_request)
{
	FAULT("add kill,node=node1,op=write,nth=3");
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	while (!partner.child)
		pause();
	EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 0, 8), 0), OK);
	check_outcome(&e, IBV_WC_SUCCESS, OK);
	check_outcome(&e, IBV_WC_SUCCESS, OK);
	CHECK(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, 8), 0) != OK);
	EQUAL(status_of(partner.child), 128 + SIGKILL);
}

SCENARIO(delay_and_rate_take_their_time)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add delay=50ms,op=send rate=80Mbps,op=read");
	double start = seconds();
	check_delivery(&a, &b);
	CHECK(seconds() - start >= 0.1);
	start = seconds();
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 1000000), 0), OK);
	CHECK(seconds() - start >= 0.1);
}

SCENARIO(datagrams_are_lost_in_silence_and_never_repeated)
{
	enum { COUNT = 200 };
	struct endpoint a, b;
	struct ibv_wc arrivals[COUNT];
	open_pair(&a, &b, (struct options){ .datagram = true });
	for (int i = 0; i < COUNT; i++)
		post_receive(&b, i, span(&b, 0, 100));
	FAULT("add loss=50%,duplicate=100% --seed 1");
	for (int i = 0; i < COUNT; i++)
		EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), OK);
	EQUAL(port_counter(&a, "retrans_pkts"), 0);
	int arrived = ibv_poll_cq(b.receive_cq, COUNT, arrivals);
	CHECK(arrived > COUNT / 4 && arrived < 3 * COUNT / 4);
}

SCENARIO(large_transfers_stay_intact_under_heavy_faults)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add loss=20%,duplicate=20%,reorder=50%");
	for (unsigned round = 0; round < 5; round++) {
		const size_t length = (1 << 20) + round;
		fill(a.buffer + 3, length, round);
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 3, length), 5), OK);
		EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 2 << 20, length), 5), OK);
		CHECK(holds(a.buffer + (2 << 20), length, round));
	}
	EQUAL(port_counter(&a, "rdma_write_recv_bytes"), port_counter(&a, "rdma_write_bytes"));
	CHECK(port_counter(&a, "retrans_bytes") > 0);
}

SCENARIO(a_small_write_overtakes_a_large_one_with_no_rule)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	post_receive(&b, 1, span(&b, 0, 0));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	for (qp->wr_id = 0; qp->wr_id < 2; qp->wr_id++) {
		if (qp->wr_id)
			ibv_wr_rdma_write_imm(qp, a.peer.rkey, a.peer.buffer + (2 << 20), 0);
		else
			ibv_wr_rdma_write(qp, a.peer.rkey, a.peer.buffer);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, qp->wr_id ? 8 : 1 << 20);
		ibv_wr_set_ud_addr(qp, a.ah, a.peer.qp, QKEY);
	}
	EQUAL(ibv_wr_complete(qp), 0);
	struct ibv_wc first = next_completion(a.send_cq);
	CHECK(first.wr_id == 1 && first.status == IBV_WC_SUCCESS);
}

SCENARIO(a_peer_killed_during_a_transfer_gives_8_and_then_9)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	if (!partner.child) {
		/* The card answers a packet before it takes the next. */
		while (!__atomic_load_n(e.buffer + MTU, __ATOMIC_ACQUIRE))
			;
		raise(SIGKILL);
	}
	FAULT("add delay=1min,after=2");
	memset(e.buffer, 1, 1 << 20);
	EQUAL(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, 1 << 20), 0), ABORTED);
	EQUAL(status_of(partner.child), 128 + SIGKILL);
	FAULT("clear");
	check_outcome(&e, IBV_WC_REM_INV_RD_REQ_ERR, BAD_DEST_QP);
}

SCENARIO(unsolicited_writes_overrun_a_small_cq)
{
	struct endpoint a = open_endpoint((struct options){ .unsolicited = true });
	struct endpoint b = open_endpoint((struct options){ .unsolicited = true, .depth = 4 });
	aim(&a, address_of(&b));
	aim(&b, address_of(&a));
	for (int i = 0; i < 20; i++)
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 0, 8), 0), i < b.receive_cq->cqe ? OK : ABORTED);
	EQUAL(ibv_poll_cq(b.receive_cq, 20, (struct ibv_wc[20]){ 0 }), b.receive_cq->cqe);
}

SCENARIO(commands_fail_or_stall_and_limits_fall)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	FAULT("add admin=alloc_pd,fail=EINVAL,nth=2 admin=query_qp,stall=100ms");
	CHECK(ibv_alloc_pd(a.context));
	REFUSED(ibv_alloc_pd(a.context), EINVAL);
	struct ibv_pd *pd = ibv_alloc_pd(a.context);
	const double start = seconds();
	EQUAL(state_of(a.qp), IBV_QPS_RTS);
	CHECK(pd && seconds() - start >= 0.1);

	/* The two endpoints have 8 MiB. */
	FAULT("add max-qp=2,max-ah=2,max-pages=$(((8 << 20) / $(getconf PAGESIZE) + 2))");
	struct ibv_qp_init_attr qp = { .send_cq = a.send_cq, .recv_cq = a.send_cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	REFUSED(ibv_create_qp(a.pd, &qp), ENOMEM);
	REFUSED(create_ah(pd, a.peer.gid), ENOMEM);
	REFUSED(ibv_reg_mr(a.pd, a.buffer, 3 * PAGE, 0), ENOMEM);
	CHECK(ibv_reg_mr(a.pd, a.buffer, 2 * PAGE, 0));
	FAULT("clear");
	CHECK(ibv_create_qp(a.pd, &qp));
	check_delivery(&a, &b);
}
#endif

SCENARIO(the_locked_memory_limit_holds_on_request)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_card());
	uint8_t *pages = map_pages(32 * PAGE, PROT_READ);
	EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 16 * PAGE, 16 * PAGE }), 0);
	EQUAL(ibv_dereg_mr(ibv_reg_mr(pd, pages, 32 * PAGE, 0)), 0);
	EQUAL(system("softefa fault add memlock >/dev/null"), 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, pages, 16 * PAGE, 0);
	REFUSED(ibv_reg_mr(pd, pages, 1, 0), ENOMEM);
	EQUAL(ibv_dereg_mr(mr), 0);
	CHECK(ibv_reg_mr(pd, pages, 1, 0));
}
