/* Correct programs that look like misuse, and misuse that is hard to see. Each is a scenario for scenarios/main.c. */
#include <signal.h>

#include "scenarios/endpoint.h"

enum { LARGE = 5 * MTU, ROUNDS = 24, DEPTH = 8 };

/* Under --check a request leaves when its program polls. */
static void poll_in_vain(struct ibv_cq *cq)
{
	EQUAL(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }), 0);
}

static void receive(struct endpoint *e, uint32_t length, unsigned seed)
{
	post_receive(e, 1, span(e, 0, MTU));
	EQUAL(next_completion(e->receive_cq).byte_len, length);
	CHECK(holds(e->buffer, length, seed));
}

/* The sender hears through a socket that the message is there, and does not wait for its own completion. */
SCENARIO(reuse_after_the_receipt)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	for (unsigned round = 0; round < ROUNDS; round++) {
		const uint32_t length = round % 2 ? LARGE : 100;
		if (!partner.child) {
			receive(&e, length, round);
			meet(partner);
			continue;
		}
		uint8_t *buffer = map_pages(length, PROT_READ | PROT_WRITE);
		struct ibv_mr *mr = ibv_reg_mr(e.pd, buffer, length, 0);
		fill(buffer, length, round);
		post(&e, round % 2 ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND, 1, (struct ibv_sge){ (uintptr_t)buffer, length, mr->lkey }, 0);
		poll_in_vain(e.receive_cq);
		meet(partner);
		memset(buffer, 0, length);
		if (round % 3 == 1)
			EQUAL(munmap(buffer, length), 0);
		if (round % 3 == 2)
			EQUAL(ibv_dereg_mr(mr), 0);
		EQUAL(next_completion(e.send_cq).vendor_err, OK);
	}
	if (partner.child)
		post(&e, IBV_WR_SEND, 1, span(&e, 0, 0), 0);
	else
		receive(&e, 0, 0);
	meet(partner);
	EQUAL(ibv_destroy_ah(e.ah), 0);
	join(partner);
}

/* The buffer changes after the card has read it, and before the target has it. */
static void change_in_flight(bool stops_target)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	if (partner.child) {
		if (stops_target) {
			EQUAL(kill(partner.child, SIGSTOP), 0);
			EQUAL(waitpid(partner.child, NULL, WUNTRACED), partner.child);
		}
		post(&e, IBV_WR_RDMA_WRITE, 1, span(&e, 0, LARGE), 0);
		poll_in_vain(e.receive_cq);
		e.buffer[LARGE / 2]++;
		for (int i = 0; i < 100; i++)
			poll_in_vain(e.receive_cq);
		EQUAL(kill(partner.child, SIGCONT), 0);
		EQUAL(next_completion(e.send_cq).vendor_err, OK);
	}
	meet(partner);
	join(partner);
}

SCENARIO(change_before_the_arrival)
{
	change_in_flight(false);
}

SCENARIO(change_while_the_target_is_stopped)
{
	change_in_flight(true);
}

static struct endpoint sender, target;

/* The target's CQ has 2 * DEPTH entries. */
static void open_small_cq(void)
{
	sender = open_endpoint((struct options){ .unsolicited = true });
	target = open_endpoint((struct options){ .unsolicited = true, .depth = DEPTH });
	aim(&sender, address_of(&target));
	aim(&target, address_of(&sender));
}

static void notify(int times)
{
	while (times--)
		EQUAL(outcome(&sender, IBV_WR_RDMA_WRITE_WITH_IMM, span(&sender, 0, 8), 0), OK);
}

/* A write is acknowledged before its CQE is written, but the next write only after that. */
static void notify_and_wait(int times)
{
	notify(times);
	EQUAL(outcome(&sender, IBV_WR_RDMA_WRITE, span(&sender, 0, 8), 0), OK);
}

static void overflow(void)
{
	EQUAL(outcome(&sender, IBV_WR_RDMA_WRITE_WITH_IMM, span(&sender, 0, 8), 0), ABORTED);
}

/* libefa rings the doorbell only if the batch ends before the CQ is empty. */
static int poll_batch(int most)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)target.receive_cq;
	int found = 1;
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }), 0);
	while (found < most && !ibv_next_poll(cq))
		found++;
	ibv_end_poll(cq);
	return found;
}

SCENARIO(batches_that_empty_the_cq)
{
	open_small_cq();
	notify_and_wait(1);
	EQUAL(poll_batch(1), 1);
	for (int round = 0; round < ROUNDS; round++) {
		notify_and_wait(2 * DEPTH);
		EQUAL(poll_batch(1000), 2 * DEPTH);
	}
}

SCENARIO(a_cq_that_the_program_reads_itself)
{
	struct efadv_cq_attr ring;
	open_small_cq();
	poll_in_vain(target.receive_cq);
	EQUAL(efadv_query_cq(target.receive_cq, &ring, sizeof(ring)), 0);
	for (unsigned i = 0; i < 5 * ring.num_entries; i++) {
		notify_and_wait(1);
		const uint8_t *flags = &ring.buffer[i % ring.num_entries * ring.entry_size + 3];
		EQUAL(__atomic_load_n(flags, __ATOMIC_ACQUIRE) & 1, !(i & ring.num_entries));
	}
}

SCENARIO(batches_that_fall_behind)
{
	open_small_cq();
	notify(2 * DEPTH);
	EQUAL(poll_batch(3), 3);
	notify(3);
	overflow();
}

SCENARIO(a_flood_after_an_empty_poll)
{
	open_small_cq();
	poll_in_vain(target.receive_cq);
	notify(2 * DEPTH);
	overflow();
}

/* After two laps the phase is right again, so the poll finds an entry and writes its index. */
SCENARIO(a_poll_that_is_two_laps_late)
{
	open_small_cq();
	notify(1);
	next_completion(target.receive_cq);
	notify(5 * DEPTH);
	next_completion(target.receive_cq);
	notify(1);
}
