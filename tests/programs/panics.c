/*
 * panics WHERE OFFSET: makes the shim panic, by calling a function of Rust's `core` at OFFSET in it.
 * WHERE is `caller`, `background` or `peer`. It returns, with status 0, only if all went as it should for a peer.
 */
#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>

#include "scenarios/endpoint.h"

static void (*panic)(void);

static void find_panic(const char *offset)
{
	Dl_info shim;
	CHECK(dladdr(dlsym(RTLD_DEFAULT, "__asan_default_options"), &shim));
	panic = (void (*)(void))((char *)shim.dli_fbase + strtoul(offset, NULL, 16));
}

static void panic_in_handler(int signal)
{
	(void)signal;
	panic();
}

/* The background thread leaves SIGBUS unblocked, and passes it on to the program's handler. */
static void panic_on_other_threads(void)
{
	signal(SIGBUS, panic_in_handler);
	DIR *threads = opendir("/proc/self/task");
	CHECK(threads);
	for (struct dirent *entry; (entry = readdir(threads));) {
		pid_t thread = atoi(entry->d_name);
		if (thread && thread != gettid())
			EQUAL(tgkill(getpid(), thread, SIGBUS), 0);
	}
	closedir(threads);
}

/* A send finds no receive, and is still waiting when the background thread of its destination panics. */
static void outlive_a_peer(void)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	post_receive(&e, 0, span(&e, 0, 8));
	connect_to(partner, &e);
	if (!partner.child) {
		meet(partner);
		panic_on_other_threads();
		for (;;)
			pause();
	}
	EQUAL(outcome(&e, IBV_WR_SEND, span(&e, 0, 8), 0), OK);
	post(&e, IBV_WR_SEND, 1, span(&e, 0, 8), 0);
	EQUAL(ibv_poll_cq(e.send_cq, 1, &(struct ibv_wc){ 0 }), 0);
	meet(partner);
	EQUAL(status_of(partner.child), 125);
	EQUAL(next_completion(e.send_cq).vendor_err, BAD_DEST_QP);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 3);
	find_panic(argv[2]);
	if (!strcmp(argv[1], "peer")) {
		outlive_a_peer();
		return 0;
	}
	open_card();
	if (!strcmp(argv[1], "caller"))
		panic();
	else
		panic_on_other_threads();
	for (;;)
		pause();
}
