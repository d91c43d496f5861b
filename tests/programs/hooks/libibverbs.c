/* libibverbs OBJECTS: tries the data path of a QP and its CQs. OBJECTS is `classic` or `extended`. */
#include "harness.h"

enum { LENGTH = 8, RECEIVES = 32 };

static struct endpoint self;

/* Uses only the verbs that older programs know. */
static void open_classic(void)
{
	self.context = open_card();
	self.buffer = map_pages(BUFFER_SIZE, PROT_READ | PROT_WRITE);
	CHECK(self.pd = ibv_alloc_pd(self.context));
	CHECK(self.mr = ibv_reg_mr(self.pd, self.buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE));
	CHECK(self.channel = ibv_create_comp_channel(self.context));
	CHECK(self.send_cq = ibv_create_cq(self.context, RECEIVES, NULL, NULL, 0));
	CHECK(self.receive_cq = ibv_create_cq(self.context, RECEIVES, NULL, self.channel, 0));
	struct ibv_qp_init_attr attributes = {
		.send_cq = self.send_cq,
		.recv_cq = self.receive_cq,
		.cap = { RECEIVES, RECEIVES, 1, 1, 0 },
		.qp_type = IBV_QPT_UD,
	};
	CHECK(self.qp = ibv_create_qp(self.pd, &attributes));
	make_ready(self.qp, false);
}

static int post_send(void)
{
	struct ibv_sge buffer = span(&self, 0, LENGTH);
	struct ibv_send_wr *bad, request = {
		.sg_list = &buffer,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { self.ah, self.peer.qp, QKEY },
	};
	return ibv_post_send(self.qp, &request, &bad);
}

void send_to_self(void)
{
	EQUAL(post_send(), 0);
}

void drain(void)
{
	struct ibv_wc completion;
	while (ibv_poll_cq(self.send_cq, 1, &completion) || ibv_poll_cq(self.receive_cq, 1, &completion))
		EQUAL(completion.status, IBV_WC_SUCCESS);
}

static void try_start_poll(const char *name, struct ibv_cq *cq)
{
	struct ibv_cq_ex *extended = (struct ibv_cq_ex *)cq;
	send_to_self();
	watch("rx_pkts");
	if (ibv_start_poll(extended, &(struct ibv_poll_cq_attr){ 0 }) == 0)
		ibv_end_poll(extended);
	report(name, extended->start_poll);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 2);
	bool is_classic = !strcmp(argv[1], "classic");
	if (is_classic)
		open_classic();
	else
		self = open_endpoint((struct options){ .datagram = true, .channel = true });
	aim(&self, address_of(&self));
	for (int i = 0; i < RECEIVES; i++)
		post_receive(&self, i, span(&self, PAGE, GRH + LENGTH));
	warm_up();

	const struct ibv_context_ops *ops = &self.context->ops;
	report("post_recv", ops->post_recv);
	TRY_POST("post_send", ops->post_send, post_send());
	TRY_POLL("poll_cq", ops->poll_cq, ibv_poll_cq(self.receive_cq, 1, &(struct ibv_wc){ 0 }));
	TRY_POLL("req_notify_cq", ops->req_notify_cq, ibv_req_notify_cq(self.receive_cq, 0));
	if (is_classic)
		return 0;

	watch("tx_pkts");
	post(&self, IBV_WR_SEND, 0, span(&self, 0, LENGTH), 0);
	report("wr_complete", ibv_qp_to_qp_ex(self.qp)->wr_complete);
	try_start_poll("start_poll(send_cq)", self.send_cq);
	try_start_poll("start_poll(recv_cq)", self.receive_cq);
	return 0;
}
