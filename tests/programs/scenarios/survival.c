/* Programs that are hard on their guest, machines that run short, and peers that mean harm. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "endpoint.h"

enum { DESCRIPTORS = 300 };

static bool belongs_to_verbs(int fd, const struct endpoint *e)
{
	return fd == e->context->cmd_fd || fd == e->context->async_fd || (e->channel && fd == e->channel->fd);
}

/* A new queue pair needs the hub, and an event needs the channel. */
static void check_all_works(struct endpoint *a, struct endpoint *b)
{
	struct endpoint c = open_endpoint((struct options){ .beside = a });
	struct ibv_cq *cq;
	void *context;
	aim(&c, address_of(b));
	EQUAL(ibv_req_notify_cq(b->receive_cq, 0), 0);
	check_delivery(&c, b);
	EQUAL(ibv_get_cq_event(b->channel, &cq, &context), 0);
}

static off_t size_of(int fd)
{
	struct stat status;
	EQUAL(fstat(fd, &status), 0);
	return status.st_size;
}

SCENARIO(descriptors_that_the_program_did_not_open_may_be_closed_or_replaced)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .channel = true });
	int last = 0;
	for (int fd = 3; fd < DESCRIPTORS; fd++) {
		if (belongs_to_verbs(fd, &a) || belongs_to_verbs(fd, &b))
			last = fd;
		else
			close(fd);
	}
	check_all_works(&a, &b);
	int own = fcntl(0, F_DUPFD, DESCRIPTORS);
	EQUAL(close_range(last + 1, ~0U, 0), 0);
	EQUAL(fcntl(own, F_GETFD), -1);
	check_all_works(&a, &b);
	closefrom(last + 1);
	check_all_works(&a, &b);

	int file = memfd_create("the program's", 0);
	for (int fd = last + 1; fd < DESCRIPTORS; fd++)
		EQUAL(dup2(file, fd), fd);
	check_all_works(&a, &b);
	EQUAL(size_of(file), 0);
}

SCENARIO(a_descriptor_closed_behind_the_shims_back_is_never_used_again)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ .channel = true });
	check_delivery(&a, &b);
	int file = memfd_create("the program's", 0);
	for (int fd = file + 1; fd < DESCRIPTORS; fd++)
		if (!belongs_to_verbs(fd, &a) && !belongs_to_verbs(fd, &b))
			EQUAL(syscall(SYS_dup3, file, fd, 0), fd);
	struct ibv_qp_init_attr attributes = { .send_cq = a.send_cq, .recv_cq = a.receive_cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	REFUSED(ibv_create_qp(a.pd, &attributes), EIO);
	/* A flush would write an event. */
	EQUAL(ibv_req_notify_cq(b.receive_cq, 0), 0);
	post_receive(&b, 0, span(&b, 0, 8));
	set_state(b.qp, IBV_QPS_ERR);
	EQUAL(next_completion(b.receive_cq).vendor_err, FLUSHED);
	close_endpoint(&a);
	close_endpoint(&b);
	EQUAL(size_of(file), 0);
	EQUAL(fcntl(256, F_GETFD) | fcntl(257, F_GETFD) | fcntl(258, F_GETFD), 0);
}

static rlim_t set_limit(int resource, rlim_t soft)
{
	struct rlimit limit;
	EQUAL(getrlimit(resource, &limit), 0);
	EQUAL(setrlimit(resource, &(struct rlimit){ soft, limit.rlim_max }), 0);
	return limit.rlim_cur;
}

static rlim_t address_space(void)
{
	unsigned long pages = 0;
	FILE *statm = fopen("/proc/self/statm", "r");
	CHECK(statm && fscanf(statm, "%lu", &pages) == 1);
	fclose(statm);
	return pages * PAGE;
}

