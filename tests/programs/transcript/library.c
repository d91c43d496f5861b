/* Calls through the library. */
#include "transcript.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static void print_bytes(const char *name, const void *value, size_t size)
{
	for (size_t at = 0; at < size; at += 4)
		printf("%s+%zu: %#x\n", name, at, *(const uint32_t *)((const uint8_t *)value + at));
}

static void attributes(struct ibv_context *context)
{
	static struct ibv_device_attr_ex device;
	static struct ibv_port_attr port;
	static struct efadv_device_attr efa;
	struct ibv_gid_entry entries[2];
	__be16 pkey = 0;
	STATUS(ibv_query_device_ex(context, NULL, &device));
	device.orig_attr.node_guid = 0;
	print_bytes("device", &device, sizeof(device));
	STATUS(ibv_query_port(context, 1, &port));
	print_bytes("port", &port, sizeof(port));
	STATUS(efadv_query_device(context, &efa, sizeof(efa)));
	print_bytes("efa", &efa, sizeof(efa));
	STATUS(context->device->node_type);
	STATUS((int)ibv_query_gid_table(context, entries, 2, 0));
	printf("GID entry: %u %u %u %u\n", entries->gid_index, entries->port_num, entries->gid_type, entries->ndev_ifindex);
	for (int number = 0; number < 3; number++) {
		for (int index = 0; index < 2; index++) {
			STATUS(ibv_query_gid(context, number, index, &entries->gid));
			STATUS(ibv_query_pkey(context, number, index, &pkey));
		}
	}
	STATUS(pkey);
}

static void what_is_absent(const struct endpoint *e)
{
	OBJECT(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }));
	OBJECT(ibv_alloc_mw(e->pd, IBV_MW_TYPE_2));
	OBJECT(ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){ .length = 64 }));
	OBJECT(ibv_alloc_null_mr(e->pd));
	OBJECT(ibv_open_xrcd(e->context, &(struct ibv_xrcd_init_attr){ 0 }));
	STATUS(ibv_resize_cq(e->send_cq, 1024));
	STATUS(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
	STATUS(ibv_dealloc_pd(e->pd));
	STATUS(ibv_destroy_cq(e->send_cq));
}

static void regions(const struct endpoint *e)
{
	const size_t lengths[] = { 0, 1, BUFFER_SIZE, 1ul << 40, 1ul << 50, SIZE_MAX };
	for (unsigned bit = 0; bit < 32; bit++) {
		printf("access bit %u\n", bit);
		OBJECT(ibv_reg_mr(e->pd, e->buffer, PAGE, 1u << bit));
		OBJECT(ibv_reg_mr(e->pd, e->buffer, PAGE, 1u << bit | IBV_ACCESS_LOCAL_WRITE));
	}
	for (size_t i = 0; i < COUNT(lengths); i++) {
		printf("length %zu\n", lengths[i]);
		OBJECT(ibv_reg_mr(e->pd, e->buffer, lengths[i], IBV_ACCESS_LOCAL_WRITE));
		OBJECT(ibv_reg_mr(e->pd, map_pages(PAGE, PROT_READ), lengths[i], IBV_ACCESS_LOCAL_WRITE));
		OBJECT(ibv_reg_mr_iova(e->pd, e->buffer, lengths[i], -(uint64_t)PAGE, 0));
		OBJECT(ibv_reg_dmabuf_mr(e->pd, 0, lengths[i], 0, -1, 0));
		OBJECT(ibv_reg_dmabuf_mr(e->pd, 0, lengths[i], 0, 1, 0));
	}
}

static void queues(const struct endpoint *e)
{
	const int depths[] = { 0, 1, 3, 4096, 4097, 32768, 32769 };
	for (size_t i = 0; i < COUNT(depths); i++) {
		const struct ibv_cq *cq = OBJECT(ibv_create_cq(e->context, depths[i], NULL, NULL, 0));
		printf("depth %d gives %d\n", depths[i], cq ? cq->cqe : -1);
		for (int field = 0; field < 5; field++) {
			uint32_t cap[] = { 4, 4, 1, 1, 0 };
			/* libefa divides by the number of receive buffers. */
			cap[field] = field == 3 && !depths[i] ? 2 : depths[i];
			struct ibv_qp_init_attr wanted = { .send_cq = e->send_cq, .recv_cq = e->send_cq, .qp_type = IBV_QPT_UD };
			memcpy(&wanted.cap, cap, sizeof(cap));
			struct ibv_qp *qp = OBJECT(ibv_create_qp(e->pd, &wanted));
			if (qp && !ibv_query_qp(qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_CAP, &wanted))
				print_bytes("capacity", &wanted.cap, sizeof(wanted.cap));
		}
	}
}

