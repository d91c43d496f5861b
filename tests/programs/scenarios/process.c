/* The card beside fork, exec, threads, and devices that come and go. */
#include <dirent.h>
#include <pthread.h>

#include "endpoint.h"

static void check_inherited_objects_fail(struct endpoint *e)
{
	struct ibv_sge buffer = span(e, 0, 8);
	struct ibv_send_wr *bad, request = { .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND, .wr.ud = { e->ah, e->peer.qp, QKEY } };
	EQUAL(ibv_post_send(e->qp, &request, &bad), EIO);
	EQUAL(ibv_poll_cq(e->send_cq, 1, &(struct ibv_wc){ 0 }), -EIO);
	REFUSED(ibv_alloc_pd(e->context), EIO);
	EQUAL(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), EIO);
}

SCENARIO(a_forked_child_leaves_its_parent_alone_and_attaches_anew)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .channel = true });
	check_delivery(&a, &b);
	pid_t child = fork();
	if (!child) {
		struct endpoint c, d;
		check_inherited_objects_fail(&a);
		open_pair(&c, &d, (struct options){ 0 });
		check_inherited_objects_fail(&a);
		ibv_destroy_qp(a.qp);
		EQUAL(ibv_close_device(a.context), 0);
		check_delivery(&c, &d);
		exit(0);
	}
	EQUAL(status_of(child), 0);
	check_delivery(&a, &b);

	/* As Python starts a subprocess: the child shares our memory while it closes descriptors. */
	int descriptor = a.context->cmd_fd;
	if (!(child = vfork())) {
		close(descriptor);
		execlp("ibv_devinfo", "ibv_devinfo", NULL);
		_exit(127);
	}
	EQUAL(status_of(child), 0);
	check_delivery(&b, &a);
}

static unsigned entries_in(const char *path)
{
	unsigned count = 0;
	DIR *directory = opendir(path);
	CHECK(directory);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static unsigned shared_mappings(void)
{
	unsigned count = 0;
	char line[512];
	FILE *maps = fopen("/proc/self/maps", "r");
	CHECK(maps);
	while (fgets(line, sizeof(line), maps))
		/* The libefa of rdma-core 44 gives munmap a CQ's doorbell and not its page, which therefore stays. */
		count += strstr(line, "memfd:") && (RDMA_CORE > 44 || !strstr(line, "memfd:uverbs"));
	fclose(maps);
	return count;
}

static void use_and_close(void)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .channel = true });
	check_delivery(&a, &b);
	close_endpoint(&a);
	close_endpoint(&b);
}

/* More rounds than the hub has room for processes, or the card for anything. */
SCENARIO(opening_and_closing_leaks_nothing)
{
	unsigned descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
	for (int round = 0; round < 4200; round++)
		use_and_close();
	EQUAL(entries_in("/proc/self/fd"), descriptors);
	EQUAL(shared_mappings(), 0);
	/* A joined thread stays in the list for a moment. */
	while (entries_in("/proc/self/task") != threads)
		usleep(1000);

	/* Closing the device takes along what was left in it, while another stays open. */
	struct ibv_context *kept = open_card();
	for (int round = 0; round < 600; round++)
		EQUAL(ibv_close_device(open_endpoint((struct options){ 0 }).context), 0);
	EQUAL(ibv_close_device(kept), 0);
}

static void *converse(void *shared)
{
	struct endpoint a = open_endpoint((struct options){ .beside = shared }), b = open_endpoint((struct options){ .beside = shared });
	for (int round = 0; round < 500; round++) {
		a.buffer = b.buffer = map_pages(2 * PAGE, PROT_READ | PROT_WRITE);
		CHECK(a.mr = b.mr = ibv_reg_mr(a.pd, a.buffer, 2 * PAGE, all_access()));
		aim(&a, address_of(&b));
		check_delivery(&a, &b);
		CHECK(!ibv_destroy_ah(a.ah) && !ibv_dereg_mr(a.mr) && !munmap(a.buffer, 2 * PAGE));
		if (round % 50 == 0)
			use_and_close();
	}
	return NULL;
}

SCENARIO(many_threads_share_a_device_while_one_forks)
{
	struct endpoint shared = open_endpoint((struct options){ 0 });
	pthread_t threads[8];
	for (size_t i = 0; i < 8; i++)
		EQUAL(pthread_create(&threads[i], NULL, converse, &shared), 0);
	/* The library's own list of devices has a lock that a fork may copy in its locked state. */
	struct ibv_device *device = shared.context->device;
	for (int i = 0; i < 20; i++) {
		pid_t child = fork();
		if (!child)
			_exit(ibv_alloc_pd(ibv_open_device(device)) ? 0 : 1);
		EQUAL(status_of(child), 0);
	}
	for (size_t i = 0; i < 8; i++)
		EQUAL(pthread_join(threads[i], NULL), 0);
}
