/* What an 8-byte write costs as peers, queues and threads are added. Each case makes SECOND writes. */
#include "cluster.h"

#include <pthread.h>

/* Callgrind counts the instructions of this function. */
__attribute__((noipa)) static void measured_writes(struct endpoint *endpoint)
{
	write_in_turn(endpoint, second);
}

static void print_nanoseconds_since(double start, int writes)
{
	printf("%f\n", (seconds(CLOCK_THREAD_CPUTIME_ID) - start) * 1e9 / writes);
}

static void talk_once(int node)
{
	struct endpoint own = open_endpoint((struct options){ .depth = 16 });
	addresses[node][0] = address_of(&own);
	barrier(first + 1);
	aim(&own, addresses[0][0]);
	barrier(first + 1);
	post(&own, IBV_WR_RDMA_WRITE, 1, span(&own, 0, 8), PAGE);
	await_politely(own.send_cq);
	barrier(first + 1);
	pause();
}

/* FIRST other processes have exchanged a message with this one, and now sleep. */
SCENARIO(idle_peers)
{
	start_nodes(first, talk_once);
	struct endpoint own = open_loop((struct options){ 0 });
	addresses[0][0] = address_of(&own);
	barrier(first + 1);
	struct endpoint to[MAX_NODES];
	for (int node = 1; node <= first; node++) {
		to[node] = own;
		aim(&to[node], addresses[node][0]);
	}
	barrier(first + 1);
	barrier(first + 1);
	for (int node = 1; node <= first; node++)
		write_in_turn(&to[node], 1);
	write_in_turn(&own, 1);
	double start = seconds(CLOCK_THREAD_CPUTIME_ID);
	measured_writes(&own);
	print_nanoseconds_since(start, second);
}

static void write_from_all(struct endpoint *endpoints)
{
	int rounds = second / first + 1;
	double start = seconds(CLOCK_THREAD_CPUTIME_ID);
	for (int round = 0; round < rounds; round++) {
		for (int i = 0; i < first; i++)
			post(&endpoints[i], IBV_WR_RDMA_WRITE, 1, span(&endpoints[i], 0, 8), PAGE);
		for (int i = 0; i < first; i++)
			EQUAL(next_completion(endpoints[i].send_cq).status, 0);
	}
	print_nanoseconds_since(start, rounds * first);
}

/* FIRST QPs take turns. Each has a CQ with a completion channel. */
SCENARIO(busy_qps)
{
	struct endpoint endpoints[MAX_NODES] = { open_loop((struct options){ .depth = 16, .channel = true }) };
	for (int i = 1; i < first; i++)
		endpoints[i] = open_endpoint((struct options){ .depth = 16, .channel = true, .beside = endpoints });
	write_from_all(endpoints);
}

/* FIRST cards take turns. */
SCENARIO(busy_cards)
{
	struct endpoint endpoints[MAX_CARDS];
	for (int card = 0; card < first; card++)
		endpoints[card] = open_loop((struct options){ .depth = 16, .card = card });
	write_from_all(endpoints);
}

static void *write_in_thread(void *argument)
{
	struct endpoint *endpoint = argument;
	fill(endpoint->buffer, 8, endpoint->qp->qp_num);
	write_in_turn(endpoint, second);
	CHECK(holds(endpoint->buffer + PAGE, 8, endpoint->qp->qp_num));
	return NULL;
}

/* FIRST threads each use a context of their own. Prints the millions of writes a second, in all. */
SCENARIO(threads)
{
	struct endpoint endpoints[MAX_CARDS];
	pthread_t ids[MAX_CARDS];
	for (int i = 0; i < first; i++)
		endpoints[i] = open_loop((struct options){ 0 });
	double start = seconds(CLOCK_MONOTONIC);
	for (int i = 0; i < first; i++)
		EQUAL(pthread_create(&ids[i], NULL, write_in_thread, &endpoints[i]), 0);
	for (int i = 0; i < first; i++)
		EQUAL(pthread_join(ids[i], NULL), 0);
	printf("%f\n", 1e-6 * first * second / (seconds(CLOCK_MONOTONIC) - start));
}

/* Times posts that libefa refuses, because the send queue is full. */
SCENARIO(full_queue)
{
	struct endpoint own = open_loop((struct options){ .depth = 16 });
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(own.qp);
	double start = seconds(CLOCK_THREAD_CPUTIME_ID);
	for (int refused = 0; refused < second;) {
		ibv_wr_start(qp);
		ibv_wr_rdma_write(qp, own.peer.rkey, own.peer.buffer + PAGE);
		ibv_wr_set_sge(qp, own.mr->lkey, own.peer.buffer, 8);
		ibv_wr_set_ud_addr(qp, own.ah, own.peer.qp, QKEY);
		if (ibv_wr_complete(qp) == ENOMEM && !refused++)
			start = seconds(CLOCK_THREAD_CPUTIME_ID);
	}
	print_nanoseconds_since(start, second);
	EQUAL(next_completion(own.send_cq).status, 0);
}
