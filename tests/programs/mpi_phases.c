/*
 * Checks its data through each kind of MPI operation. For each phase, rank 0 prints how many bytes
 * the phase must have moved between nodes, and how many the nodes' cards received during it.
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST = 16 << 20, WORDS = LARGEST / sizeof(uint64_t), BLOCK = 32768 };

/* Ranks are dealt over the nodes in turn, so a rank's neighbours are on other nodes. */
static int rank, ranks, nodes, left, right;
static uint64_t out[WORDS], in[WORDS];

static void require(bool condition, const char *what)
{
	if (!condition) {
		fprintf(stderr, "rank %d: %s\n", rank, what);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void fill(uint64_t *words, size_t count, int seed)
{
	for (size_t i = 0; i < count; i++)
		words[i] = (i + 1) * UINT64_C(0x9e3779b97f4a7c15) + seed;
}

static bool holds(const void *bytes, size_t length, int seed)
{
	static uint64_t expected[WORDS];
	fill(expected, (length + 7) / 8, seed);
	return !memcmp(bytes, expected, length);
}

static uint64_t point_to_point(void)
{
	uint64_t moved = 0;
	for (int size = 1; size <= LARGEST; size *= 4) {
		fill(out, (size + 7) / 8, rank + size);
		MPI_Sendrecv(out, size, MPI_BYTE, right, 0, in, size, MPI_BYTE, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		require(holds(in, size, left + size), "a message is damaged");
		moved += (uint64_t)ranks * size;
	}
	return moved;
}

static uint64_t allreduce(void)
{
	enum { COUNT = 1 << 17 };
	for (int count = 1; count <= COUNT; count *= 2) {
		fill(out, count, rank);
		MPI_Allreduce(out, in, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++)
			require(in[i] == (out[i] - rank) * ranks + ranks * (ranks - 1) / 2, "a sum is wrong");
	}
	/* Whatever the algorithm, each node takes in the largest vector once. */
	return (uint64_t)nodes * COUNT * 8;
}

static uint64_t alltoall(void)
{
	for (int peer = 0; peer < ranks; peer++)
		fill(out + peer * BLOCK, BLOCK, rank * ranks + peer);
	MPI_Alltoall(out, BLOCK, MPI_UINT64_T, in, BLOCK, MPI_UINT64_T, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		require(holds(in + peer * BLOCK, BLOCK * 8, peer * ranks + rank), "a block is damaged");
	return (uint64_t)ranks * (ranks - ranks / nodes) * BLOCK * 8;
}

static uint64_t one_sided(void)
{
	enum { COUNT = 1 << 17, SUM = COUNT, FETCHED = 2 * COUNT };
	MPI_Win window;
	memset(in, 0, sizeof(in));
	MPI_Win_create(in, FETCHED * 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	fill(out, COUNT, rank);
	uint64_t own_share = rank + 1;

	MPI_Win_fence(0, window);
	MPI_Put(out, COUNT, MPI_UINT64_T, right, 0, COUNT, MPI_UINT64_T, window);
	MPI_Accumulate(&own_share, 1, MPI_UINT64_T, 0, SUM, 1, MPI_UINT64_T, MPI_SUM, window);
	MPI_Win_fence(0, window);
	require(holds(in, COUNT * 8, left), "a put is damaged");
	require(rank || in[SUM] == (uint64_t)ranks * (ranks + 1) / 2, "an accumulation is wrong");
	MPI_Get(in + FETCHED, COUNT, MPI_UINT64_T, right, 0, COUNT, MPI_UINT64_T, window);
	MPI_Win_fence(0, window);
	require(holds(in + FETCHED, COUNT * 8, rank), "a get is damaged");
	MPI_Win_free(&window);
	return (uint64_t)ranks * 2 * COUNT * 8;
}

/* The sum over all nodes; the first rank of each speaks for it. */
static uint64_t bytes_received(void)
{
	uint64_t own = 0, total;
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank < nodes) {
		FILE *file = fopen("/sys/class/infiniband/rdmap79s0/ports/1/hw_counters/rx_bytes", "r");
		require(file && fscanf(file, "%" SCNu64, &own) == 1 && fclose(file) == 0, "no counter");
	}
	MPI_Allreduce(&own, &total, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
	return total;
}

int main(int argc, char **argv)
{
	const struct {
		const char *name;
		uint64_t (*run)(void);
	} phases[] = { { "point-to-point", point_to_point }, { "allreduce", allreduce }, { "alltoall", alltoall }, { "one-sided", one_sided } };

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	require(argc > 2 && (nodes = atoi(argv[1])) > 1 && ranks % nodes == 0, "give the number of nodes, then the phases");
	left = (rank + ranks - 1) % ranks;
	right = (rank + 1) % ranks;
	for (size_t i = 0; i < sizeof(phases) / sizeof(phases[0]); i++) {
		if (!strstr(argv[2], phases[i].name))
			continue;
		uint64_t before = bytes_received(), needed = phases[i].run(), after = bytes_received();
		if (rank == 0)
			printf("phase %s %" PRIu64 " %" PRIu64 "\n", phases[i].name, needed, after - before);
	}
	return MPI_Finalize();
}
