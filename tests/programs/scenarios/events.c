/* Completion channels. */
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>

#include "endpoint.h"

static bool has_event(const struct endpoint *e, int timeout)
{
	return poll(&(struct pollfd){ e->channel->fd, POLLIN, 0 }, 1, timeout) == 1;
}

static void take_event(const struct endpoint *e)
{
	struct ibv_cq *cq;
	EQUAL(ibv_get_cq_event(e->channel, &cq, &(void *){ 0 }), 0);
	CHECK(cq == e->receive_cq);
	ibv_ack_cq_events(cq, 1);
}

SCENARIO(one_arm_gives_one_event)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .channel = true });
	int epoll = epoll_create1(0);
	EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, b.channel->fd, &(struct epoll_event){ .events = EPOLLIN }), 0);
	EQUAL(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK), 0);
	check_delivery(&a, &b);
	check_delivery(&a, &b);
	CHECK(ibv_get_cq_event(b.channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }) == -1 && errno == EAGAIN);

	EQUAL(ibv_req_notify_cq(b.receive_cq, 0), 0);
	CHECK(!has_event(&b, 0));
	check_delivery(&a, &b);
	check_delivery(&a, &b);
	EQUAL(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, -1), 1);
	take_event(&b);
	check_delivery(&a, &b);
	CHECK(!has_event(&b, 0));

	/* An event that was never read goes with its queue, and does not hold up its destruction. */
	EQUAL(ibv_req_notify_cq(b.receive_cq, 0), 0);
	check_delivery(&a, &b);
	CHECK(has_event(&b, -1));
	EQUAL(ibv_destroy_qp(b.qp), 0);
	EQUAL(ibv_destroy_cq(b.receive_cq), 0);
	CHECK(!has_event(&b, 0));
}

/* Each side arms and then polls, which overwrites the arm in the doorbell. */
SCENARIO(two_sleepers_never_miss_a_wakeup)
{
	enum { ROUNDS = 1000 };
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ .channel = true });
	post_receive(&e, 0, span(&e, 0, 8));
	connect_to(partner, &e);
	for (unsigned round = 0; round < ROUNDS; round++) {
		if (partner.child)
			EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 8, 8), 0), OK);
		for (;;) {
			EQUAL(ibv_req_notify_cq(e.receive_cq, 0), 0);
			if (ibv_poll_cq(e.receive_cq, 1, &(struct ibv_wc){ 0 }))
				break;
			CHECK(has_event(&e, -1));
			take_event(&e);
		}
		post_receive(&e, 0, span(&e, 0, 8));
		if (!partner.child)
			EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 8, 8), 0), OK);
	}
	join(partner);
}
