#include "endpoint.h"

#include <inttypes.h>
#include <sys/socket.h>

void check_equal(long long actual, long long expected, const char *what, const char *file, int line)
{
	if (actual != expected) {
		fprintf(stderr, "%s:%d: %s is %lld, not %lld (errno: %m)\n", file, line, what, actual, expected);
		_exit(1);
	}
}

static struct ibv_context *open_card_at(int position)
{
	int count = 0;
	struct ibv_device **devices = ibv_get_device_list(&count);
	CHECK(position < count);
	struct ibv_context *context = ibv_open_device(devices[position]);
	CHECK(context);
	ibv_free_device_list(devices);
	return context;
}

struct ibv_context *open_card(void)
{
	return open_card_at(0);
}

unsigned all_access(void)
{
	return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
}

void *map_pages(size_t length, int protection)
{
	void *pages = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

static struct ibv_cq *create_cq(const struct endpoint *endpoint, struct options options, struct ibv_comp_channel *channel)
{
	struct ibv_cq_init_attr_ex attributes = { .cqe = 2 * options.depth, .channel = channel, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct efadv_cq_init_attr efa = { .wc_flags = options.source_gid ? EFADV_WC_EX_WITH_SGID : 0 };
#if HAS_WRITE
	struct efadv_device_attr card;
	EQUAL(efadv_query_device(endpoint->context, &card, sizeof(card)), 0);
	if (card.device_caps & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV)
		efa.wc_flags |= EFADV_WC_EX_WITH_IS_UNSOLICITED;
#endif
	struct ibv_cq_ex *cq = efadv_create_cq(endpoint->context, &attributes, &efa, sizeof(efa));
	CHECK(cq);
	return ibv_cq_ex_to_cq(cq);
}

static struct ibv_qp *create_qp(const struct endpoint *endpoint, struct options options)
{
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = endpoint->send_cq,
		.recv_cq = endpoint->receive_cq,
		.cap = { options.depth, options.send_only ? 0 : options.depth, 2, 3, options.wide ? 80 : 32 },
		.qp_type = options.datagram ? IBV_QPT_UD : IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = endpoint->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	if (options.datagram)
		return ibv_create_qp_ex(endpoint->context, &attributes);

	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	attributes.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
#if HAS_WRITE
	attributes.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	efa.flags |= options.unsolicited ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0;
#endif
#if HAS_RAW_QUEUES
	efa.flags |= options.wide ? EFADV_QP_FLAGS_INLINE_WRITE : 0;
#endif
	return efadv_create_qp_ex(endpoint->context, &attributes, &efa, sizeof(efa));
}

struct endpoint open_endpoint(struct options options)
{
	struct endpoint endpoint = { 0 };
	if (options.beside) {
		endpoint = *options.beside;
	} else {
		endpoint.context = open_card_at(options.card);
		CHECK(endpoint.pd = ibv_alloc_pd(endpoint.context));
		endpoint.buffer = map_pages(BUFFER_SIZE, PROT_READ | PROT_WRITE);
		CHECK(endpoint.mr = ibv_reg_mr(endpoint.pd, endpoint.buffer, BUFFER_SIZE, all_access()));
	}
	if (options.channel)
		CHECK(endpoint.channel = ibv_create_comp_channel(endpoint.context));
	options.depth = options.depth ? options.depth : 256;
	endpoint.send_cq = create_cq(&endpoint, options, NULL);
	endpoint.receive_cq = create_cq(&endpoint, options, endpoint.channel);
	CHECK(endpoint.qp = create_qp(&endpoint, options));
	make_ready(endpoint.qp, options.no_rnr_retry);
	return endpoint;
}

void close_endpoint(struct endpoint *endpoint)
{
	EQUAL(ibv_destroy_qp(endpoint->qp), 0);
	EQUAL(ibv_destroy_cq(endpoint->send_cq), 0);
	EQUAL(ibv_destroy_cq(endpoint->receive_cq), 0);
	if (endpoint->channel)
		EQUAL(ibv_destroy_comp_channel(endpoint->channel), 0);
	if (endpoint->ah)
		EQUAL(ibv_destroy_ah(endpoint->ah), 0);
	EQUAL(ibv_dereg_mr(endpoint->mr), 0);
	EQUAL(ibv_dealloc_pd(endpoint->pd), 0);
	EQUAL(ibv_close_device(endpoint->context), 0);
	munmap(endpoint->buffer, BUFFER_SIZE);
}

void make_ready(struct ibv_qp *qp, bool no_rnr_retry)
{
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	EQUAL(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), 0);
	set_state(qp, IBV_QPS_RTR);
	attributes.qp_state = IBV_QPS_RTS;
	EQUAL(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_SQ_PSN | (no_rnr_retry ? IBV_QP_RNR_RETRY : 0)), 0);
}

void set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	EQUAL(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE), 0);
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attributes;
	EQUAL(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }), 0);
	return attributes.qp_state;
}

struct address address_of(const struct endpoint *endpoint)
{
	struct address address = { .qp = endpoint->qp->qp_num, .rkey = endpoint->mr->rkey, .buffer = (uintptr_t)endpoint->buffer };
	EQUAL(ibv_query_gid(endpoint->context, 1, 0, &address.gid), 0);
	return address;
}

struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid gid)
{
	return ibv_create_ah(pd, &(struct ibv_ah_attr){ .grh.dgid = gid, .is_global = 1, .port_num = 1 });
}

void aim(struct endpoint *endpoint, struct address peer)
{
	endpoint->peer = peer;
	CHECK(endpoint->ah = create_ah(endpoint->pd, peer.gid));
	/* The card takes this long to report a new AH in its receives. */
	usleep(10);
}

void open_pair(struct endpoint *a, struct endpoint *b, struct options options)
{
	*a = open_endpoint(options);
	*b = open_endpoint(options);
	aim(a, address_of(b));
	aim(b, address_of(a));
}

struct ibv_sge span(const struct endpoint *endpoint, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)endpoint->buffer + offset, length, endpoint->mr->lkey };
}

void post_receive(struct endpoint *endpoint, uint64_t id, struct ibv_sge buffer)
{
	struct ibv_recv_wr request = { .wr_id = id, .sg_list = &buffer, .num_sge = 1 }, *bad;
	EQUAL(ibv_post_recv(endpoint->qp, &request, &bad), 0);
}

void post(struct endpoint *endpoint, enum ibv_wr_opcode operation, uint64_t id, struct ibv_sge local, size_t remote)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(endpoint->qp);
	struct address peer = endpoint->peer;
	ibv_wr_start(qp);
	qp->wr_id = id;
	if (operation == IBV_WR_SEND)
		ibv_wr_send(qp);
	else if (operation == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, peer.rkey, peer.buffer + remote);
	else if (operation == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, peer.rkey, peer.buffer + remote);
	else
		ibv_wr_rdma_write_imm(qp, peer.rkey, peer.buffer + remote, id);
	ibv_wr_set_sge(qp, local.lkey, local.addr, local.length);
	ibv_wr_set_ud_addr(qp, endpoint->ah, peer.qp, QKEY);
	EQUAL(ibv_wr_complete(qp), 0);
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int found;
	while (!(found = ibv_poll_cq(cq, 1, &completion)))
		;
	EQUAL(found, 1);
	return completion;
}

uint32_t outcome(struct endpoint *endpoint, enum ibv_wr_opcode operation, struct ibv_sge local, size_t remote)
{
	post(endpoint, operation, 77, local, remote);
	struct ibv_wc completion = next_completion(endpoint->send_cq);
	EQUAL(completion.wr_id, 77);
	return completion.vendor_err;
}

void check_delivery(struct endpoint *from, struct endpoint *to)
{
	fill(from->buffer, 100, from->qp->qp_num);
	memset(to->buffer + PAGE, 0, 100);
	post_receive(to, 5, span(to, PAGE, 100));
	EQUAL(outcome(from, IBV_WR_SEND, span(from, 0, 100), 0), OK);
	struct ibv_wc completion = next_completion(to->receive_cq);
	EQUAL(completion.vendor_err, OK);
	EQUAL(completion.byte_len, 100);
	CHECK(holds(to->buffer + PAGE, 100, from->qp->qp_num));
}

/* Does not repeat within a buffer, so a misplaced piece shows. */
static uint8_t pattern(size_t index, unsigned seed)
{
	return (index + 1 + seed * UINT64_C(0x10001)) * UINT64_C(0x9e3779b97f4a7c15) >> 56;
}

void fill(uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern(i, seed);
}

bool holds(const uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		if (bytes[i] != pattern(i, seed))
			return false;
	return true;
}

uint64_t port_counter(const struct endpoint *endpoint, const char *name)
{
	char path[512];
	uint64_t value = 0;
	snprintf(path, sizeof(path), "%s/ports/1/hw_counters/%s", endpoint->context->device->ibdev_path, name);
	/* The kernel keeps a counter's value for 12 ms. */
	usleep(20000);
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%" SCNu64, &value) == 1);
	fclose(file);
	return value;
}

struct partner fork_onto(const char *node)
{
	int sockets[2];
	EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
	pid_t child = fork();
	CHECK(child >= 0);
	if (!child)
		setenv("SOFTEFA_NODE", node, 1);
	/* Puts the child on another host. */
	if (!child && getenv("PARTNER_FABRIC"))
		setenv("SOFTEFA_FABRIC", getenv("PARTNER_FABRIC"), 1);
	close(sockets[!child]);
	return (struct partner){ child, sockets[!!child] };
}

void exchange(struct partner partner, void *value, size_t size)
{
	EQUAL(write(partner.socket, value, size), size);
	EQUAL(read(partner.socket, value, size), size);
}

void meet(struct partner partner)
{
	exchange(partner, &(char){ 0 }, 1);
}

void connect_to(struct partner partner, struct endpoint *endpoint)
{
	struct address address = address_of(endpoint);
	exchange(partner, &address, sizeof(address));
	aim(endpoint, address);
	meet(partner);
}

void join(struct partner partner)
{
	if (!partner.child)
		exit(0);
	EQUAL(status_of(partner.child), 0);
}

int status_of(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
