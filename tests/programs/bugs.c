/* One small bug for each kind of finding. `bugs KIND` commits it, and `bugs KIND fixed` does not. */
#include "scenarios/endpoint.h"

static struct endpoint a, b;
static bool fixed;

static struct ibv_sge all_of(const struct ibv_mr *mr)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr, mr->length, mr->lkey };
}

static void write_to_b(struct ibv_sge from, size_t offset)
{
	outcome(&a, IBV_WR_RDMA_WRITE, from, offset);
}

static void send_to_b(struct ibv_sge from, struct ibv_sge into)
{
	post_receive(&b, 1, into);
	outcome(&a, IBV_WR_SEND, from, 0);
}

/* Posts a send that cannot complete before `finish_send`, however the threads are scheduled. */
static void start_send(struct ibv_sge from)
{
	post(&a, IBV_WR_SEND, 1, from, 0);
}

static void finish_send(void)
{
	post_receive(&b, 1, span(&b, 0, PAGE));
	next_completion(a.send_cq);
}

static void buffer_changed(void)
{
	start_send(span(&a, 0, 64));
	a.buffer[63] += !fixed;
	finish_send();
	a.buffer[63]++;
}

static void unmapped_memory(void)
{
	void *page = map_pages(PAGE, PROT_READ);
	struct ibv_mr *mr = ibv_reg_mr(a.pd, page, PAGE, 0);
	CHECK(mmap(page, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
	struct ibv_mr *fresh = ibv_reg_mr(a.pd, page, PAGE, 0);
	write_to_b(all_of(fixed ? fresh : mr), 0);
	ibv_dereg_mr(mr);
	ibv_dereg_mr(fresh);
}

static void early_deregistration(void)
{
	struct ibv_mr *mr = ibv_reg_mr(a.pd, a.buffer, 64, 0);
	start_send(all_of(mr));
	if (fixed)
		finish_send();
	ibv_dereg_mr(mr);
}

static void early_ah_destruction(void)
{
	start_send(span(&a, 0, 64));
	if (fixed)
		finish_send();
	ibv_destroy_ah(a.ah);
	a.ah = NULL;
}

static void cq_overflow(void)
{
	struct endpoint sender = open_endpoint((struct options){ .unsolicited = true });
	struct endpoint target = open_endpoint((struct options){ .unsolicited = true, .depth = 8 });
	aim(&sender, address_of(&target));
	aim(&target, address_of(&sender));
	for (int i = 0; i < 1000; i++) {
		outcome(&sender, IBV_WR_RDMA_WRITE_WITH_IMM, span(&sender, 0, 8), 0);
		if (fixed)
			next_completion(target.receive_cq);
	}
	close_endpoint(&sender);
	close_endpoint(&target);
}

#if HAS_RAW_QUEUES
/* An empty send, written to the ring as a GPU kernel would. */
static void ring(uint8_t ctrl1, uint8_t ctrl2, uint32_t count)
{
	struct efadv_wq_attr send, receive;
	struct efadv_cq_attr cq;
	EQUAL(efadv_query_qp_wqs(a.qp, &send, &receive, sizeof(send)), 0);
	EQUAL(efadv_query_cq(a.send_cq, &cq, sizeof(cq)), 0);
	struct efadv_ah_attr ah;
	EQUAL(efadv_query_ah(a.ah, &ah, sizeof(ah)), 0);
	const uint16_t wqe[32] = { [1] = ctrl1 | ctrl2 << 8, [2] = a.peer.qp, [6] = ah.ahn, [8] = QKEY };
	post_receive(&b, 1, span(&b, 0, 8));
	memcpy(send.buffer, wqe, sizeof(wqe));
	__atomic_store_n(send.doorbell, count, __ATOMIC_RELEASE);
	while (!(__atomic_load_n(&cq.buffer[3], __ATOMIC_ACQUIRE) & 1) && state_of(a.qp) != IBV_QPS_ERR)
		;
}

static void doorbell_overrun(void)
{
	ring(0x80, 0x1c, fixed ? 1 : 1000);
}

static void reserved_bits(void)
{
	ring(0x80, fixed ? 0x1c : 0x3c, 1);
}

static void malformed_request(void)
{
	ring(fixed ? 0x80 : 0, 0x1c, 1);
}
#endif

static void out_of_bounds(void)
{
	write_to_b(span(&a, 0, 4096), BUFFER_SIZE - (fixed ? 4096 : 4000));
}

static void stale_key(void)
{
	struct ibv_mr *mr = ibv_reg_mr(b.pd, b.buffer, PAGE, all_access());
	a.peer.rkey = mr->rkey;
	write_to_b(span(&a, 0, 8), 0);
	ibv_dereg_mr(mr);
	if (!fixed)
		write_to_b(span(&a, 0, 8), 0);
}

static void unknown_key(void)
{
	a.peer.rkey += fixed ? 0 : 500;
	write_to_b(span(&a, 0, 8), 0);
}

static void foreign_key(void)
{
	write_to_b(span(fixed ? &a : &b, 0, 8), 0);
}

static void missing_right(void)
{
	struct ibv_mr *mr = ibv_reg_mr(b.pd, b.buffer, PAGE, fixed ? all_access() : IBV_ACCESS_LOCAL_WRITE);
	a.peer.rkey = mr->rkey;
	write_to_b(span(&a, 0, 8), 0);
	ibv_dereg_mr(mr);
}

static void invalid_ah(void)
{
	struct endpoint confused = a;
	confused.ah = fixed ? a.ah : b.ah;
	outcome(&confused, IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0);
}

static void too_long(void)
{
	send_to_b(span(&a, 0, MTU + !fixed), span(&b, 0, 2 * MTU));
}

static void receive_too_short(void)
{
	send_to_b(span(&a, 0, 100), span(&b, 0, fixed ? 100 : 64));
}

static void bad_receive(void)
{
	send_to_b(span(&a, 0, 8), span(fixed ? &b : &a, 0, 8));
}

static void receiver_not_ready(void)
{
	struct endpoint impatient = open_endpoint((struct options){ .no_rnr_retry = true });
	aim(&impatient, address_of(&b));
	if (fixed)
		post_receive(&b, 1, span(&b, 0, 8));
	outcome(&impatient, IBV_WR_SEND, span(&impatient, 0, 8), 0);
	close_endpoint(&impatient);
}

static void no_such_qp(void)
{
	a.peer.qp += fixed ? 0 : 100;
	write_to_b(span(&a, 0, 8), 0);
}

static void wrong_qkey(void)
{
	ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ .qkey = fixed ? QKEY : 1 }, IBV_QP_QKEY);
	write_to_b(span(&a, 0, 8), 0);
}

