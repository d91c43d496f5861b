/* Exchanges and checks data of many sizes until the file `stop` exists. Rank 0 prints each round. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LONGEST = 1 << 18 };

int main(int argc, char **argv)
{
	int rank, ranks;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int *out = calloc(2 * ranks * LONGEST, sizeof(int)), *in = out + ranks * LONGEST;
	for (int round = 0, stop = 0; !stop; round++) {
		int count = LONGEST >> round % 19;
		for (int i = 0; i < ranks * count; i++)
			out[i] = (round + i) * ranks + rank;
		MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
		for (int i = 0; i < ranks * count; i++)
			if (in[i] != (round + rank * count + i % count) * ranks + i / count)
				MPI_Abort(MPI_COMM_WORLD, 1);
		if (!rank && printf("round %d\n", round) > 0)
			fflush(stdout);
		int is_asked = !access("stop", F_OK);
		MPI_Allreduce(&is_asked, &stop, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
	}
	free(out);
	return MPI_Finalize();
}
