/* What EFA or the kernel refuses, and with which errno. */
#include <fcntl.h>
#include <rdma/rdma_cma.h>

#include "endpoint.h"

SCENARIO(what_efa_lacks_is_refused)
{
	struct endpoint e = open_endpoint((struct options){ .datagram = true });
	struct ibv_qp_init_attr qp = { .send_cq = e.send_cq, .recv_cq = e.send_cq, .cap = { 4, 4, 1, 1, 0 } };
	const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC };
	for (size_t i = 0; i < 2; i++) {
		qp.qp_type = types[i];
		REFUSED(ibv_create_qp(e.pd, &qp), EOPNOTSUPP);
	}
	REFUSED(ibv_create_srq(e.pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }), EOPNOTSUPP);
	REFUSED(ibv_alloc_mw(e.pd, IBV_MW_TYPE_1), EOPNOTSUPP);
	REFUSED(ibv_reg_mr(e.pd, e.buffer, PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC), EOPNOTSUPP);
	REFUSED(ibv_reg_mr(e.pd, e.buffer, PAGE, IBV_ACCESS_MW_BIND), EOPNOTSUPP);
	EQUAL(ibv_attach_mcast(e.qp, &(union ibv_gid){ .raw = { 0xff, 0x0e } }, 0xc001), EOPNOTSUPP);
	/* Which of the two depends on the version of librdmacm. */
	CHECK(!rdma_create_event_channel() && (errno == ENODEV || errno == ENOENT));
}

SCENARIO(bad_arguments_get_the_kernels_errno)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	union ibv_gid gid = address_of(&e).gid, unknown = gid;
	unknown.raw[14] ^= 0x55;
	EQUAL(ibv_query_port(e.context, 2, &(struct ibv_port_attr){ 0 }), EINVAL);
	EQUAL(ibv_query_gid_ex(e.context, 1, 1, &(struct ibv_gid_entry){ 0 }, 0), EINVAL);
	REFUSED(create_ah(e.pd, unknown), EINVAL);
	REFUSED(ibv_create_ah(e.pd, &(struct ibv_ah_attr){ .grh.dgid = gid, .is_global = 1, .port_num = 2 }), EINVAL);
	REFUSED(ibv_create_ah(e.pd, &(struct ibv_ah_attr){ .grh.dgid = gid, .port_num = 1 }), EINVAL);
	REFUSED(ibv_create_cq(e.context, 65536, NULL, NULL, 0), EINVAL);
	REFUSED(ibv_create_cq(e.context, 16, NULL, NULL, e.context->num_comp_vectors), EINVAL);
	REFUSED(ibv_create_cq(e.context, 16, NULL, &(struct ibv_comp_channel){ .fd = 2 }, 0), EBADF);
	EQUAL(ibv_dealloc_pd(e.pd), EBUSY);
	EQUAL(ibv_destroy_cq(e.send_cq), EBUSY);
	close_endpoint(&e);
}

SCENARIO(transitions_follow_the_drivers_table)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	const int to_init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	const struct {
		struct ibv_qp_attr attributes;
		int mask, error;
	} steps[] = {
		{ { .qp_state = IBV_QPS_INIT, .port_num = 1 }, to_init, EINVAL },
		{ { .qp_state = IBV_QPS_RESET }, IBV_QP_STATE, 0 },
		{ { .qp_state = IBV_QPS_ERR }, IBV_QP_STATE, EINVAL },
		{ { .qp_state = IBV_QPS_RTR }, IBV_QP_STATE, EINVAL },
		{ { .qp_state = IBV_QPS_INIT, .port_num = 1 }, to_init & ~IBV_QP_QKEY, EINVAL },
		{ { .qp_state = IBV_QPS_INIT, .port_num = 2 }, to_init, EINVAL },
		{ { .qp_state = IBV_QPS_INIT, .port_num = 1, .pkey_index = 1 }, to_init, EOPNOTSUPP },
		{ { .qp_state = IBV_QPS_INIT, .port_num = 1 }, to_init | IBV_QP_ACCESS_FLAGS, EOPNOTSUPP },
		{ { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 0x80000000 }, to_init, EPERM },
		{ { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 9 }, to_init, 0 },
		{ { .qp_state = IBV_QPS_RTR }, IBV_QP_STATE | IBV_QP_RNR_RETRY, EINVAL },
		{ { .qp_state = IBV_QPS_RTR }, IBV_QP_STATE, 0 },
		{ { .qp_state = IBV_QPS_RTS }, IBV_QP_STATE, EINVAL },
		{ { .qp_state = IBV_QPS_RTS, .sq_psn = 5, .rnr_retry = 3 }, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY, 0 },
		{ { .qp_state = IBV_QPS_SQD }, IBV_QP_STATE, 0 },
		{ { .qp_state = IBV_QPS_RTS }, IBV_QP_STATE, 0 },
	};
	for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]); i++) {
		struct ibv_qp_attr attributes = steps[i].attributes;
		EQUAL(i * 1000 + ibv_modify_qp(e.qp, &attributes, steps[i].mask), i * 1000 + steps[i].error);
	}
	struct ibv_qp_attr found;
	EQUAL(ibv_query_qp(e.qp, &found, IBV_QP_STATE | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY, &(struct ibv_qp_init_attr){ 0 }), 0);
	CHECK(found.qp_state == IBV_QPS_RTS && found.qkey == 9 && found.sq_psn == 5 && found.rnr_retry == 3);
	EQUAL(ibv_query_qp(e.qp, &found, IBV_QP_PATH_MTU, &(struct ibv_qp_init_attr){ 0 }), EOPNOTSUPP);
}

SCENARIO(memory_that_cannot_be_pinned_is_refused)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_card());
	uint8_t *pages = map_pages(4 * PAGE, PROT_READ | PROT_WRITE);
	EQUAL(mprotect(pages + PAGE, PAGE, PROT_READ), 0);
	EQUAL(mprotect(pages + 2 * PAGE, PAGE, PROT_NONE), 0);

	CHECK(ibv_reg_mr(pd, pages, 2 * PAGE, IBV_ACCESS_REMOTE_READ));
	CHECK(ibv_reg_mr(pd, pages, PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING));
	REFUSED(ibv_reg_mr(pd, pages, PAGE + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	REFUSED(ibv_reg_mr(pd, pages, 4 * PAGE, 0), EFAULT);
	REFUSED(ibv_reg_mr(pd, NULL, PAGE, 0), EFAULT);
	REFUSED(ibv_reg_mr(pd, pages, 0, 0), EINVAL);
	REFUSED(ibv_reg_mr(pd, pages, SIZE_MAX, 0), EINVAL);
	REFUSED(ibv_reg_mr(pd, pages, PAGE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	REFUSED(ibv_reg_mr_iova(pd, pages, PAGE, 0x10001, 0), EINVAL);
	REFUSED(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, -1, 0), EBADF);
	REFUSED(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, open("/dev/null", O_RDWR), 0), EINVAL);
}
