/* A queue pair with all that it needs, and checks that end the program when they fail. */
#pragma once

#include <errno.h>
#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* RDMA_CORE is the major version of the headers. */
#define HAS_WRITE (RDMA_CORE >= 56)
#define HAS_RAW_QUEUES (RDMA_CORE >= 65)

#ifndef BUFFER_SIZE
#define BUFFER_SIZE (4 << 20)
#endif

#ifndef PAGE_BYTES
#define PAGE_BYTES 4096
#endif

enum { MTU = 8928, GRH = 40, PAGE = PAGE_BYTES, QKEY = 0x1234 };

enum vendor_err {
	OK = 0,
	FLUSHED = 1,
	MALFORMED = 2,
	UNSUPPORTED_OP = 3,
	INVALID_AH = 4,
	INVALID_LKEY = 5,
	TOO_LONG = 6,
	BAD_REMOTE_ADDRESS = 7,
	ABORTED = 8,
	BAD_DEST_QP = 9,
	RNR = 10,
	REMOTE_TOO_SHORT = 11,
	UNRESPONSIVE = 13,
	UNKNOWN_PEER = 14,
	UNREACHABLE = 15,
	FEATURE_MISMATCH = 18,
};

void check_equal(long long actual, long long expected, const char *what, const char *file, int line);
#define EQUAL(actual, expected) check_equal((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
/* For calls that return NULL and set errno. */
#define REFUSED(call, error) EQUAL((call) ? 0 : errno, error)

#define SCENARIO(name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) { add_scenario(#name, name); } \
	static void name(void)
void add_scenario(const char *name, void (*run)(void));

struct options {
	bool datagram, channel, source_gid, unsolicited, wide, no_rnr_retry, send_only;
	/* Its position on the node. */
	int card;
	/* Zero picks 256. */
	unsigned depth;
	/* Share this endpoint's context, protection domain and registered buffer. */
	const struct endpoint *beside;
};

/* What a peer must know. */
struct address {
	union ibv_gid gid;
	uint32_t qp, rkey;
	uint64_t buffer;
};

struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *receive_cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *buffer;
	struct ibv_ah *ah;
	struct address peer;
};

struct ibv_context *open_card(void);
unsigned all_access(void);
void *map_pages(size_t length, int protection);
struct endpoint open_endpoint(struct options options);
void close_endpoint(struct endpoint *endpoint);
void make_ready(struct ibv_qp *qp, bool no_rnr_retry);
void set_state(struct ibv_qp *qp, enum ibv_qp_state state);
enum ibv_qp_state state_of(struct ibv_qp *qp);
struct address address_of(const struct endpoint *endpoint);
struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid gid);
void aim(struct endpoint *endpoint, struct address peer);
/* Two endpoints in this process, each with its own context, aimed at each other. */
void open_pair(struct endpoint *a, struct endpoint *b, struct options options);

struct ibv_sge span(const struct endpoint *endpoint, size_t offset, uint32_t length);
void post_receive(struct endpoint *endpoint, uint64_t id, struct ibv_sge buffer);
/* `remote` is an offset into the peer's buffer. A write with immediate data carries `id`. */
void post(struct endpoint *endpoint, enum ibv_wr_opcode operation, uint64_t id, struct ibv_sge local, size_t remote);
struct ibv_wc next_completion(struct ibv_cq *cq);
/* Posts, and returns the completion's vendor_err. */
uint32_t outcome(struct endpoint *endpoint, enum ibv_wr_opcode operation, struct ibv_sge local, size_t remote);
/* One message arrives intact. */
void check_delivery(struct endpoint *from, struct endpoint *to);

void fill(uint8_t *bytes, size_t length, unsigned seed);
bool holds(const uint8_t *bytes, size_t length, unsigned seed);
uint64_t port_counter(const struct endpoint *endpoint, const char *name);

/* The other side of a fork, and a socket to it. */
struct partner {
	pid_t child;
	int socket;
};

/* Call it before any verb. In the child, which is on `node`, `child` is zero. */
struct partner fork_onto(const char *node);
void exchange(struct partner partner, void *value, size_t size);
void meet(struct partner partner);
void connect_to(struct partner partner, struct endpoint *endpoint);
/* The child exits; the parent checks that it did so with status 0. */
void join(struct partner partner);
int status_of(pid_t child);
