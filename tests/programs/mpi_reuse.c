/*
 * A correct MPI program. As soon as MPI_Send has returned, rank 0 does to its buffer what the argument says: `change`,
 * `unmap`, or `free`, which shrinks the heap. Rank 1 checks every byte.
 */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SIZE = 65536, MESSAGES = 200, BLOCK = 8 << 20 };

static unsigned char *map_buffer(void)
{
	void *buffer = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (buffer == MAP_FAILED)
		MPI_Abort(MPI_COMM_WORLD, 1);
	return buffer;
}

int main(int argc, char **argv)
{
	int rank, wrong = 0;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	const char *act = argc > 1 ? argv[1] : "change";
	unsigned char *buffer = map_buffer();
	for (int message = 0; message < MESSAGES; message++) {
		if (rank == 0 && !strcmp(act, "free")) {
			mallopt(M_MMAP_THRESHOLD, 2 * BLOCK);
			unsigned char *block = malloc(BLOCK);
			MPI_Send(memset(block + BLOCK - SIZE, message, SIZE), SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
			free(block);
		} else if (rank == 0) {
			memset(buffer, message, SIZE);
			MPI_Send(buffer, SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
			if (!strcmp(act, "unmap")) {
				munmap(buffer, SIZE);
				buffer = map_buffer();
			}
		} else {
			MPI_Recv(buffer, SIZE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			for (int i = 0; i < SIZE; i++)
				wrong += buffer[i] != message;
		}
	}
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 1)
		printf("%d bytes were wrong\n", wrong);
	return MPI_Finalize();
}
