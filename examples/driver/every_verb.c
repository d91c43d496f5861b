/*
 * Calls each verb that reaches efa.ko, and goes on past any that fails. It is a short test for `softefa explore --vm`.
 * With an argument, it repeats each call with the kernel's first allocation failing, then its second, and so on.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <linux/udmabuf.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { QKEY = 7, PAGE = 4096, LARGE = 4 << 20, MOST_ALLOCATIONS = 30 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

static int fail_nth = -1, failures;

static void fail_allocation(int nth)
{
	if (fail_nth >= 0)
		dprintf(fail_nth, "%d", nth);
}

/* Makes an object. The tries under a failing allocation come first, and are undone if they succeed all the same. */
#define MAKE(object, call, destroy) \
	do { \
		for (int nth = 1; fail_nth >= 0 && nth <= MOST_ALLOCATIONS; nth++) { \
			fail_allocation(nth); \
			object = call; \
			fail_allocation(0); \
			if (object) \
				destroy(object); \
		} \
		failures += !(object = call); \
	} while (0)
#define TRY(call) (failures += !!(call))

static void query(struct ibv_context *context)
{
	uint16_t pkey;
	char count[32];
	TRY(ibv_query_device_ex(context, NULL, &(struct ibv_device_attr_ex){ 0 }));
	TRY(ibv_query_port(context, 1, &(struct ibv_port_attr){ 0 }));
	TRY(ibv_query_pkey(context, 1, 0, &pkey));
	const char *files[] = { "hw_counters/submitted_cmds", "ports/1/hw_counters/tx_pkts", "device/p2p" };
	for (int i = 0, device = open(context->device->ibdev_path, O_RDONLY); i < 3; i++)
		(void)!read(openat(device, files[i], O_RDONLY), count, sizeof(count));
}

/* The driver describes few pages within the command, more in a list, and a dma-buf in its own way. */
static void register_each_kind(struct ibv_pd *pd, char *memory)
{
	struct ibv_mr *mr;
	int file = memfd_create("", MFD_ALLOW_SEALING), exporter = open("/dev/udmabuf", O_RDWR);
	TRY(ftruncate(file, LARGE) || fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK));
	int dmabuf = ioctl(exporter, UDMABUF_CREATE, &(struct udmabuf_create){ .memfd = file, .size = 16 * PAGE });
	for (int kind = 0; kind < (dmabuf < 0 ? 2 : 3); kind++) {
		MAKE(mr, kind < 2 ? ibv_reg_mr(pd, memory, kind ? LARGE : PAGE, ACCESS) :
				    ibv_reg_dmabuf_mr(pd, 0, 16 * PAGE, 0, dmabuf, ACCESS), ibv_dereg_mr);
		if (mr) {
			TRY(efadv_query_mr(mr, &(struct efadv_mr_attr){ 0 }, sizeof(struct efadv_mr_attr)));
			TRY(ibv_dereg_mr(mr));
		}
	}
}

static void start(struct ibv_qp *qp)
{
	const int masks[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
	struct ibv_qp_attr attributes = { .port_num = 1, .qkey = QKEY };
	for (attributes.qp_state = IBV_QPS_INIT; attributes.qp_state <= IBV_QPS_RTS; attributes.qp_state++)
		TRY(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | masks[attributes.qp_state - IBV_QPS_INIT]));
	TRY(ibv_query_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_QKEY, &(struct ibv_qp_init_attr){ 0 }));
}

static void send_to_itself(struct ibv_qp *qp, struct ibv_ah *ah, struct ibv_mr *mr)
{
	struct ibv_sge from = { (uintptr_t)mr->addr, 8, mr->lkey }, to = { from.addr + 8, 100, mr->lkey };
	struct ibv_send_wr *bad_send, send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND,
					       .send_flags = IBV_SEND_SIGNALED, .wr.ud = { ah, qp->qp_num, QKEY } };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &to, .num_sge = 1 };
	TRY(ibv_req_notify_cq(qp->send_cq, 0) || ibv_post_recv(qp, &receive, &bad_receive) ||
	    ibv_post_send(qp, &send, &bad_send) ||
	    poll(&(struct pollfd){ .fd = qp->send_cq->channel->fd, .events = POLLIN }, 1, 3000) != 1);
}

static void use_queues(struct ibv_pd *pd, struct ibv_cq *cq, char *memory)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1 };
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, PAGE, ACCESS);
	struct ibv_ah *ah;
	TRY(ibv_query_gid(pd->context, 1, 0, &address.grh.dgid));
	MAKE(ah, ibv_create_ah(pd, &address), ibv_destroy_ah);
	for (int is_srd = 0; is_srd < 2; is_srd++) {
		struct ibv_qp_init_attr attributes = { .send_cq = cq, .recv_cq = cq, .cap = { 8, 8, 1, 1, 0 },
						       .qp_type = is_srd ? IBV_QPT_DRIVER : IBV_QPT_UD };
		struct ibv_qp *qp;
		MAKE(qp, is_srd ? efadv_create_driver_qp(pd, &attributes, EFADV_QP_DRIVER_TYPE_SRD) :
				  ibv_create_qp(pd, &attributes), ibv_destroy_qp);
		if (!qp)
			continue;
		start(qp);
		if (is_srd && ah && mr && !failures)
			send_to_itself(qp, ah, mr);
		TRY(ibv_destroy_qp(qp));
	}
	TRY(!mr || ibv_dereg_mr(mr));
	TRY(ah && ibv_destroy_ah(ah));
}

int main(int argc, char **argv)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	char *memory = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct ibv_context *context = NULL;
	struct ibv_pd *pd = NULL;
	struct ibv_cq *cq = NULL;
	if (argc > 1 && (fail_nth = open("/proc/thread-self/fail-nth", O_WRONLY)) < 0)
		return fprintf(stderr, "%s: this kernel cannot fail allocations\n", argv[0]), 2;
	if (devices && devices[0])
		MAKE(context, ibv_open_device(devices[0]), ibv_close_device);
	if (!context)
		return 1;
	query(context);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	MAKE(pd, ibv_alloc_pd(context), ibv_dealloc_pd);
	MAKE(cq, ibv_create_cq(context, 16, NULL, channel, 0), ibv_destroy_cq);
	if (pd)
		register_each_kind(pd, memory);
	if (pd && cq && channel)
		use_queues(pd, cq, memory);
	TRY(cq && ibv_destroy_cq(cq));
	TRY(pd && ibv_dealloc_pd(pd));
	TRY(ibv_close_device(context));
	return failures > 0;
}
