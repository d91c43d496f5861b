/* Preloaded, it reports that libfabric has taken a queue pair's rings, which only its direct data path does. */
#include <dlfcn.h>
#include <infiniband/efadv.h>
#include <stdio.h>

int efadv_query_qp_wqs(struct ibv_qp *qp, struct efadv_wq_attr *send, struct efadv_wq_attr *receive, uint32_t length)
{
	__typeof__(efadv_query_qp_wqs) *real = dlsym(RTLD_NEXT, "efadv_query_qp_wqs");
	int result = real(qp, send, receive, length);
	if (result == 0)
		fputs("the direct data path is on\n", stderr);
	return result;
}
