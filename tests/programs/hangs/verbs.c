/*
 * verbs KIND: hangs in one way, with an initiator on node0 and a target on node1. With ONE_NODE set, the target
 * is on node0 too. `verbs crowd N` makes N initiators, which all wait for one stopped target.
 */
#include <signal.h>

#include "../scenarios/endpoint.h"

enum { WR_ID = 42, CROWD_NODES = 8 };

static const char *kind;

static bool is(const char *name)
{
	return !strcmp(kind, name);
}

static void sleep_for_ever(void)
{
	for (;;)
		pause();
}

/* It sleeps between polls, so that a crowd leaves some time to the test. */
static void poll_for_ever(struct ibv_cq *cq)
{
	for (;; usleep(20000))
		CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) >= 0);
}

static void await_stop(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, WUNTRACED), child);
	CHECK(WIFSTOPPED(status));
}

static void be_target(struct endpoint *e, struct partner partner)
{
	if (is("unarmed") || is("armed"))
		post_receive(e, 0, span(e, 0, 8));
	meet(partner);
	if (is("stopped"))
		raise(SIGSTOP);
	if (is("failed"))
		exit(3);
	if (is("killed"))
		raise(SIGKILL);
	if (is("ended"))
		exit(0);
	if (is("deadlock") || is("dropped-datagram") || is("lost-datagram"))
		poll_for_ever(e->receive_cq);
	if (is("armed")) {
		/* This takes the event and arms again, and forgets to poll. */
		struct ibv_cq *cq;
		EQUAL(ibv_req_notify_cq(e->receive_cq, 0), 0);
		EQUAL(ibv_get_cq_event(e->channel, &cq, &(void *){ 0 }), 0);
		EQUAL(ibv_req_notify_cq(e->receive_cq, 0), 0);
	}
	sleep_for_ever();
}

static void begin_batch(struct endpoint *e)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, e->mr->lkey, (uintptr_t)e->buffer, 8);
	ibv_wr_set_ud_addr(qp, e->ah, e->peer.qp, QKEY);
}

static void be_initiator(struct endpoint *e, struct partner partner)
{
	meet(partner);
	if (is("stopped"))
		await_stop(partner.child);
	if (is("no-receive") || is("stopped-waiter"))
		post(e, IBV_WR_RDMA_WRITE_WITH_IMM, WR_ID, span(e, 0, 1 << 20), 0);
	if (is("stopped") || is("wrong-cq") || is("write"))
		post(e, IBV_WR_RDMA_WRITE, WR_ID, span(e, 0, 8), 0);
	if (is("send") || is("unarmed") || is("armed") || is("dropped-datagram") || is("lost-datagram"))
		post(e, IBV_WR_SEND, WR_ID, span(e, 0, 8), 0);
	if (is("no-doorbell"))
		begin_batch(e);
	if (is("not-ready")) {
		set_state(e->qp, IBV_QPS_SQD);
		post(e, IBV_WR_SEND, WR_ID, span(e, 0, 8), 0);
	}
	while (is("busy") && outcome(e, IBV_WR_RDMA_WRITE, span(e, 0, 8), 0) == OK)
		usleep(1000);
	if (is("after-error"))
		outcome(e, IBV_WR_RDMA_WRITE, span(e, 0, 8), BUFFER_SIZE);
	if (is("elsewhere"))
		sleep_for_ever();
	poll_for_ever(is("wrong-cq") ? e->receive_cq : e->send_cq);
}

static void crowd(int initiators)
{
	struct partner target = fork_onto("node0");
	struct address address = { 0 };
	if (!target.child) {
		struct endpoint e = open_endpoint((struct options){ 0 });
		address = address_of(&e);
		exchange(target, &address, sizeof(address));
		raise(SIGSTOP);
		sleep_for_ever();
	}
	exchange(target, &address, sizeof(address));
	await_stop(target.child);
	for (int i = 0; i < initiators; i++) {
		char node[32];
		snprintf(node, sizeof(node), "node%d", 1 + i % CROWD_NODES);
		struct partner initiator = fork_onto(node);
		if (initiator.child) {
			close(initiator.socket);
			continue;
		}
		struct endpoint e = open_endpoint((struct options){ 0 });
		aim(&e, address);
		/* Half of them wait for the target, and the other half for those. */
		if (i % 2)
			post(&e, IBV_WR_SEND, WR_ID, span(&e, 0, 8), 0);
		poll_for_ever(e.send_cq);
	}
	sleep_for_ever();
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	kind = argv[1];
	if (is("crowd"))
		crowd(atoi(argv[2]));
	struct partner partner = fork_onto(getenv("ONE_NODE") ? "node0" : "node1");
	bool is_datagram = is("dropped-datagram") || is("lost-datagram");
	struct endpoint e = open_endpoint((struct options){ .datagram = is_datagram, .channel = is("unarmed") || is("armed") });
	connect_to(partner, &e);
	if (partner.child)
		be_initiator(&e, partner);
	else
		be_target(&e, partner);
}
