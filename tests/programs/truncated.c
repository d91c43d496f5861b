/* Sends a large and then a small message through libfabric, with or without asking for FI_ORDER_SAS. */
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void must(long result)
{
	if (result < 0) {
		fprintf(stderr, "%s\n", fi_strerror(-result));
		exit(2);
	}
}

/* Exits if a request has failed. */
static int progress(struct fid_cq *cq)
{
	struct fi_cq_err_entry error = { 0 };
	long found = fi_cq_read(cq, &(struct fi_cq_entry){ 0 }, 1);
	if (found == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1) {
		printf("%s\n", fi_strerror(error.err));
		exit(1);
	}
	return found == 1;
}

int main(int argc, char **argv)
{
	static char buffers[3][1000], name[64];
	struct fi_context2 contexts[4];
	struct fid_mr *mr;
	const size_t sizes[] = { sizeof(buffers[0]), 8 };
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t self;
	hints->caps = FI_MSG;
	hints->mode = FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = argc > 1 && !strcmp(argv[1], "ordered") ? FI_ORDER_SAS : 0;
	must(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info));
	must(fi_fabric(info->fabric_attr, &fabric, NULL));
	must(fi_domain(fabric, info, &domain, NULL));
	must(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	must(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL));
	must(fi_endpoint(domain, info, &ep, NULL));
	must(fi_ep_bind(ep, &av->fid, 0));
	must(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
	must(fi_enable(ep));
	must(fi_mr_reg(domain, buffers, sizeof(buffers), FI_SEND | FI_RECV, 0, 0, 0, &mr, NULL));
	must(fi_getname(&ep->fid, name, &(size_t){ sizeof(name) }));
	must(fi_av_insert(av, name, 1, &self, 0, NULL));

	for (int round = 0; round < 200; round++) {
		int done = 0;
		for (int i = 0; i < 2; i++)
			must(fi_recv(ep, buffers[i], sizes[i], fi_mr_desc(mr), FI_ADDR_UNSPEC, &contexts[i]));
		for (int i = 0; i < 2; i++)
			while (fi_send(ep, buffers[2], sizes[i], fi_mr_desc(mr), self, &contexts[2 + i]) == -FI_EAGAIN)
				done += progress(cq);
		while (done < 4)
			done += progress(cq);
	}
	return 0;
}
