/* Programs that fail after libfabric has met errors of its own. */
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include "../scenarios/endpoint.h"

static struct fid_domain *domain;
static struct fid_ep *ep;
static struct fid_cq *cq;
static struct fid_av *av;
static fi_addr_t peer;
static char buffer[64];
static struct fid_mr *mr;

static void open_domain(void)
{
	struct fi_info *info, *hints = fi_allocinfo();
	struct fid_fabric *fabric;
	hints->caps = FI_MSG | FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->fabric_attr->name = strdup("efa");
	EQUAL(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info), 0);
	EQUAL(fi_fabric(info->fabric_attr, &fabric, NULL), 0);
	EQUAL(fi_domain(fabric, info, &domain, NULL), 0);
	EQUAL(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL), 0);
	EQUAL(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL), 0);
	EQUAL(fi_endpoint(domain, info, &ep, NULL), 0);
}

static struct partner connect_pair(void)
{
	setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 1);
	struct partner partner = fork_onto("node0");
	char name[64];
	open_domain();
	EQUAL(fi_ep_bind(ep, &av->fid, 0), 0);
	EQUAL(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV), 0);
	EQUAL(fi_enable(ep), 0);
	EQUAL(fi_mr_reg(domain, buffer, sizeof(buffer), FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL), 0);
	EQUAL(fi_getname(&ep->fid, name, &(size_t){ sizeof(name) }), 0);
	exchange(partner, name, sizeof(name));
	EQUAL(fi_av_insert(av, name, 1, &peer, 0, NULL), 1);
	meet(partner);
	return partner;
}

static ssize_t poll_once(void)
{
	return fi_cq_read(cq, &(struct fi_cq_entry){ 0 }, 1);
}

static ssize_t next_result(void)
{
	ssize_t result;
	while ((result = poll_once()) == -FI_EAGAIN)
		;
	return result;
}

/* The `efa` fabric has no receives until it is polled, so the child's card refuses the message. */
static void send_too_early(struct partner partner)
{
	if (partner.child) {
		while (fi_send(ep, buffer, 8, fi_mr_desc(mr), peer, NULL) == -FI_EAGAIN)
			poll_once();
		while (system("softefa status --json | grep -q receiver-not-ready"))
			poll_once();
	}
	meet(partner);
}

static void deliver(struct partner partner)
{
	if (!partner.child)
		EQUAL(fi_recv(ep, buffer, 8, fi_mr_desc(mr), FI_ADDR_UNSPEC, NULL), 0);
	EQUAL(next_result(), 1);
	meet(partner);
}

SCENARIO(a_message_is_delivered_late)
{
	struct partner partner = connect_pair();
	send_too_early(partner);
	deliver(partner);
	join(partner);
	exit(1);
}

SCENARIO(a_message_is_never_delivered)
{
	struct partner partner = connect_pair();
	send_too_early(partner);
	join(partner);
	exit(1);
}

SCENARIO(a_write_takes_an_offset_for_an_address)
{
	struct partner partner = connect_pair();
	uint64_t key = fi_mr_key(mr);
	exchange(partner, &key, sizeof(key));
	send_too_early(partner);
	deliver(partner);
	if (!partner.child)
		for (;;)
			poll_once();
	while (fi_write(ep, buffer, 8, fi_mr_desc(mr), peer, 16, key, NULL) == -FI_EAGAIN)
		poll_once();
	EQUAL(next_result(), 1);
}

SCENARIO(a_buffer_is_read_only)
{
	open_domain();
	EQUAL(fi_mr_reg(domain, map_pages(PAGE, PROT_READ), PAGE, FI_SEND | FI_RECV, 0, 0, 0, &mr, NULL), 0);
}

SCENARIO(a_cq_is_too_deep)
{
	open_domain();
	EQUAL(fi_cq_open(domain, &(struct fi_cq_attr){ .size = 1 << 16, .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL), 0);
}
