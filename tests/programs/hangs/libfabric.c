/*
 * libfabric FABRIC KIND: hangs in one way, on the fabric `efa` or `efa-direct`. After enough traffic to wrap its
 * rings, node0 sends one more message to node1.
 *
 * With `more`, that message has FI_MORE. With `asleep`, node1 does not poll for it. With `deadlock`, it is not sent.
 */
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "../scenarios/endpoint.h"

enum { LENGTH = 8, ROUNDS = 700, NAME_SIZE = 64 };

static struct fid_ep *ep;
static struct fid_cq *cq;
static struct fid_av *av;
static char buffer[LENGTH];
static void *descriptor;
static struct fi_context2 context;

static void open_fabric(const char *name)
{
	struct fi_info *info, *hints = fi_allocinfo();
	hints->caps = FI_MSG;
	hints->mode = FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->fabric_attr->name = strdup(name);
	EQUAL(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info), 0);
	fi_freeinfo(hints);

	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_mr *mr;
	EQUAL(fi_fabric(info->fabric_attr, &fabric, NULL), 0);
	EQUAL(fi_domain(fabric, info, &domain, NULL), 0);
	EQUAL(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL), 0);
	EQUAL(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL), 0);
	EQUAL(fi_endpoint(domain, info, &ep, NULL), 0);
	EQUAL(fi_ep_bind(ep, &av->fid, 0), 0);
	EQUAL(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV), 0);
	EQUAL(fi_enable(ep), 0);
	EQUAL(fi_mr_reg(domain, buffer, LENGTH, FI_SEND | FI_RECV, 0, 0, 0, &mr, NULL), 0);
	descriptor = fi_mr_desc(mr);
}

/* Asking for more entries than there are is what keeps a library from ringing the CQ's doorbell. */
static void await_completion(void)
{
	struct fi_cq_entry entries[4];
	ssize_t found;
	while ((found = fi_cq_read(cq, entries, 4)) == -FI_EAGAIN)
		;
	EQUAL(found, 1);
}

static void send_with(fi_addr_t peer, uint64_t flags)
{
	struct fi_msg message = { &(struct iovec){ buffer, LENGTH }, &descriptor, 1, peer, &context, 0 };
	ssize_t result;
	while ((result = fi_sendmsg(ep, &message, flags | FI_COMPLETION)) == -FI_EAGAIN)
		fi_cq_read(cq, NULL, 0);
	EQUAL(result, 0);
}

static void receive(void)
{
	EQUAL(fi_recv(ep, buffer, LENGTH, descriptor, FI_ADDR_UNSPEC, &context), 0);
}

/* Some builds of libfabric look for cards while they load, which fixes the node, so the child starts afresh. */
static struct partner start_partner(char **argv)
{
	if (getenv("IS_PARTNER"))
		return (struct partner){ .socket = STDIN_FILENO };
	struct partner partner = fork_onto("node1");
	if (!partner.child) {
		setenv("IS_PARTNER", "1", 1);
		dup2(partner.socket, STDIN_FILENO);
		EQUAL(execvp(argv[0], argv), 0);
	}
	return partner;
}

int main(int argc, char **argv)
{
	EQUAL(argc, 3);
	struct partner partner = start_partner(argv);
	open_fabric(argv[1]);
	char name[NAME_SIZE];
	fi_addr_t peer;
	EQUAL(fi_getname(&ep->fid, name, &(size_t){ sizeof(name) }), 0);
	exchange(partner, name, sizeof(name));
	EQUAL(fi_av_insert(av, name, 1, &peer, 0, NULL), 1);
	for (int i = 0; i < ROUNDS; i++) {
		if (partner.child)
			send_with(peer, 0);
		else
			receive();
		await_completion();
	}
	if (!partner.child) {
		receive();
		while (!strcmp(argv[2], "asleep"))
			pause();
	} else if (strcmp(argv[2], "deadlock")) {
		send_with(peer, strcmp(argv[2], "more") ? 0 : FI_MORE);
		await_completion();
	}
	await_completion();
}
