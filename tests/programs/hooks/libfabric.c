/*
 * libfabric FABRIC SETUP: tries the operations of an endpoint of the fabric `efa` or `efa-direct`.
 * SETUP is `plain`, `counter` or `wait`. A counter or a wait object makes the provider use other functions.
 */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "harness.h"

enum { LENGTH = 8, RECEIVES = 32, CONTEXTS = 128, TAG = 1, DATA = 2 };

static struct fid_fabric *fabric;
static struct fid_ep *ep;
static struct fid_cq *cq;
static struct fid_cntr *counter;
static fi_addr_t self;
static struct { char local[LENGTH], remote[LENGTH]; } memory;
static void *descriptor;
static uint64_t key;
static struct iovec local = { memory.local, LENGTH };
static struct fi_cq_data_entry entry;

/* `efa-direct` needs a context of its own for each request. */
static void *context(void)
{
	static struct fi_context2 contexts[CONTEXTS];
	static int used;
	CHECK(used < CONTEXTS);
	return &contexts[used++];
}

static struct fi_info *find_fabric(const char *name, uint64_t capabilities)
{
	struct fi_info *info, *hints = fi_allocinfo();
	hints->caps = capabilities;
	hints->mode = FI_CONTEXT2 | FI_RX_CQ_DATA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->fabric_attr->name = strdup(name);
	EQUAL(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info), 0);
	fi_freeinfo(hints);
	return info;
}

static void open_self(struct fi_info *info, bool has_counter, enum fi_wait_obj wait)
{
	struct fid_domain *domain;
	struct fid_av *av;
	/* No preloaded library is searched for a symbol of a handle. */
	typeof(fi_fabric) *open_fabric = getenv("BY_HANDLE") ? dlsym(dlopen("libfabric.so.1", RTLD_LAZY), "fi_fabric") : fi_fabric;
	EQUAL(open_fabric(info->fabric_attr, &fabric, NULL), 0);
	EQUAL(fi_domain(fabric, info, &domain, NULL), 0);
	EQUAL(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL), 0);
	struct fi_cq_attr cq_attributes = { .format = FI_CQ_FORMAT_DATA, .wait_obj = wait };
	EQUAL(fi_cq_open(domain, &cq_attributes, &cq, NULL), 0);
	EQUAL(fi_endpoint(domain, info, &ep, NULL), 0);
	EQUAL(fi_ep_bind(ep, &av->fid, 0), 0);
	EQUAL(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV), 0);
	if (has_counter) {
		EQUAL(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &counter, NULL), 0);
		EQUAL(fi_ep_bind(ep, &counter->fid, FI_RECV), 0);
	}
	EQUAL(fi_enable(ep), 0);

	char name[64];
	EQUAL(fi_getname(&ep->fid, name, &(size_t){ sizeof(name) }), 0);
	EQUAL(fi_av_insert(av, name, 1, &self, 0, NULL), 1);

	struct fid_mr *mr;
	uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
	EQUAL(fi_mr_reg(domain, &memory, sizeof(memory), access, 0, 0, 0, &mr, NULL), 0);
	descriptor = fi_mr_desc(mr);
	key = fi_mr_key(mr);
	for (int i = 0; i < RECEIVES; i++)
		EQUAL(fi_recv(ep, memory.remote, LENGTH, descriptor, FI_ADDR_UNSPEC, context()), 0);
}

void send_to_self(void)
{
	EQUAL(fi_send(ep, memory.local, LENGTH, descriptor, self, context()), 0);
}

void drain(void)
{
	ssize_t result;
	while ((result = fi_cq_read(cq, &entry, 1)) > 0)
		;
	EQUAL(result, -FI_EAGAIN);
}

static ssize_t send_with(uint64_t flags)
{
	return fi_sendmsg(ep, &(struct fi_msg){ &local, &descriptor, 1, self, context(), 0 }, flags);
}

static void try_messages(void)
{
	const struct fi_ops_msg *ops = ep->msg;
	const void *bytes = memory.local;
	TRY_POST("send", ops->send, fi_send(ep, bytes, LENGTH, descriptor, self, context()));
	TRY_POST("sendv", ops->sendv, fi_sendv(ep, &local, &descriptor, 1, self, context()));
	TRY_POST("sendmsg", ops->sendmsg, send_with(0));
	TRY_POST("inject", ops->inject, fi_inject(ep, bytes, LENGTH, self));
	TRY_POST("senddata", ops->senddata, fi_senddata(ep, bytes, LENGTH, descriptor, DATA, self, context()));
	TRY_POST("injectdata", ops->injectdata, fi_injectdata(ep, bytes, LENGTH, DATA, self));
}

