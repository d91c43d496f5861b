/*
 * Small programs that pass on a perfect card, each with one bug that only a fault brings out.
 * `planted NAME` runs one, and `planted NAME corrected` its twin. A failed check is a clean exit with status 1.
 */
#include "scenarios/endpoint.h"

#include <poll.h>
#include <stdatomic.h>

#define PROGRAM(name) __attribute__((noinline)) static void name(void)

enum { MESSAGES = 16, LENGTH = 64, LARGE = 256 << 10 };

static bool corrected;
static struct endpoint a, b;

static void drain(struct endpoint *endpoint, int requests)
{
	while (requests--)
		EQUAL(next_completion(endpoint->send_cq).vendor_err, OK);
}

PROGRAM(assumes_that_messages_keep_their_order)
{
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < MESSAGES; i++)
		post_receive(&b, i, span(&b, i, 1));
	for (int i = 0; i < MESSAGES; i++) {
		a.buffer[i] = i;
		post(&a, IBV_WR_SEND, i, span(&a, i, 1), 0);
	}
	drain(&a, MESSAGES);
	unsigned seen = 0;
	for (int i = 0; i < MESSAGES; i++) {
		uint8_t number = b.buffer[next_completion(b.receive_cq).wr_id];
		seen |= 1 << number;
		CHECK(corrected || number == i);
	}
	EQUAL(seen, (1 << MESSAGES) - 1);
}

PROGRAM(announces_a_write_before_it_has_completed)
{
	open_pair(&a, &b, (struct options){ 0 });
	fill(a.buffer, LENGTH, 1);
	post_receive(&b, 0, span(&b, PAGE, 1));
	post(&a, IBV_WR_RDMA_WRITE, 1, span(&a, 0, LENGTH), 0);
	if (corrected)
		drain(&a, 1);
	post(&a, IBV_WR_SEND, 2, span(&a, PAGE, 1), 0);
	struct ibv_wc completion;
	while (!ibv_poll_cq(b.receive_cq, 1, &completion))
		CHECK(!ibv_poll_cq(a.send_cq, 1, &completion) || !completion.vendor_err);
	CHECK(holds(b.buffer, LENGTH, 1));
}

PROGRAM(says_that_it_is_ready_before_it_posts)
{
	atomic_int *ready = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct partner partner = fork_onto("node1");
	a = open_endpoint((struct options){ .no_rnr_retry = true });
	connect_to(partner, &a);
	if (partner.child) {
		while (!*ready)
			EQUAL(poll(&(struct pollfd){ partner.socket, 0, 0 }, 1, 1), 0);
		usleep(20000);
		EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, LENGTH), 0), OK);
	} else {
		*ready = !corrected;
		post_receive(&a, 0, span(&a, 0, LENGTH));
		*ready = true;
	}
	meet(partner);
	join(partner);
}

PROGRAM(does_not_check_a_registration)
{
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_mr *mr = ibv_reg_mr(a.pd, a.buffer, PAGE, 0);
	CHECK(!corrected || mr);
	post_receive(&b, 0, span(&b, 0, LENGTH));
	EQUAL(outcome(&a, IBV_WR_SEND, (struct ibv_sge){ (uintptr_t)a.buffer, LENGTH, mr->lkey }, 0), OK);
}

PROGRAM(does_not_check_a_completion)
{
	open_pair(&a, &b, (struct options){ 0 });
	post_receive(&b, 0, span(&b, 0, LENGTH));
	uint32_t status = outcome(&a, IBV_WR_SEND, span(&a, 0, LENGTH), 0);
	CHECK(!corrected || status == OK);
	EQUAL(next_completion(b.receive_cq).byte_len, LENGTH);
}

