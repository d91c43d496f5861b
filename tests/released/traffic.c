/* Does the one thing that its first argument names, so that a script can see what softefa makes of it. */
#include <dlfcn.h>
#include <signal.h>

#include "scenarios/endpoint.h"

static struct endpoint a, b;

/* The program is not linked with the CUDA stand-in, which exists only under --gpus. */
static void *cuda(const char *name)
{
	void *function = dlsym(dlopen("libcudart.so", RTLD_NOW), name);
	CHECK(function);
	return function;
}

static void count_gpus(void)
{
	int (*get_device_count)(int *) = cuda("cudaGetDeviceCount");
	int count = 0;
	EQUAL(get_device_count(&count), 0);
	printf("%d GPUs\n", count);
}

static void misuse(void)
{
	open_pair(&a, &b, (struct options){ 0 });
	post(&a, IBV_WR_SEND, 1, span(&a, 0, 64), 0);
	a.buffer[0]++;
	post_receive(&b, 1, span(&b, 0, 64));
	next_completion(a.send_cq);
}

static void refusal(void)
{
	REFUSED(ibv_create_cq(open_card(), 1 << 20, NULL, NULL, 0), EINVAL);
}

static void hooks(void)
{
	Dl_info owner;
	a = open_endpoint((struct options){ 0 });
	bool is_own = dladdr(ibv_qp_to_qp_ex(a.qp)->wr_complete, &owner) && strstr(owner.dli_fname, "libefa");
	puts(is_own ? "posting is not hooked" : "posting is hooked");
}

/* Counts the packets that leave for a peer that is stopped, and so acknowledges none. */
static void in_flight(void)
{
	struct partner partner = fork_onto("node1");
	a = open_endpoint((struct options){ 0 });
	connect_to(partner, &a);
	meet(partner);
	if (partner.child) {
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0), OK);
		EQUAL(kill(partner.child, SIGSTOP), 0);
		EQUAL(waitpid(partner.child, NULL, WUNTRACED), partner.child);
		for (int id = 0; id < 100; id++)
			post(&a, IBV_WR_RDMA_WRITE, id, span(&a, 0, 8), 8 * id);
		while (port_counter(&a, "tx_pkts") < 2)
			usleep(1000);
		for (int i = 0; i < 100; i++) {
			EQUAL(ibv_poll_cq(a.send_cq, 1, &(struct ibv_wc){ 0 }), 0);
			usleep(1000);
		}
		printf("%d in flight\n", (int)port_counter(&a, "tx_pkts") - 1);
		EQUAL(kill(partner.child, SIGCONT), 0);
	}
	meet(partner);
	join(partner);
}

static void reach(const char *node)
{
	struct partner partner = fork_onto(node);
	a = open_endpoint((struct options){ 0 });
	post_receive(&a, 1, span(&a, 0, 64));
	struct address peer = address_of(&a);
	exchange(partner, &peer, sizeof(peer));
	if (partner.child) {
		a.peer = peer;
		a.ah = create_ah(a.pd, peer.gid);
		if (a.ah)
			printf("vendor_err %u\n", outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0));
		else
			puts("no address handle");
	}
	meet(partner);
	join(partner);
}

/* Gives each field of a capture a value other than zero. One operation ends before the next starts. */
static void packets(void)
{
	static const uint8_t eager_msgrtm[] = { 64, 4, 5, 0 };
	open_pair(&a, &b, (struct options){ .unsolicited = true });
	memcpy(a.buffer, eager_msgrtm, sizeof(eager_msgrtm));
	post_receive(&b, 1, span(&b, 0, 64));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 16), 0), OK);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 64, 16), 0), OK);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, MTU + 8), 0), OK);
	post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 0x11223344, span(&a, 0, 8), 0);
	EQUAL(next_completion(a.send_cq).status, IBV_WC_SUCCESS);

	open_pair(&a, &b, (struct options){ .datagram = true });
	post_receive(&b, 1, span(&b, 0, GRH + 8));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 8), 0), OK);
}

/* Gives each field of a report a value, and runs `command` while both processes have their cards open. */
static void everything(const char *command)
{
	struct partner partner = fork_onto("node1");
	int (*allocate)(void **, size_t) = cuda("cudaMalloc");
	void *on_gpu = NULL;
	EQUAL(allocate(&on_gpu, PAGE), 0);
	a = open_endpoint((struct options){ 0 });
	connect_to(partner, &a);
	post_receive(&a, 1, span(&a, 0, 64));
	meet(partner);
	if (partner.child) {
		struct ibv_mr *mr = ibv_reg_mr(a.pd, on_gpu, PAGE, all_access());
		CHECK(mr);
		struct ibv_sge from = { (uintptr_t)on_gpu, 64, mr->lkey };
		EQUAL(outcome(&a, IBV_WR_SEND, from, 0), OK);
		EQUAL(outcome(&a, IBV_WR_RDMA_READ, from, 0), OK);
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, from, 0), OK);
		EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, from, BUFFER_SIZE - 1), BAD_REMOTE_ADDRESS);
		EQUAL(ibv_dereg_mr(mr), 0);
	}
	/* Closing an endpoint hands its findings to the hub. */
	meet(partner);
	close_endpoint(&a);
	b = open_endpoint((struct options){ 0 });
	meet(partner);
	if (partner.child)
		EQUAL(system(command), 0);
	meet(partner);
	join(partner);
}

int main(int argc, char **argv)
{
	const char *name = argc > 1 ? argv[1] : "";
	if (!strcmp(name, "count-gpus"))
		count_gpus();
	else if (!strcmp(name, "misuse"))
		misuse();
	else if (!strcmp(name, "refusal"))
		refusal();
	else if (!strcmp(name, "hooks"))
		hooks();
	else if (!strcmp(name, "in-flight"))
		in_flight();
	else if (!strcmp(name, "packets"))
		packets();
	else if (!strcmp(name, "reach") && argc == 3)
		reach(argv[2]);
	else if (!strcmp(name, "everything") && argc == 3)
		everything(argv[2]);
	else
		return 2;
	return 0;
}
