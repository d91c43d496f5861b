/* What a post or a poll must not wait for, or do. */
#include "cluster.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

static struct endpoint own;
static atomic_int commander;

static void *register_memory(void *unused)
{
	commander = gettid();
	ibv_reg_mr(own.pd, own.buffer, PAGE, 0);
	CHECK(!"the command is still stalled");
	return unused;
}

static void *create_queue_pair(void *unused)
{
	commander = gettid();
	open_endpoint((struct options){ .beside = &own });
	return unused;
}

static char state_of_task(pid_t task)
{
	char path[64], state = 0;
	snprintf(path, sizeof(path), "/proc/%d/stat", task);
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1);
	fclose(file);
	return state;
}

/* Moves messages through the same context once `command` is asleep in a verb. */
static pthread_t write_beside(void *(*command)(void *))
{
	pthread_t thread;
	EQUAL(pthread_create(&thread, NULL, command, NULL), 0);
	for (int looks = 0; looks < 20; usleep(1000))
		looks = commander && state_of_task(commander) == 'S' ? looks + 1 : 0;
	write_in_turn(&own, 1000);
	check_delivery(&own, &own);
	return thread;
}

/* A rule must stall the second registration. */
SCENARIO(beside_a_stalled_command)
{
	own = open_loop((struct options){ 0 });
	write_beside(register_memory);
	_exit(0);
}

/* The parent must hold the hub. */
SCENARIO(beside_a_stopped_hub)
{
	own = open_loop((struct options){ 0 });
	write_in_turn(&own, 1);
	EQUAL(kill(getppid(), SIGSTOP), 0);
	while (state_of_task(getppid()) != 'T')
		usleep(1000);
	pthread_t thread = write_beside(create_queue_pair);
	EQUAL(kill(getppid(), SIGCONT), 0);
	EQUAL(pthread_join(thread, NULL), 0);
}

/* One thread polls only the last context, which needs all the others to make progress. */
SCENARIO(more_contexts_than_engines)
{
	struct endpoint endpoints[20];
	for (int i = 0; i < 20; i += 2)
		open_pair(&endpoints[i], &endpoints[i + 1], (struct options){ .depth = 16 });
	for (int i = 0; i < 20; i++) {
		struct endpoint *from = &endpoints[i], mixed = *from;
		check_delivery(from, &endpoints[i ^ 1]);
		mixed.mr = endpoints[(i + 1) % 20].mr;
		EQUAL(outcome(&mixed, IBV_WR_SEND, span(&mixed, 0, 8), 0), INVALID_LKEY);
		mixed = *from;
		mixed.ah = endpoints[(i + 1) % 20].ah;
		EQUAL(outcome(&mixed, IBV_WR_SEND, span(&mixed, 0, 8), 0), INVALID_AH);
	}
}

/* Posts through libefa's own functions, which it has taken before the QP was hooked. */
SCENARIO(without_hooks)
{
	own = open_loop((struct options){ 0 });
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = own.send_cq,
		.recv_cq = own.receive_cq,
		.cap = { 16, 16, 1, 1, 0 },
		.qp_type = IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = own.pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	CHECK(own.qp = efadv_create_qp_ex(own.context, &attributes, &efa, sizeof(efa)));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(own.qp), unhooked = *qp;
	make_ready(own.qp, false);
	qp->wr_start = unhooked.wr_start;
	qp->wr_complete = unhooked.wr_complete;
	write_in_turn(&own, 10);
}

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
static _Thread_local volatile long allocations;

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
	allocations++;
	return __libc_realloc(block, size);
}

static void use_every_operation(void)
{
	write_in_turn(&own, 100);
	check_delivery(&own, &own);
	for (int i = 0; i < 4; i++)
		post(&own, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 1, span(&own, 0, 1 << 20), 1 << 20);
	for (int i = 0; i < 4; i++)
		EQUAL(next_completion(own.send_cq).status, 0);
}

/* Prints the allocations of FIRST rounds of sends, reads and writes, and then those of the set-up. */
SCENARIO(count_allocations)
{
	own = open_loop((struct options){ 0 });
	for (int round = 0; round < 20; round++)
		use_every_operation();
	long before = allocations;
	for (int round = 0; round < first; round++)
		use_every_operation();
	printf("%ld %ld\n", allocations - before, before);
}
