/* Prints the RDMA operations that libfabric would emulate with sends. */
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_ep *ep;
	bool read, write;
	size_t size = sizeof(bool);
	hints->caps = FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("efa");
	if (fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info) || fi_fabric(info->fabric_attr, &fabric, NULL) ||
	    fi_domain(fabric, info, &domain, NULL) || fi_endpoint(domain, info, &ep, NULL) ||
	    fi_getopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_EMULATED_READ, &read, &size) ||
	    fi_getopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_EMULATED_WRITE, &write, &size))
		return 1;
	printf("%s %s\n", read ? "read" : "", write ? "write" : "");
	return 0;
}
