/* mpi_bench pingpong|allreduce|alltoall BYTES ROUNDS: prints microseconds for each, and checks the data once. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks;

static void ping_pong(int *out, int *in, int count)
{
	MPI_Request receive;
	MPI_Irecv(in, count, MPI_INT, !rank, 0, MPI_COMM_WORLD, &receive);
	if (rank)
		MPI_Wait(&receive, MPI_STATUS_IGNORE);
	MPI_Send(out, count, MPI_INT, !rank, 0, MPI_COMM_WORLD);
	MPI_Wait(&receive, MPI_STATUS_IGNORE);
}

/* This process's share of the memory that softefa has mapped: rings, queues, accounts and its library. */
static long own_kib(void)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	char line[512];
	long total = 0, kib;
	for (int is_ours = 0; maps && fgets(line, sizeof(line), maps);) {
		if (strchr(line, '-') && strchr(line, '-') < strchr(line, ' '))
			is_ours = strstr(line, "softefa-") || strstr(line, "memfd:uverbs");
		if (is_ours && sscanf(line, "Pss: %ld", &kib) == 1)
			total += kib;
	}
	if (maps)
		fclose(maps);
	return total;
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int is_pair = !strcmp(argv[1], "pingpong"), is_sum = !strcmp(argv[1], "allreduce");
	int count = atoi(argv[2]) / sizeof(int), rounds = atoi(argv[3]), total = is_pair || is_sum ? count : count * ranks;
	int *out = calloc(2 * total, sizeof(int)), *in = out + total;
	for (int i = 0; i < total; i++)
		out[i] = i + rank;

	double start = 0;
	for (int round = -rounds / 10 - 1; round < rounds; round++) {
		if (!round)
			start = MPI_Wtime();
		if (is_pair)
			ping_pong(out, in, count);
		else if (is_sum)
			MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		else
			MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
	}
	double each = (MPI_Wtime() - start) * 1e6 / rounds / (is_pair ? 2 : 1);

	for (int i = 0; i < total; i++)
		if (in[i] != (is_pair ? i + !rank : is_sum ? ranks * i + ranks * (ranks - 1) / 2 : rank * count + i % count + i / count))
			MPI_Abort(MPI_COMM_WORLD, 1);
	MPI_Barrier(MPI_COMM_WORLD);
	long own = own_kib(), all;
	MPI_Allreduce(&own, &all, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	if (!rank)
		printf("%f %f\n", each, all / 1024.0);
	free(out);
	return MPI_Finalize();
}
