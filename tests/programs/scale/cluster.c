/* scale CASE [FIRST [SECOND]]: runs one of the cases in this folder. */
#include "cluster.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>

int first, second;
struct address (*addresses)[MAX_CARDS];
static atomic_int *arrivals;

static struct {
	const char *name;
	void (*run)(void);
} cases[32];
static unsigned case_count;

void add_scenario(const char *name, void (*run)(void))
{
	CHECK(case_count < sizeof(cases) / sizeof(cases[0]));
	cases[case_count].name = name;
	cases[case_count++].run = run;
}

double seconds(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void *map_shared(size_t length)
{
	void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

void start_nodes(int count, void (*work)(int node))
{
	CHECK(count < MAX_NODES);
	for (int node = 1; node <= count; node++) {
		pid_t child = fork();
		CHECK(child >= 0);
		if (child)
			continue;
		char name[32];
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		snprintf(name, sizeof(name), "node%d", node);
		setenv("SOFTEFA_NODE", name, 1);
		work(node);
		exit(0);
	}
}

void wait_for_nodes(void)
{
	for (int status; wait(&status) > 0;)
		EQUAL(status, 0);
}

void barrier(int count)
{
	static int expected;
	expected += count;
	for (++*arrivals; *arrivals < expected;)
		usleep(50000);
}

void await_politely(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	while (!ibv_poll_cq(cq, 1, &completion))
		usleep(2000);
	EQUAL(completion.vendor_err, OK);
}

struct endpoint open_loop(struct options options)
{
	struct endpoint endpoint = open_endpoint(options);
	aim(&endpoint, address_of(&endpoint));
	return endpoint;
}

void write_in_turn(struct endpoint *endpoint, int count)
{
	struct ibv_sge local = span(endpoint, 0, 8);
	for (int i = 0; i < count; i++) {
		post(endpoint, IBV_WR_RDMA_WRITE, 1, local, PAGE);
		if (next_completion(endpoint->send_cq).status)
			CHECK(!"the write has succeeded");
	}
}

int main(int argc, char **argv)
{
	first = argc > 2 ? atoi(argv[2]) : 0;
	second = argc > 3 ? atoi(argv[3]) : 0;
	addresses = map_shared(MAX_NODES * sizeof(*addresses));
	arrivals = map_shared(sizeof(*arrivals));
	for (unsigned i = 0; argc > 1 && i < case_count; i++) {
		if (!strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	fprintf(stderr, "name a case\n");
	return 2;
}