/* Every transition, with the attributes that it needs and each one more or fewer. */
static void transitions(struct options options)
{
	const int needed[] = { [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, [IBV_QPS_RTS] = IBV_QP_SQ_PSN, [IBV_QPS_ERR] = 0 };
	const enum ibv_qp_state path[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR };
	struct endpoint e = open_endpoint(options);
	bool moved = true;
	for (size_t from = 0; from < COUNT(path); from++, moved = true) {
		for (int to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++) {
			printf("from %d to %d:", path[from], to);
			for (int bit = -1; bit < 21; bit++) {
				for (size_t step = 0; moved && step <= from; step++) {
					struct ibv_qp_attr next = { .qp_state = path[step], .port_num = 1 };
					EQUAL(ibv_modify_qp(e.qp, &next, IBV_QP_STATE | needed[path[step]]), 0);
				}
				struct ibv_qp_attr change = { .qp_state = to, .cur_qp_state = path[from], .port_num = 1, .alt_port_num = 1,
							      .ah_attr.port_num = 1, .alt_ah_attr.port_num = 1 };
				int mask = IBV_QP_STATE | (to == (int)path[from] || path[from] == IBV_QPS_SQD ? 0 : needed[to]);
				int error = ibv_modify_qp(e.qp, &change, bit < 0 ? mask : mask ^ 1 << bit);
				printf(" %d", error);
				moved = !error;
			}
			putchar('\n');
		}
	}
	for (int bit = 0; bit < 21; bit++)
		STATUS(ibv_query_qp(e.qp, &(struct ibv_qp_attr){ 0 }, 1 << bit, &(struct ibv_qp_init_attr){ 0 }));
	close_endpoint(&e);
}

static void print_completion(const char *what, struct ibv_cq *cq)
{
	struct ibv_wc wc = next_completion(cq);
	printf("%s: id %#lx status %d vendor_err %u", what, wc.wr_id, wc.status, wc.vendor_err);
	if (wc.status == IBV_WC_SUCCESS)
		printf(" opcode %d flags %#x length %u", wc.opcode, wc.wc_flags, wc.opcode & IBV_WC_RECV ? wc.byte_len : 0);
	putchar('\n');
}

static void completions(void)
{
	const enum ibv_wr_opcode operations[] = { IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM };
	const struct {
		size_t local, length, remote;
	} shapes[] = { { 0, 0, 0 }, { 1, 100, 3 }, { 0, MTU, 0 }, { 5, 1 << 20, 7 }, { BUFFER_SIZE - 1, 2, 0 }, { 0, 2, BUFFER_SIZE - 1 } };
	for (size_t i = 0; i < COUNT(operations); i++) {
		for (size_t j = 0; j < COUNT(shapes); j++) {
			struct endpoint a, b;
			open_pair(&a, &b, (struct options){ 0 });
			fill(a.buffer + shapes[j].local, shapes[j].local < PAGE ? shapes[j].length : 0, 1);
			post_receive(&b, 1, span(&b, 0, 200));
			post(&a, operations[i], UINT64_C(0xfedcba9876543210) + j, span(&a, shapes[j].local, shapes[j].length), shapes[j].remote);
			print_completion("request", a.send_cq);
			set_state(b.qp, IBV_QPS_ERR);
			print_completion("receive", b.receive_cq);
			STATUS(shapes[j].remote < PAGE && holds(b.buffer + shapes[j].remote, shapes[j].length, 1));
			close_endpoint(&a);
			close_endpoint(&b);
		}
	}
}

void library_calls(void)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	attributes(e.context);
	what_is_absent(&e);
	regions(&e);
	queues(&e);
	STATUS(ibv_close_device(e.context));
	transitions((struct options){ 0 });
	transitions((struct options){ .datagram = true });
	completions();
}