/* Gives the errno of the first call that fails. */
static int make_one_of_each(struct ibv_device *device)
{
	/* libibverbs would try another path, and give the errno of that. */
	if (open("/dev/infiniband/uverbs0", O_RDWR) < 0)
		return errno;
	struct ibv_context *context = ibv_open_device(device);
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	struct ibv_comp_channel *channel = pd ? ibv_create_comp_channel(context) : NULL;
	struct ibv_cq *cq = channel ? ibv_create_cq(context, 4096, NULL, channel, 0) : NULL;
	struct ibv_qp_init_attr attributes = { .send_cq = cq, .recv_cq = cq, .cap = { 256, 256, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	return cq && ibv_create_qp(pd, &attributes) && ibv_reg_mr(pd, &attributes, 8, 0) ? 0 : errno;
}

/* Raises the limit until all succeeds, so that each step on the way is the one that fails. */
static void sweep(struct ibv_device *device, int resource, rlim_t limit, rlim_t step, int expected)
{
	int explained = 0;
	for (int status = -1; status; limit += step) {
		pid_t child = fork();
		if (!child) {
			set_limit(resource, limit);
			_exit(make_one_of_each(device));
		}
		CHECK((status = status_of(child)) < 128);
		explained += status == expected;
	}
	CHECK(explained >= 2);
}

SCENARIO(every_shortage_is_an_errno)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	sweep(devices[0], RLIMIT_NOFILE, 3, 1, EMFILE);
	sweep(devices[0], RLIMIT_AS, address_space(), 64 << 10, ENOMEM);
	sweep(devices[0], RLIMIT_FSIZE, 0, 16 << 10, EFBIG);
}

SCENARIO(traffic_goes_on_when_malloc_has_nothing_left)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	rlim_t before = set_limit(RLIMIT_AS, address_space());
	for (size_t size = 1 << 20; size; size = size > 1024 ? size / 2 : size - 8)
		for (void *volatile block = &size; block;)
			block = malloc(size);
	/* More at once than ever before, so that the card's tables must grow. */
	for (int i = 0; i < 200; i++)
		post(&a, IBV_WR_SEND, i, span(&a, 0, 8), 0);
	for (int i = 0; i < 200; i++) {
		post_receive(&b, i, span(&b, 0, 8));
		EQUAL(next_completion(a.send_cq).vendor_err, OK);
		EQUAL(next_completion(b.receive_cq).vendor_err, OK);
	}
	REFUSED(ibv_reg_mr(a.pd, a.buffer, 8, 0), ENOMEM);
	pid_t child = fork();
	if (!child)
		_exit(0);
	EQUAL(waitpid(child, NULL, 0), child);
	set_limit(RLIMIT_AS, before);
	CHECK(ibv_reg_mr(a.pd, a.buffer, 8, 0));
}

SCENARIO(a_ring_that_either_end_cannot_afford_fails_the_request)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	post_receive(&e, 0, span(&e, 0, 8));
	connect_to(partner, &e);
	for (int is_senders_turn = 0; is_senders_turn < 2; is_senders_turn++) {
		bool is_short = is_senders_turn == !!partner.child;
		rlim_t before = is_short ? set_limit(RLIMIT_NOFILE, 3) : 0;
		meet(partner);
		if (partner.child)
			EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 8), 0), UNRESPONSIVE);
		meet(partner);
		if (is_short)
			set_limit(RLIMIT_NOFILE, before);
	}
	if (partner.child)
		EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 8), 0), OK);
	meet(partner);
	join(partner);
}

SCENARIO(without_the_hub_rings_go_on_and_the_rest_fails_at_once)
{
	setenv("SOFTEFA_FABRIC", "/tmp/mortal", 1);
	pid_t hub = fork();
	if (!hub)
		_exit(execlp("softefa", "softefa", "serve", NULL));
	EQUAL(system("softefa status --wait 60 >/dev/null"), 0);
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	fill(e.buffer, PAGE, 1);
	connect_to(partner, &e);
	if (!partner.child) {
		meet(partner);
		/* This direction has no ring yet. */
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, PAGE, 8), 0), UNRESPONSIVE);
		meet(partner);
		pause();
	}
	EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, PAGE, 8), 0), OK);
	EQUAL(kill(hub, SIGKILL) + status_of(hub), 128 + SIGKILL);
	meet(partner);
	meet(partner);
	for (int i = 0; i < 1000; i++) {
		memset(e.buffer + PAGE, 0, PAGE);
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, PAGE, PAGE), 0), OK);
		CHECK(holds(e.buffer + PAGE, PAGE, 1));
	}
	struct ibv_qp_init_attr attributes = { .send_cq = e.send_cq, .recv_cq = e.receive_cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	REFUSED(ibv_create_qp(e.pd, &attributes), EIO);
	EQUAL(kill(partner.child, SIGKILL) + status_of(partner.child), 128 + SIGKILL);
	EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, PAGE, 8), 0), UNRESPONSIVE);
	close_endpoint(&e);
}

