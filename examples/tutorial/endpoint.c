#include "endpoint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/efadv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { TCP_PORT = 18600, CARD_PORT = 1, QKEY = 0x1234 };

/* What a peer must know to send to a queue pair. */
struct address {
	union ibv_gid gid;
	uint32_t qpn;
};

static void require(bool succeeded, const char *step)
{
	if (!succeeded) {
		perror(step);
		exit(1);
	}
}

/* Some verbs return an error number, and leave errno alone. */
static void require_zero(int error, const char *step)
{
	errno = error;
	require(error == 0, step);
}

static int connect_to(const char *server)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(TCP_PORT) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	require_zero(inet_pton(AF_INET, server, &address.sin_addr) == 1 ? 0 : EINVAL, server);
	require(connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0, "connect");
	return fd;
}

static int accept_client(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(TCP_PORT) };
	int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	require(bind(listener, (struct sockaddr *)&address, sizeof(address)) == 0, "bind");
	require(listen(listener, 1) == 0, "listen");
	int fd = accept(listener, NULL, NULL);
	require(fd >= 0, "accept");
	close(listener);
	return fd;
}

/* Sends the bytes to the peer over TCP, and replaces them with the peer's. */
static void swap(struct endpoint *ep, void *bytes, ssize_t length)
{
	bool swapped = send(ep->socket, bytes, length, MSG_NOSIGNAL) == length &&
		       recv(ep->socket, bytes, length, MSG_WAITALL) == length;
	require_zero(swapped ? 0 : ECONNRESET, "TCP");
}

void barrier(struct endpoint *ep)
{
	char token = 0;
	swap(ep, &token, sizeof(token));
}

static struct ibv_context *open_first_card(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	require_zero(devices && devices[0] ? 0 : ENODEV, "ibv_get_device_list");
	struct ibv_context *context = ibv_open_device(devices[0]);
	require(context, "ibv_open_device");
	ibv_free_device_list(devices);
	return context;
}

/* Creates an SRD queue pair, and takes it through INIT and RTR to RTS. */
static struct ibv_qp *create_qp(struct endpoint *ep)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = ep->send_cq,
		.recv_cq = ep->receive_cq,
		.cap = { .max_send_wr = QUEUE_DEPTH, .max_recv_wr = QUEUE_DEPTH, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = ep->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct ibv_qp *qp = efadv_create_qp_ex(ep->context, &init, &efa, sizeof(efa));
	require(qp, "efadv_create_qp_ex");

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = CARD_PORT, .qkey = QKEY };
	require_zero(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), "INIT");
	attr.qp_state = IBV_QPS_RTR;
	require_zero(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "RTR");
	attr.qp_state = IBV_QPS_RTS;
	require_zero(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "RTS");
	return qp;
}

struct endpoint open_endpoint(const char *server, int send_cq_depth)
{
	struct endpoint ep = { .context = open_first_card() };
	ep.pd = ibv_alloc_pd(ep.context);
	require(ep.pd, "ibv_alloc_pd");
	ep.send_cq = ibv_create_cq(ep.context, send_cq_depth, NULL, NULL, 0);
	ep.receive_cq = ibv_create_cq(ep.context, QUEUE_DEPTH, NULL, NULL, 0);
	require(ep.send_cq && ep.receive_cq, "ibv_create_cq");
	ep.qp = create_qp(&ep);

	struct address address = { .qpn = ep.qp->qp_num };
	require(ibv_query_gid(ep.context, CARD_PORT, 0, &address.gid) == 0, "ibv_query_gid");
	ep.socket = server ? connect_to(server) : accept_client();
	swap(&ep, &address, sizeof(address));

	struct ibv_ah_attr peer = { .grh.dgid = address.gid, .is_global = 1, .port_num = CARD_PORT };
	ep.peer_ah = ibv_create_ah(ep.pd, &peer);
	require(ep.peer_ah, "ibv_create_ah");
	ep.peer_qpn = address.qpn;
	return ep;
}

void close_endpoint(struct endpoint *ep)
{
	require_zero(ibv_destroy_qp(ep->qp), "ibv_destroy_qp");
	require_zero(ibv_destroy_ah(ep->peer_ah), "ibv_destroy_ah");
	for (int i = 0; i < ep->mr_count; i++)
		require_zero(ibv_dereg_mr(ep->mrs[i]), "ibv_dereg_mr");
	require_zero(ibv_destroy_cq(ep->send_cq), "ibv_destroy_cq");
	require_zero(ibv_destroy_cq(ep->receive_cq), "ibv_destroy_cq");
	require_zero(ibv_dealloc_pd(ep->pd), "ibv_dealloc_pd");
	require(ibv_close_device(ep->context) == 0, "ibv_close_device");
	close(ep->socket);
}

struct ibv_mr *register_memory(struct endpoint *ep, void *start, size_t length)
{
	require_zero(ep->mr_count < MAX_MRS ? 0 : ENOMEM, "register_memory");
	struct ibv_mr *mr = ibv_reg_mr(ep->pd, start, length, IBV_ACCESS_LOCAL_WRITE);
	require(mr, "ibv_reg_mr");
	ep->mrs[ep->mr_count++] = mr;
	return mr;
}

void post_send(struct endpoint *ep, struct ibv_mr *mr, void *buffer, uint32_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(ep->qp);
	ibv_wr_start(qp);
	qp->wr_id = (uintptr_t)buffer;
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)buffer, length);
	ibv_wr_set_ud_addr(qp, ep->peer_ah, ep->peer_qpn, QKEY);
	require_zero(ibv_wr_complete(qp), "ibv_wr_complete");
}

void post_receive(struct endpoint *ep, struct ibv_mr *mr, void *buffer, uint32_t length)
{
	struct ibv_sge sge = { .addr = (uintptr_t)buffer, .length = length, .lkey = mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = (uintptr_t)buffer, .sg_list = &sge, .num_sge = 1 }, *bad;
	require_zero(ibv_post_recv(ep->qp, &wr, &bad), "ibv_post_recv");
}

void *await_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	do
		count = ibv_poll_cq(cq, 1, &wc);
	while (count == 0);
	require(count > 0, "ibv_poll_cq");
	if (wc.status != IBV_WC_SUCCESS) {
		fprintf(stderr, "completion failed: %s (vendor_err %u)\n", ibv_wc_status_str(wc.status), wc.vendor_err);
		exit(1);
	}
	return (void *)(uintptr_t)wc.wr_id;
}
