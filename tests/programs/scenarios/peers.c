/* Several processes, on one card or on two. */
#include <signal.h>

#include "endpoint.h"

/* Both ends keep their queues full of sends and reads, and poll only when they must. */
SCENARIO(two_processes_flood_each_other)
{
	enum { DEPTH = 64, REQUESTS = 4000, SLOT = 32768, SOURCE = DEPTH * SLOT, INBOX = SOURCE + SLOT };
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ .depth = DEPTH });
	unsigned mine = !!partner.child, theirs = !mine, posted = 0, completed = 0, received = 0;
	fill(e.buffer + SOURCE, SLOT, mine);
	for (unsigned slot = 0; slot < DEPTH; slot++)
		post_receive(&e, slot, span(&e, INBOX + slot * MTU, MTU));
	connect_to(partner, &e);

	/* Even slots send and odd ones read; each posts its next request when its last has completed. */
	for (; posted < DEPTH; posted++)
		post(&e, posted % 2 ? IBV_WR_RDMA_READ : IBV_WR_SEND, posted, posted % 2 ? span(&e, posted * SLOT, SLOT) : span(&e, SOURCE, MTU), SOURCE);
	unsigned left[2] = { (REQUESTS - DEPTH) / 2, (REQUESTS - DEPTH) / 2 };
	while (completed < REQUESTS || received < REQUESTS / 2) {
		struct ibv_wc done;
		if (ibv_poll_cq(e.send_cq, 1, &done)) {
			unsigned slot = done.wr_id, is_read = slot % 2;
			EQUAL(done.vendor_err, OK);
			CHECK(!is_read || holds(e.buffer + slot * SLOT, SLOT, theirs));
			memset(e.buffer + slot * SLOT, 0, SLOT);
			completed++;
			if (left[is_read] && left[is_read]--)
				post(&e, is_read ? IBV_WR_RDMA_READ : IBV_WR_SEND, slot, is_read ? span(&e, slot * SLOT, SLOT) : span(&e, SOURCE, MTU), SOURCE);
		}
		if (ibv_poll_cq(e.receive_cq, 1, &done)) {
			CHECK(done.vendor_err == OK && holds(e.buffer + INBOX + done.wr_id * MTU, MTU, theirs));
			memset(e.buffer + INBOX + done.wr_id * MTU, 0, MTU);
			post_receive(&e, done.wr_id, span(&e, INBOX + done.wr_id * MTU, MTU));
			received++;
		}
	}
	meet(partner);
	join(partner);
}

SCENARIO(endless_rnr_delays_no_other_queue_pair)
{
	enum { STALLED = 2048, OTHERS = 2000 };
	struct partner partner = fork_onto("node1");
	struct endpoint stalled = open_endpoint((struct options){ .depth = STALLED });
	struct endpoint free_running = open_endpoint((struct options){ .beside = &stalled, .depth = STALLED });
	for (unsigned i = 0; i < OTHERS; i++)
		post_receive(&free_running, i, span(&free_running, 0, 8));
	connect_to(partner, &stalled);
	connect_to(partner, &free_running);
	if (partner.child) {
		for (unsigned i = 0; i < STALLED; i++)
			post(&stalled, IBV_WR_SEND, i, span(&stalled, 0, MTU), 0);
		for (unsigned i = 0; i < OTHERS; i++)
			EQUAL(outcome(&free_running, IBV_WR_SEND, span(&free_running, 0, 8), 0), OK);
		EQUAL(ibv_poll_cq(stalled.send_cq, 1, &(struct ibv_wc){ 0 }), 0);
	}
	meet(partner);
	for (unsigned i = 0; i < STALLED && !partner.child; i++)
		post_receive(&stalled, i, span(&stalled, 0, MTU));
	for (unsigned i = 0; i < STALLED; i++)
		EQUAL(next_completion(partner.child ? stalled.send_cq : stalled.receive_cq).vendor_err, OK);
	join(partner);
}

/* Both sides do the same things in the same order, even to the addresses. The child makes no call. */
SCENARIO(ones_own_rkey_is_not_the_peers)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	fill(e.buffer, BUFFER_SIZE, !!partner.child);
	connect_to(partner, &e);
	if (partner.child) {
		CHECK(e.peer.qp != e.qp->qp_num);
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 0, BUFFER_SIZE), 0), OK);
		CHECK(holds(e.buffer, BUFFER_SIZE, 0));
		e.peer.rkey = e.mr->rkey;
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 0, 8), 0), BAD_REMOTE_ADDRESS);
	}
	meet(partner);
	join(partner);
}

