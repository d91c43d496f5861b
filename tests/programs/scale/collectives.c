/* Traffic between all the nodes of a large fabric, with every byte checked. */
#include "cluster.h"

#include <stdatomic.h>
#include <sys/resource.h>

static atomic_long *shared_kib;

/* Returns this process's share of the memory that softefa's processes and queues have in common. */
static long own_shared_kib(void)
{
	char line[256];
	long kib = -1;
	FILE *file = fopen("/proc/self/smaps_rollup", "r");
	CHECK(file);
	while (fgets(line, sizeof(line), file) && sscanf(line, "Pss_Shmem: %ld", &kib) != 1)
		;
	fclose(file);
	CHECK(kib >= 0);
	return kib;
}

/* Peers share a place if their messages are large, so that the program's own memory stays small. */
static int place_of(int node)
{
	return (long)(first + 1) * second <= BUFFER_SIZE ? node + 1 : 1;
}

static void write_to_all(int node)
{
	struct endpoint own = open_endpoint((struct options){ 0 }), to[MAX_NODES];
	fill(own.buffer, second, place_of(node));
	addresses[node][0] = address_of(&own);
	barrier(first);
	for (int turn = 1; turn < first; turn++) {
		to[turn] = own;
		aim(&to[turn], addresses[(node + turn) % first][0]);
	}
	barrier(first);
	for (int turn = 1; turn < first; turn++)
		post(&to[turn], IBV_WR_RDMA_WRITE, turn, span(&own, 0, second), place_of(node) * second);
	for (int turn = 1; turn < first; turn++)
		await_politely(own.send_cq);
	barrier(first);
	for (int peer = 0; peer < first; peer++)
		CHECK(peer == node || holds(own.buffer + place_of(peer) * second, second, place_of(peer)));
	*shared_kib += own_shared_kib();
	barrier(first);
}

/* Returns the CPU time of a run's command, which holds the hub. */
static double hub_seconds(void)
{
	clockid_t clock;
	EQUAL(clock_getcpuclockid(getppid(), &clock), 0);
	return seconds(clock);
}

/* Takes NODES and BYTES. Prints the microseconds of CPU for each message, and the MiB of shared memory. */
SCENARIO(all_to_all)
{
	struct rusage children;
	shared_kib = map_shared(sizeof(*shared_kib));
	start_nodes(first - 1, write_to_all);
	write_to_all(0);
	wait_for_nodes();
	EQUAL(getrusage(RUSAGE_CHILDREN, &children), 0);
	double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) + hub_seconds() + children.ru_utime.tv_sec +
		     children.ru_stime.tv_sec + (children.ru_utime.tv_usec + children.ru_stime.tv_usec) / 1e6;
	printf("%f %ld\n", cpu * 1e6 / first / (first - 1), *shared_kib >> 10);
}

static void write_to_next(int node)
{
	struct endpoint rails[MAX_CARDS];
	int next = (node + 1) % first, previous = (node + first - 1) % first;
	for (int card = 0; card < second; card++) {
		rails[card] = open_endpoint((struct options){ .card = card, .depth = 16 });
		fill(rails[card].buffer, PAGE, node * MAX_CARDS + card);
		addresses[node][card] = address_of(&rails[card]);
	}
	barrier(first);
	for (int card = 0; card < second; card++) {
		CHECK(create_ah(rails[card].pd, addresses[previous][card].gid));
		aim(&rails[card], addresses[next][card]);
	}
	barrier(first);
	for (int card = 0; card < second; card++)
		post(&rails[card], IBV_WR_RDMA_WRITE, card, span(&rails[card], 0, PAGE), PAGE);
	for (int card = 0; card < second; card++)
		await_politely(rails[card].send_cq);
	barrier(first);
	for (int card = 0; card < second; card++)
		CHECK(holds(rails[card].buffer + PAGE, PAGE, previous * MAX_CARDS + card));
}

/* Takes NODES and CARDS. Prints the seconds that it takes. */
SCENARIO(ring_on_every_rail)
{
	double start = seconds(CLOCK_MONOTONIC);
	start_nodes(first - 1, write_to_next);
	write_to_next(0);
	wait_for_nodes();
	printf("%f\n", seconds(CLOCK_MONOTONIC) - start);
}
