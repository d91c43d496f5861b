/* Threaded programs for ThreadSanitizer: a correct one, and its twins with races. */
#include "../scenarios/endpoint.h"

#include <pthread.h>

enum { THREADS = 4, ROUNDS = 100, HANDED_OVER = 200, LENGTH = 20000 };

static struct endpoint sender, receiver;
static bool has_race;
static int unguarded, notes[HANDED_OVER];

static void run_all(int count, void *(*work[])(void *))
{
	pthread_t threads[THREADS + 3];
	for (int i = 0; i < count; i++)
		EQUAL(pthread_create(&threads[i], NULL, work[i], NULL), 0);
	for (int i = 0; i < count; i++)
		EQUAL(pthread_join(threads[i], NULL), 0);
}

/* Has its own contexts, and reuses its buffers as soon as it may. */
static void *work_alone(void *unused)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	for (unsigned round = 0; round < ROUNDS; round++) {
		check_delivery(&a, &b);
		fill(a.buffer, LENGTH, round);
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, LENGTH), 1 << 20), OK);
		EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, LENGTH, LENGTH), 1 << 20), OK);
		CHECK(holds(a.buffer + LENGTH, LENGTH, round));
		EQUAL(ibv_dereg_mr(ibv_reg_mr(a.pd, a.buffer, 64, all_access())), 0);
		if (has_race)
			unguarded++;
	}
	close_endpoint(&a);
	close_endpoint(&b);
	return unused;
}

/* Nothing but the card orders these three: one posts, one reaps the sends, and one receives. */
static void *post_all(void *unused)
{
	for (int round = 0; round < HANDED_OVER; round++) {
		notes[round] = round + 1;
		fill(sender.buffer + round * 100, 100, round);
		post(&sender, IBV_WR_SEND, round, span(&sender, round * 100, 100), 0);
	}
	return unused;
}

static void *reap_all(void *unused)
{
	for (int round = 0; round < HANDED_OVER; round++)
		memset(sender.buffer + next_completion(sender.send_cq).wr_id * 100, 0, 100);
	return unused;
}

static void *receive_all(void *unused)
{
	for (int round = 0; round < HANDED_OVER; round++) {
		uint64_t id = next_completion(receiver.receive_cq).wr_id;
		CHECK(holds(receiver.buffer + id * 100, 100, id));
		EQUAL(notes[id], id + 1);
	}
	return unused;
}

static void stress(void)
{
	void *(*work[THREADS + 3])(void *) = { post_all, reap_all, receive_all };
	for (int i = 0; i < THREADS; i++)
		work[3 + i] = work_alone;
	open_pair(&sender, &receiver, (struct options){ 0 });
	for (int round = 0; round < HANDED_OVER; round++)
		post_receive(&receiver, round, span(&receiver, round * 100, 100));
	run_all(THREADS + 3, work);
}

SCENARIO(correct)
{
	stress();
}

SCENARIO(race_between_threads)
{
	has_race = true;
	stress();
	CHECK(unguarded);
}

__attribute__((noinline)) static void change_buffer_in_flight(void)
{
	sender.buffer[0]++;
}

SCENARIO(race_with_the_card)
{
	open_pair(&sender, &receiver, (struct options){ 0 });
	post_receive(&receiver, 0, span(&receiver, 0, 100));
	post(&sender, IBV_WR_SEND, 0, span(&sender, 0, 100), 0);
	change_buffer_in_flight();
	EQUAL(next_completion(sender.send_cq).vendor_err, OK);
}
