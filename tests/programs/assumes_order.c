/* Wrong for EFA in the way that its argument names. It exits with 1 once that shows. */
#include "scenarios/endpoint.h"

enum { ROUNDS = 200 };

/* A large and a small receive, for a large and a small message. */
static void messages(struct endpoint *a, struct endpoint *b)
{
	for (unsigned i = 0; i < 2; i++)
		post_receive(b, i, span(b, 0, i ? 8 : 1000));
	for (unsigned i = 0; i < 2; i++)
		post(a, IBV_WR_SEND, i, span(a, 0, i ? 8 : 1000), 0);
	for (unsigned i = 0; i < 2; i++) {
		EQUAL(next_completion(b->receive_cq).vendor_err, OK);
		next_completion(a->send_cq);
	}
}

/* Takes the last byte of a write for a sign that all have come. */
static void last_byte(struct endpoint *a, struct endpoint *b, uint8_t value)
{
	const size_t length = 8 * MTU;
	memset(a->buffer, value, length);
	post(a, IBV_WR_RDMA_WRITE, 0, span(a, 0, length), 0);
	while (__atomic_load_n(&b->buffer[length - 1], __ATOMIC_ACQUIRE) != value)
		ibv_poll_cq(b->receive_cq, 1, &(struct ibv_wc){ 0 });
	CHECK(!memcmp(a->buffer, b->buffer, length - MTU));
	next_completion(a->send_cq);
}

int main(int argc, char **argv)
{
	struct endpoint a, b;
	EQUAL(argc, 2);
	open_pair(&a, &b, (struct options){ 0 });
	for (unsigned round = 1; round <= ROUNDS; round++) {
		if (!strcmp(argv[1], "messages"))
			messages(&a, &b);
		else
			last_byte(&a, &b, round);
	}
	return 0;
}
