/* The last rank waits for a message with a tag that nobody sends, and the others wait for it in a barrier. */
#include <mpi.h>

static void receive_with_wrong_tag(void)
{
	int value;
	MPI_Recv(&value, 1, MPI_INT, 0, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
	int rank, size;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	if (rank == 0)
		MPI_Send(&rank, 1, MPI_INT, size - 1, 1, MPI_COMM_WORLD);
	if (rank == size - 1)
		receive_with_wrong_tag();
	MPI_Barrier(MPI_COMM_WORLD);
	return MPI_Finalize();
}
