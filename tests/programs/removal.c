/* Has its card removed under traffic, and prints what it then sees. It runs on the shim and in a guest. */
#include "scenarios/endpoint.h"

#include <poll.h>

static void print_registration(struct endpoint *e)
{
	struct ibv_mr *mr = ibv_reg_mr(e->pd, e->buffer, PAGE, 0);
	printf("ibv_reg_mr: %s\n", mr ? "made" : strerrorname_np(errno));
}

int main(int argc, char **argv)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	if (argc > 1)
		return puts(argv[1]) < 0;

	EQUAL(system("softefa fault add remove,after=100 >/dev/null"), 0);
	/* Each write is posted and then served, which counts as two requests. */
	for (int i = 0; i < 49; i++)
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, PAGE), 0), OK);
	for (int i = 0; i < 8; i++)
		post(&a, IBV_WR_RDMA_WRITE, i, span(&a, 0, PAGE), 0);
	/* This is longer than the card would take to give up on a peer. */
	printf("events: %d\n", poll(&(struct pollfd){ a.context->async_fd, POLLIN, 0 }, 1, 3000));
	printf("completions: %d\n", ibv_poll_cq(a.send_cq, 1, &(struct ibv_wc){ 0 }));
	print_registration(&a);
	print_registration(&a);
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(a.context, 1, &port), 0);
	printf("port: %s\n", ibv_port_state_str(port.state));
	printf("opening it again: %s\n", ibv_open_device(a.context->device) ? "works" : "fails");
	printf("ibv_destroy_qp: %s\n", strerrorname_np(ibv_destroy_qp(a.qp)));
	printf("ibv_dereg_mr: %s\n", strerrorname_np(ibv_dereg_mr(a.mr)));
	EQUAL(system("softefa fault clear"), 0);
	return 0;
}
