/* Processes that outlast a node or a hub. */
#include "scenarios/endpoint.h"

#include <signal.h>

static void shell(const char *command)
{
	EQUAL(system(command), 0);
}

SCENARIO(a_removed_node_looks_like_a_terminated_instance)
{
	struct partner partner = fork_onto("node1");
	struct endpoint e = open_endpoint((struct options){ 0 }), stranger = open_endpoint((struct options){ 0 });
	connect_to(partner, &e);
	aim(&stranger, e.peer);
	EQUAL(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, 8), 8), OK);
	meet(partner);
	/* Neither end posts a receive, so both have a send outstanding. One has a packet in a ring too. */
	post(&e, IBV_WR_SEND, 1, span(&e, 0, 8), 0);
	if (partner.child) {
		meet(partner);
		EQUAL(kill(partner.child, SIGSTOP), 0);
		EQUAL(waitpid(partner.child, NULL, WUNTRACED), partner.child);
		post(&e, IBV_WR_RDMA_WRITE, 2, span(&e, 0, 8), 8);
		shell("softefa node remove node1 && softefa node add node1");
		EQUAL(next_completion(e.send_cq).vendor_err, UNRESPONSIVE);
		EQUAL(kill(partner.child, SIGCONT), 0);
	} else {
		meet(partner);
	}
	EQUAL(next_completion(e.send_cq).vendor_err, UNRESPONSIVE);
	EQUAL(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, 8), 8), UNRESPONSIVE);
	EQUAL(outcome(&stranger, IBV_WR_RDMA_WRITE, span(&stranger, 0, 8), 8), UNREACHABLE);
	meet(partner);

	/* The new node of that name is another instance, which the process finds when it opens a card again. */
	struct address old = partner.child ? e.peer : address_of(&e);
	if (!partner.child) {
		close_endpoint(&stranger);
		e = open_endpoint((struct options){ 0 });
	}
	REFUSED(create_ah(e.pd, old.gid), EINVAL);
	connect_to(partner, &e);
	EQUAL(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, 8), 8), OK);
	meet(partner);
	join(partner);
}

/* It stops itself twice, for the script to replace the hub. The second time, its devices are still open. */
SCENARIO(a_process_finds_the_next_hub)
{
	for (int round = 0; round < 3; round++) {
		struct endpoint a, b;
		open_pair(&a, &b, (struct options){ 0 });
		check_delivery(&a, &b);
		if (round == 0) {
			close_endpoint(&a);
			close_endpoint(&b);
		}
		if (round < 2)
			raise(SIGSTOP);
	}
}

/* Makes NODES nodes in turn, and removes each while it is exchanging writes with this process. */
SCENARIO(nodes_come_and_go)
{
	struct endpoint own = open_endpoint((struct options){ 0 });
	for (int round = 0, rounds = atoi(getenv("NODES")); round < rounds; round++) {
		char node[32];
		snprintf(node, sizeof(node), "passing%d", round);
		struct partner partner = fork_onto(node);
		struct endpoint e = partner.child ? own : open_endpoint((struct options){ 0 });
		connect_to(partner, &e);
		EQUAL(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, PAGE), PAGE), OK);
		meet(partner);
		pid_t remover = partner.child ? fork() : -1;
		if (!remover)
			_exit(execlp("softefa", "softefa", "node", "remove", node, NULL));
		uint32_t status;
		while ((status = outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, PAGE), PAGE)) == OK)
			usleep(200);
		EQUAL(status, UNRESPONSIVE);
		if (partner.child) {
			EQUAL(status_of(remover), 0);
			EQUAL(ibv_destroy_ah(e.ah), 0);
			close(partner.socket);
		}
		join(partner);
	}
}
