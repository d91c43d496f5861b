/* What a process may do beside a real card: close descriptors in bulk, fork without libc, or change its limits. */
#include "../scenarios/endpoint.h"

#include <sched.h>
#include <signal.h>
#include <sys/resource.h>

/* A rule leaves the card two QPs, so each new pair needs the last to have been released. */
SCENARIO(closing_a_range_of_descriptors_releases_a_device)
{
	struct endpoint a, b;
	for (int round = 0; round < 3; round++) {
		open_pair(&a, &b, (struct options){ 0 });
		check_delivery(&a, &b);
		CHECK(dup(a.context->cmd_fd) >= 0);
		if (round == 0)
			EQUAL(close_range(3, ~0u, 0), 0);
		else
			closefrom(3);
	}
}

SCENARIO(a_child_that_bypasses_the_fork_handlers_is_told_so)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	pid_t child = _Fork();
	if (!child) {
		CHECK(!ibv_open_device(a.context->device));
		exit(0);
	}
	EQUAL(status_of(child), 0);
	if (!(child = _Fork())) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
		ibv_poll_cq(a.send_cq, 1, &(struct ibv_wc){ 0 });
		exit(0);
	}
	EQUAL(status_of(child), 128 + SIGSEGV);
	check_delivery(&a, &b);
}

SCENARIO(calls_that_softefa_makes_fail_are_explained)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	EQUAL(unshare(CLONE_NEWUSER), -1);
	EQUAL(errno, EINVAL);
	EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 64 << 10, 64 << 10 }), 0);
	EQUAL(mlockall(MCL_CURRENT), -1);
	EQUAL(errno, ENOMEM);
	check_delivery(&a, &b);
}
