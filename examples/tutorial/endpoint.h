/*
 * An SRD queue pair and its peer. This part of the tutorial's program has no bugs to find.
 * Each function prints a message and exits if it fails.
 */
#pragma once

#include <infiniband/verbs.h>

enum {
	QUEUE_DEPTH = 64, /* This many sends, and this many receives, may be outstanding. */
	MAX_MRS = 4,
};

struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *send_cq, *receive_cq;
	struct ibv_qp *qp;
	struct ibv_ah *peer_ah;
	uint32_t peer_qpn;
	struct ibv_mr *mrs[MAX_MRS];
	int mr_count;
	int socket;
};

/* Opens the first card, and swaps addresses with the peer over TCP. A server passes NULL. */
struct endpoint open_endpoint(const char *server, int send_cq_depth);
void close_endpoint(struct endpoint *ep);

/* The MR lasts until the endpoint is closed. */
struct ibv_mr *register_memory(struct endpoint *ep, void *start, size_t length);

/* Returns when the peer has called it too. */
void barrier(struct endpoint *ep);

void post_send(struct endpoint *ep, struct ibv_mr *mr, void *buffer, uint32_t length);
void post_receive(struct endpoint *ep, struct ibv_mr *mr, void *buffer, uint32_t length);

/* Waits for the next completion, and returns the buffer of its request. */
void *await_completion(struct ibv_cq *cq);