SCENARIO(a_killed_parent_is_gone_though_its_child_lives)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	post_receive(&e, 0, span(&e, 0, 8));
	connect_to(partner, &e);
	if (!partner.child) {
		if (!fork()) {
			meet(partner);
			meet(partner);
			_exit(0);
		}
		for (;;)
			pause();
	}
	EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 8), 0), OK);
	meet(partner);
	/* This one finds no receive, and is waiting when its destination dies. */
	post(&e, IBV_WR_SEND, 1, span(&e, 0, 8), 0);
	EQUAL(kill(partner.child, SIGKILL), 0);
	EQUAL(status_of(partner.child), 128 + SIGKILL);
	EQUAL(next_completion(e.send_cq).vendor_err, BAD_DEST_QP);
	EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 8), 0), BAD_DEST_QP);
	meet(partner);
}

SCENARIO(a_stopped_peer_answers_when_it_resumes)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	if (partner.child) {
		EQUAL(kill(partner.child, SIGSTOP), 0);
		EQUAL(waitpid(partner.child, NULL, WUNTRACED), partner.child);
		post(&e, IBV_WR_RDMA_READ, 1, span(&e, 0, BUFFER_SIZE), 0);
		usleep(200000);
		EQUAL(ibv_poll_cq(e.send_cq, 1, &(struct ibv_wc){ 0 }), 0);
		EQUAL(kill(partner.child, SIGCONT), 0);
		EQUAL(next_completion(e.send_cq).vendor_err, OK);
	}
	meet(partner);
	join(partner);
}

SCENARIO(many_processes_share_one_card)
{
	enum { PROCESSES = 24 };
	struct partner partners[PROCESSES];
	for (unsigned i = 0; i < PROCESSES; i++) {
		if ((partners[i] = fork_onto("node0")).child)
			continue;
		struct endpoint e = open_endpoint((struct options){ 0 });
		fill(e.buffer, 100000, e.qp->qp_num);
		connect_to(partners[i], &e);
		EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 64), 0), OK);
		meet(partners[i]);
		join(partners[i]);
	}
	struct endpoint e = open_endpoint((struct options){ 0 });
	for (unsigned i = 0; i < PROCESSES; i++) {
		connect_to(partners[i], &e);
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, PAGE, 100000), 0), OK);
		CHECK(holds(e.buffer + PAGE, 100000, e.peer.qp));
	}
	for (unsigned i = 0; i < PROCESSES; i++) {
		post_receive(&e, i, span(&e, 0, 64));
		CHECK(holds(e.buffer, 64, next_completion(e.receive_cq).src_qp));
	}
	for (unsigned i = 0; i < PROCESSES; i++) {
		meet(partners[i]);
		join(partners[i]);
	}
}

enum supply { PDS, CQS, QPS, MRS, SUPPLIES };

static void *make_one(const struct endpoint *e, enum supply supply)
{
	struct ibv_qp_init_attr qp = { .send_cq = e->send_cq, .recv_cq = e->send_cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	switch (supply) {
	case PDS:
		return ibv_alloc_pd(e->context);
	case CQS:
		return ibv_create_cq(e->context, 1, NULL, NULL, 0);
	case QPS:
		return ibv_create_qp(e->pd, &qp);
	default:
		return ibv_reg_mr(e->pd, e->buffer, 1, 0);
	}
}

static unsigned exhaust(const struct endpoint *e, enum supply supply)
{
	unsigned made = 0;
	while (make_one(e, supply))
		made++;
	EQUAL(errno, ENOMEM);
	return made;
}

SCENARIO(limits_hold_across_processes_and_return_at_death)
{
	enum { HELD = 10 };
	const unsigned limit[SUPPLIES] = { 256, 512, 256, 262144 }, per_endpoint[SUPPLIES] = { 1, 2, 1, 1 };
	struct partner partner = fork_onto("node0");
	struct endpoint e = open_endpoint((struct options){ 0 });
	for (unsigned i = 0; i < SUPPLIES * HELD && !partner.child; i++)
		CHECK(make_one(&e, i % SUPPLIES));
	meet(partner);
	while (!partner.child)
		pause();

	for (enum supply supply = 0; supply < SUPPLIES; supply++)
		EQUAL(exhaust(&e, supply), limit[supply] - HELD - 2 * per_endpoint[supply]);
	EQUAL(kill(partner.child, SIGKILL), 0);
	EQUAL(status_of(partner.child), 128 + SIGKILL);
	for (enum supply supply = 0; supply < SUPPLIES; supply++)
		EQUAL(exhaust(&e, supply), HELD + per_endpoint[supply]);
}
