/*
 * crowd QPS CARDS REGIONS ROUNDS: prints the one-way microseconds of a ping-pong beside that many idle objects.
 * With no rounds it sleeps, and prints the percentage of a core that it used.
 */
#include "scenarios/endpoint.h"

#include <time.h>

static double microseconds(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
	EQUAL(argc, 5);
	int rounds = atoi(argv[4]);
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 });
	for (int i = 0; i < atoi(argv[1]); i++)
		open_endpoint((struct options){ .beside = &e });
	for (int card = 1; card < atoi(argv[2]); card++)
		open_endpoint((struct options){ .card = card });
	for (int i = 0; i < atoi(argv[3]); i++)
		CHECK(ibv_reg_mr(e.pd, e.buffer, PAGE, 0));
	connect_to(partner, &e);

	double start = 0;
	post_receive(&e, 1, span(&e, PAGE, 8));
	for (int round = -rounds / 10 - 1; round < rounds; round++) {
		if (!round)
			start = microseconds(CLOCK_MONOTONIC);
		if (!partner.child)
			next_completion(e.receive_cq);
		post(&e, IBV_WR_SEND, 1, span(&e, 0, 8), 0);
		post_receive(&e, 1, span(&e, PAGE, 8));
		EQUAL(next_completion(e.send_cq).status, 0);
		if (partner.child)
			next_completion(e.receive_cq);
	}
	double result = (microseconds(CLOCK_MONOTONIC) - start) / 2 / (rounds ? rounds : 1);
	if (!rounds) {
		start = microseconds(CLOCK_PROCESS_CPUTIME_ID);
		sleep(2);
		result = (microseconds(CLOCK_PROCESS_CPUTIME_ID) - start) / 2e4;
	}
	meet(partner);
	join(partner);
	printf("%f\n", result);
	return 0;
}