PROGRAM(makes_do_with_no_qp_at_all)
{
	struct ibv_context *context = open_card();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
	CHECK(pd && cq);
	struct ibv_qp_init_attr attributes = { .send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	volatile int count = 0;
	while (count < 4 && ibv_create_qp(pd, &attributes))
		count++;
	CHECK(!corrected || count);
	printf("each QP carries %d messages\n", MESSAGES / count);
}

struct session {
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	const char *name;
};

static struct session *begin_session(void)
{
	struct session *session = calloc(1, sizeof(*session));
	session->name = "the session";
	CHECK(session->pd = ibv_alloc_pd(open_card()));
	session->cq = ibv_create_cq(session->pd->context, 8, NULL, NULL, 0);
	return session;
}

/* The compiler must not see that this frees its argument. */
__attribute__((noipa)) static void end_session(struct session *session)
{
	if (session->cq)
		ibv_destroy_cq(session->cq);
	session->cq = NULL;
	free(session);
}

PROGRAM(uses_what_an_error_path_has_freed)
{
	struct session *session = begin_session();
	if (!session->cq) {
		if (!corrected)
			end_session(session);
		fprintf(stderr, "%s has no CQ\n", session->name);
		_exit(1);
	}
	end_session(session);
	_exit(0);
}

PROGRAM(frees_twice_on_an_error_path)
{
	void *volatile name = strdup("a buffer's name");
	a = open_endpoint((struct options){ 0 });
	struct ibv_mr *mr = ibv_reg_mr(a.pd, name, 1, 0);
	if (mr)
		EQUAL(ibv_dereg_mr(mr), 0);
	else if (!corrected)
		free(name);
	free(name);
	close_endpoint(&a);
}

PROGRAM(leaks_on_an_error_path)
{
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 3; i++) {
		void *volatile request = malloc(LENGTH);
		if (outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, LENGTH), 0) == OK || corrected)
			free(request);
	}
	close_endpoint(&a);
	close_endpoint(&b);
}

PROGRAM(deregisters_while_requests_are_on_their_way)
{
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 4; i++)
		post(&a, IBV_WR_RDMA_READ, i, span(&a, i * LARGE, LARGE), 0);
	bool has_failed = false;
	for (int i = 0; i < 4 && (corrected || !has_failed); i++)
		has_failed |= next_completion(a.send_cq).vendor_err != OK;
	EQUAL(ibv_dereg_mr(a.mr), 0);
	CHECK(!has_failed);
}

PROGRAM(waits_for_a_peer_that_has_died)
{
	struct partner partner = fork_onto("node1");
	a = open_endpoint((struct options){ 0 });
	post_receive(&a, 0, span(&a, 0, LENGTH));
	connect_to(partner, &a);
	if (!partner.child)
		EQUAL(outcome(&a, IBV_WR_SEND, span(&a, PAGE, LENGTH), 0), OK);
	struct pollfd socket = { partner.socket, 0, 0 };
	while (partner.child && !ibv_poll_cq(a.receive_cq, 1, &(struct ibv_wc){ 0 }))
		CHECK(!corrected || !poll(&socket, 1, 0));
	meet(partner);
	join(partner);
}

/* It needs two cards. */
PROGRAM(never_gives_up_a_rail)
{
	struct partner partner = fork_onto("node1");
	struct endpoint rails[2];
	for (int i = 0; i < 2; i++) {
		rails[i] = open_endpoint((struct options){ .card = i });
		connect_to(partner, &rails[i]);
	}
	for (int i = 0; partner.child && i < 2; i++) {
		uint32_t status;
		do
			status = outcome(&rails[i], IBV_WR_RDMA_WRITE, span(&rails[i], 0, LENGTH), 0);
		while (!corrected && i == 1 && (status == UNREACHABLE || status == UNRESPONSIVE));
		if (status != OK)
			EQUAL(outcome(&rails[!i], IBV_WR_RDMA_WRITE, span(&rails[!i], 0, LENGTH), 0), OK);
	}
	meet(partner);
	join(partner);
}

int main(int argc, char **argv)
{
#define ROW(name) { #name, name }
	static const struct {
		const char *name;
		void (*run)(void);
	} programs[] = {
		ROW(assumes_that_messages_keep_their_order),
		ROW(announces_a_write_before_it_has_completed),
		ROW(says_that_it_is_ready_before_it_posts),
		ROW(does_not_check_a_registration),
		ROW(does_not_check_a_completion),
		ROW(makes_do_with_no_qp_at_all),
		ROW(uses_what_an_error_path_has_freed),
		ROW(frees_twice_on_an_error_path),
		ROW(leaks_on_an_error_path),
		ROW(deregisters_while_requests_are_on_their_way),
		ROW(waits_for_a_peer_that_has_died),
		ROW(never_gives_up_a_rail),
	};
	corrected = argc > 2;
	for (size_t i = 0; argc > 1 && i < sizeof(programs) / sizeof(programs[0]); i++) {
		if (!strcmp(argv[1], programs[i].name)) {
			programs[i].run();
			return 0;
		}
	}
	return 2;
}