static void unknown_peer(void)
{
	if (!fixed && !ibv_destroy_ah(b.ah))
		b.ah = NULL;
	write_to_b(span(&a, 0, 8), 0);
}

static void unsolicited_mismatch(void)
{
	struct endpoint other = open_endpoint((struct options){ .unsolicited = !fixed });
	aim(&other, address_of(&b));
	post_receive(&b, 1, span(&b, 0, 8));
	outcome(&other, IBV_WR_RDMA_WRITE_WITH_IMM, span(&other, 0, 8), 0);
	close_endpoint(&other);
}

static void peer_failed(void)
{
	struct partner partner = fork_onto("node0");
	struct endpoint own = open_endpoint((struct options){ 0 });
	connect_to(partner, &own);
	if (partner.child)
		post(&own, IBV_WR_SEND, 1, span(&own, 0, 8), 0);
	meet(partner);
	if (!partner.child && !fixed)
		_exit(0);
	if (!partner.child)
		post_receive(&own, 1, span(&own, 0, 8));
	next_completion(partner.child ? own.send_cq : own.receive_cq);
	close_endpoint(&own);
	join(partner);
}

/* The fault is the fabric's, by a rule. */
static void write_twice(void)
{
	write_to_b(span(&a, 0, 8), 0);
	write_to_b(span(&a, 0, 8), 0);
}

static void flushed(void)
{
	start_send(span(&a, 0, 8));
	if (fixed)
		finish_send();
	set_state(a.qp, IBV_QPS_ERR);
}

static struct ibv_qp *create_qp(enum ibv_qp_type type)
{
	return ibv_create_qp(a.pd, &(struct ibv_qp_init_attr){ .send_cq = a.send_cq, .recv_cq = a.send_cq, .cap = { 8, 8, 1, 1, 0 }, .qp_type = type });
}

static void unsupported(void)
{
	struct ibv_qp *qp = create_qp(fixed ? IBV_QPT_UD : IBV_QPT_RC);
	if (qp)
		ibv_destroy_qp(qp);
}

static void limit_reached(void)
{
	for (int i = 0; i < 300; i++) {
		struct ibv_pd *pd = ibv_alloc_pd(a.context);
		if (fixed)
			ibv_dealloc_pd(pd);
	}
}