static void try_tagged_messages(void)
{
	const struct fi_ops_tagged *ops = ep->tagged;
	const void *bytes = memory.local;
	struct fi_msg_tagged message = { &local, &descriptor, 1, self, TAG, 0, context(), 0 };
	TRY_POST("tsend", ops->send, fi_tsend(ep, bytes, LENGTH, descriptor, self, TAG, context()));
	TRY_POST("tsendv", ops->sendv, fi_tsendv(ep, &local, &descriptor, 1, self, TAG, context()));
	TRY_POST("tsendmsg", ops->sendmsg, fi_tsendmsg(ep, &message, 0));
	TRY_POST("tinject", ops->inject, fi_tinject(ep, bytes, LENGTH, self, TAG));
	TRY_POST("tsenddata", ops->senddata, fi_tsenddata(ep, bytes, LENGTH, descriptor, DATA, self, TAG, context()));
	TRY_POST("tinjectdata", ops->injectdata, fi_tinjectdata(ep, bytes, LENGTH, DATA, self, TAG));
}

static void try_reads_and_writes(bool can_inject)
{
	const struct fi_ops_rma *ops = ep->rma;
	void *bytes = memory.local;
	uint64_t remote = (uintptr_t)memory.remote;
	struct fi_rma_iov range = { remote, LENGTH, key };
	struct fi_msg_rma message = { &local, &descriptor, 1, self, &range, 1, context(), 0 };
	TRY_POST("read", ops->read, fi_read(ep, bytes, LENGTH, descriptor, self, remote, key, context()));
	TRY_POST("readv", ops->readv, fi_readv(ep, &local, &descriptor, 1, self, remote, key, context()));
	TRY_POST("readmsg", ops->readmsg, fi_readmsg(ep, &message, 0));
	TRY_POST("write", ops->write, fi_write(ep, bytes, LENGTH, descriptor, self, remote, key, context()));
	TRY_POST("writev", ops->writev, fi_writev(ep, &local, &descriptor, 1, self, remote, key, context()));
	TRY_POST("writemsg", ops->writemsg, fi_writemsg(ep, &message, 0));
	TRY_POST("writedata", ops->writedata, fi_writedata(ep, bytes, LENGTH, descriptor, DATA, self, remote, key, context()));
	if (can_inject) {
		TRY_POST("inject_write", ops->inject, fi_inject_write(ep, bytes, LENGTH, self, remote, key));
		TRY_POST("inject_writedata", ops->injectdata, fi_inject_writedata(ep, bytes, LENGTH, DATA, self, remote, key));
	}
}

/* The provider posts a receipt from inside the read that finds this message. That same read must send it. */
static void try_receipt(void)
{
	EQUAL(send_with(FI_DELIVERY_COMPLETE), 0);
	watch("tx_pkts");
	fi_cq_read(cq, &entry, 1);
	report("cq_read(receipt)", cq->ops->read);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 3);
	bool is_direct = !strcmp(argv[1], "efa-direct");
	bool has_counter = !strcmp(argv[2], "counter"), waits = !strcmp(argv[2], "wait");
	/* Otherwise, a message to the same node would bypass the card. */
	setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 1);
	struct fi_info *info = find_fabric(argv[1], FI_MSG | FI_RMA | (is_direct ? 0 : FI_TAGGED));
	open_self(info, has_counter, waits ? FI_WAIT_FD : FI_WAIT_NONE);
	warm_up();

	fi_addr_t source;
	TRY_POLL("cq_read", cq->ops->read, fi_cq_read(cq, &entry, 1));
	TRY_POLL("cq_readfrom", cq->ops->readfrom, fi_cq_readfrom(cq, &entry, 1, &source));
	if (has_counter) {
		TRY_POLL("cntr_read", counter->ops->read, fi_cntr_read(counter));
		TRY_POLL("cntr_wait", counter->ops->wait, fi_cntr_wait(counter, UINT64_MAX, 0));
	} else if (waits) {
		TRY_POLL("cq_sread", cq->ops->sread, fi_cq_sread(cq, &entry, 1, NULL, 0));
		TRY_POLL("cq_sreadfrom", cq->ops->sreadfrom, fi_cq_sreadfrom(cq, &entry, 1, &source, NULL, 0));
		TRY_POLL("trywait", fabric->ops->trywait, fi_trywait(fabric, &(struct fid *){ &cq->fid }, 1));
	} else {
		try_messages();
		try_reads_and_writes(!is_direct);
		if (!is_direct) {
			try_tagged_messages();
			try_receipt();
		}
	}
	return 0;
}
