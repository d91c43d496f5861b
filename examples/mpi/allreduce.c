/* This program sums the numbers of all ranks with MPI_Allreduce, and fails if the sum is wrong. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	char host[MPI_MAX_PROCESSOR_NAME];
	int rank, ranks, sum, length;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Get_processor_name(host, &length);
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	printf("rank %d on %s: the sum is %d\n", rank, host, sum);
	MPI_Finalize();
	return sum != ranks * (ranks - 1) / 2;
}