static void queue_full(void)
{
	struct ibv_recv_wr request = { .sg_list = &(struct ibv_sge){ (uintptr_t)b.buffer, 8, b.mr->lkey }, .num_sge = 1 }, *bad;
	write_to_b(span(&a, 0, 8), 0);
	for (int i = 0; i < (fixed ? 256 : 1000); i++)
		ibv_post_recv(b.qp, &request, &bad);
}

static void object_in_use(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(a.context);
	struct ibv_mr *mr = ibv_reg_mr(pd, a.buffer, PAGE, 0);
	if (fixed)
		ibv_dereg_mr(mr);
	ibv_dealloc_pd(pd);
}

static void bad_transition(void)
{
	struct ibv_qp *qp = create_qp(IBV_QPT_UD);
	ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1 }, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	set_state(qp, IBV_QPS_RTR);
	ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE | (fixed ? IBV_QP_SQ_PSN : 0));
	ibv_destroy_qp(qp);
}

static void unknown_destination(void)
{
	struct ibv_ah *ah = ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .grh.dgid = a.peer.gid, .is_global = fixed, .port_num = 1 });
	if (ah)
		ibv_destroy_ah(ah);
}

static void register_briefly(void *start, size_t length, unsigned access)
{
	struct ibv_mr *mr = ibv_reg_mr(a.pd, start, length, access);
	if (mr)
		ibv_dereg_mr(mr);
}

static void unpinnable_memory(void)
{
	register_briefly(map_pages(PAGE, PROT_READ), PAGE, fixed ? 0 : IBV_ACCESS_LOCAL_WRITE);
}

static void above_memlock(void)
{
	size_t length = fixed ? PAGE : 1ul << 40;
	register_briefly(map_pages(length, PROT_READ), length, 0);
}

static void invalid_argument(void)
{
	struct ibv_cq *cq = ibv_create_cq(a.context, fixed ? 8 : 1 << 20, NULL, NULL, 0);
	if (cq)
		ibv_destroy_cq(cq);
}

static void overlapping_receives(void)
{
	post_receive(&b, 1, span(&b, 0, 64));
	send_to_b(span(&a, 0, 8), span(&b, fixed ? 64 : 63, 64));
}

static void overlapping_writes(void)
{
	post(&a, IBV_WR_RDMA_WRITE, 77, span(&a, 0, 64), 0);
	write_to_b(span(&a, 0, 64), fixed ? 64 : 63);
	next_completion(a.send_cq);
}

static void leaked_objects(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(a.context);
	if (fixed)
		ibv_dealloc_pd(pd);
}

#define BUG(name) { #name, name }
static const struct {
	const char *name;
	void (*commit)(void);
} bugs[] = {
	BUG(buffer_changed),      BUG(unmapped_memory),      BUG(early_deregistration), BUG(early_ah_destruction),
	BUG(cq_overflow),
#if HAS_RAW_QUEUES
	BUG(doorbell_overrun),    BUG(reserved_bits),        BUG(malformed_request),
#endif
	BUG(out_of_bounds),       BUG(stale_key),            BUG(unknown_key),          BUG(foreign_key),
	BUG(missing_right),       BUG(invalid_ah),           BUG(too_long),             BUG(receive_too_short),
	BUG(bad_receive),         BUG(receiver_not_ready),   BUG(no_such_qp),           BUG(wrong_qkey),
	BUG(unknown_peer),        BUG(unsolicited_mismatch), BUG(peer_failed),          BUG(flushed),
	BUG(unsupported),         BUG(limit_reached),        BUG(queue_full),           BUG(object_in_use),
	BUG(bad_transition),      BUG(unknown_destination),  BUG(unpinnable_memory),    BUG(above_memlock),
	BUG(invalid_argument),    BUG(overlapping_receives), BUG(overlapping_writes),   BUG(leaked_objects),
	{ "memlock_limit", above_memlock },  { "peer_unresponsive", write_twice },
	{ "peer_unreachable", write_twice }, { "injected_fault", write_twice },
};

int main(int argc, char **argv)
{
	fixed = argc > 2;
	for (unsigned i = 0; argc > 1 && i < sizeof(bugs) / sizeof(bugs[0]); i++) {
		if (!strcmp(argv[1], bugs[i].name)) {
			open_pair(&a, &b, (struct options){ 0 });
			bugs[i].commit();
			close_endpoint(&a);
			close_endpoint(&b);
			return 0;
		}
	}
	return 2;
}
