/* Opens a domain of the efa provider, and then forks. */
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->mode = ~0ull;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	if (fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info) || fi_fabric(info->fabric_attr, &fabric, NULL) ||
	    fi_domain(fabric, info, &domain, NULL))
		return 2;
	return fork() < 0;
}
