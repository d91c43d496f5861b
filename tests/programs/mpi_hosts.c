/* Prints each rank's host, and the sum of the ranks that share memory with it. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	char host[64];
	int rank, neighbours, everyone;
	MPI_Comm shared;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &shared);
	MPI_Allreduce(&rank, &neighbours, 1, MPI_INT, MPI_SUM, shared);
	MPI_Allreduce(&rank, &everyone, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	gethostname(host, sizeof(host));
	printf("%d on %s: %d of %d\n", rank, host, neighbours, everyone);
	return MPI_Finalize();
}