/* Small numbers pass more checks than random ones. */
static void scribble(uint32_t *words, size_t count)
{
	for (int i = 0; i < 256; i++) {
		size_t near_a_slots_start = random() % 64 * (9088 / 4) + random() % 16;
		size_t at = i % 4 == 0 ? (size_t)random() : i % 4 == 1 ? (size_t)random() % 512 : near_a_slots_start;
		words[at % count] = (uint32_t)mrand48() >> random() % 32;
	}
}

static void scribble_on_all(struct partner partner)
{
	struct { unsigned long start, end; } areas[64];
	size_t count = 0;
	char line[512];
	FILE *maps = fopen("/proc/self/maps", "r");
	CHECK(maps);
	while (count < 64 && fgets(line, sizeof(line), maps))
		count += strstr(line, " rw-s ") && strstr(line, "memfd:softefa-") && sscanf(line, "%lx-%lx", &areas[count].start, &areas[count].end) == 2;
	/* The bells, the scores, the account, and a ring each way. */
	CHECK(count >= 5);
	fclose(maps);
	meet(partner);
	for (unsigned round = 0;; round++) {
		for (size_t i = 0; i < count; i++) {
			uint32_t *words = (uint32_t *)areas[i].start;
			size_t length = (areas[i].end - areas[i].start) / 4;
			if (round % 1000 == 100)
				for (size_t at = 0; at < length; at++)
					words[at] = round % 2000 == 100 ? UINT32_MAX : (uint32_t)mrand48();
			scribble(words, length);
		}
		usleep(10);
	}
}

SCENARIO(a_process_that_scribbles_on_all_it_shares_harms_only_its_own_traffic)
{
	enum { GUARDED = 1 << 20 };
	struct partner vandal = fork_onto("node1"), friend = vandal.child ? fork_onto("node1") : vandal;
	struct endpoint e = open_endpoint((struct options){ 0 });
	fill(e.buffer, BUFFER_SIZE, 1);
	if (!vandal.child) {
		/* It has no key, so it can only fail; but that makes the rings. */
		connect_to(vandal, &e);
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 0, 8), 0), BAD_REMOTE_ADDRESS);
		meet(vandal);
		scribble_on_all(vandal);
	}
	struct endpoint bait = open_endpoint((struct options){ .beside = &e });
	if (friend.child) {
		struct address address = address_of(&bait);
		address.rkey = 0;
		exchange(vandal, &address, sizeof(address));
		aim(&bait, address);
		meet(vandal);
		EQUAL(outcome(&bait, IBV_WR_RDMA_READ, span(&e, 0, 8), 0), OK);
		meet(vandal);
		meet(vandal);
	}
	/* Their rings are made only now. */
	connect_to(friend, &e);
	for (unsigned i = 0; i < 2000; i++) {
		if (friend.child && i % 10 == 0)
			post(&bait, IBV_WR_RDMA_READ, i, span(&e, 0, 2 * MTU), 0);
		memset(e.buffer + 8 * MTU, 0, 3 * MTU);
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 8 * MTU, 3 * MTU), GUARDED), OK);
		EQUAL(memcmp(e.buffer + 8 * MTU, e.buffer + GUARDED, 3 * MTU), 0);
	}
	meet(friend);
	fill(e.buffer, GUARDED, 1);
	CHECK(holds(e.buffer, BUFFER_SIZE, 1));
	join(friend);
	EQUAL(system("softefa status >/dev/null"), 0);
	EQUAL(kill(vandal.child, SIGKILL) + status_of(vandal.child), 128 + SIGKILL);
	for (int i = 0; i < 200; i++)
		next_completion(bait.send_cq);
}
