/* Processes that sleep while their requests wait. Each case prints its percentage of a core, and its wake-ups a second. */
#include "cluster.h"

#include <sys/resource.h>

static long wake_ups(void)
{
	struct rusage usage;
	EQUAL(getrusage(RUSAGE_SELF, &usage), 0);
	return usage.ru_nvcsw + usage.ru_nivcsw;
}

static void sleep_and_measure(bool prints)
{
	double start = seconds(CLOCK_MONOTONIC), cpu = seconds(CLOCK_PROCESS_CPUTIME_ID);
	long before = wake_ups();
	sleep(1);
	double elapsed = seconds(CLOCK_MONOTONIC) - start;
	if (prints)
		printf("%f %f\n", 100 * (seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu) / elapsed, (wake_ups() - before) / elapsed);
}

/* FIRST QPs each have a send that waits for a receive. */
SCENARIO(asleep_without_receives)
{
	struct endpoint target = open_loop((struct options){ 0 }), senders[MAX_NODES];
	for (int i = 0; i < first; i++)
		senders[i] = open_endpoint((struct options){ .depth = 16, .beside = &target });
	for (int i = 0; i < first; i++)
		post(&senders[i], IBV_WR_SEND, 1, span(&target, 0, 8), 0);
	sleep_and_measure(true);
	for (int i = 0; i < first; i++)
		post_receive(&target, 1, span(&target, PAGE + 8 * i, 8));
	for (int i = 0; i < first; i++)
		EQUAL(next_completion(senders[i].send_cq).status, 0);
}

/* Two processes write to each other, under a rule that delays packets. */
SCENARIO(asleep_with_packets_delayed)
{
	struct partner partner = fork_onto("node1");
	struct endpoint own = open_endpoint((struct options){ 0 });
	connect_to(partner, &own);
	post(&own, IBV_WR_RDMA_WRITE, 1, span(&own, 0, 8), PAGE);
	sleep_and_measure(partner.child);
	await_politely(own.send_cq);
	meet(partner);
	join(partner);
}
