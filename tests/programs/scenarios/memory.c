/* How the card reaches registered memory, where a real one would have pinned it. */
#include <setjmp.h>
#include <signal.h>

#include "endpoint.h"

SCENARIO(registering_touches_no_page)
{
	enum { PAGES = 1 << 18 };
	static unsigned char resident[PAGES];
	void *pages = map_pages((size_t)PAGES * PAGE, PROT_READ | PROT_WRITE);
	CHECK(ibv_reg_mr(ibv_alloc_pd(open_card()), pages, (size_t)PAGES * PAGE, all_access()));
	EQUAL(mincore(pages, (size_t)PAGES * PAGE, resident), 0);
	CHECK(!memchr(resident, 1, PAGES));
}

SCENARIO(a_region_has_any_alignment_and_its_own_iova)
{
	enum { START = 4093, LENGTH = 50001, IOVA = 0x70000000 + START };
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	const struct ibv_mr *mr = ibv_reg_mr_iova(b.pd, b.buffer + START, LENGTH, IOVA, IBV_ACCESS_REMOTE_READ);
	fill(b.buffer + START, LENGTH, 1);
	a.peer.rkey = mr->rkey;
	a.peer.buffer = IOVA;

	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 1, LENGTH + 1), 0), BAD_REMOTE_ADDRESS);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 1, 2), -1), BAD_REMOTE_ADDRESS);
	EQUAL(a.buffer[1] | a.buffer[2], 0);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 1, LENGTH), 0), OK);
	CHECK(holds(a.buffer + 1, LENGTH, 1) && !a.buffer[0] && !a.buffer[1 + LENGTH]);
}

SCENARIO(a_memfd_is_reached_without_the_programs_mapping)
{
	enum { OFFSET = PAGE + 8, LENGTH = 30000, IOVA = 5 * PAGE + 8 };
	static uint8_t bytes[LENGTH];
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	int memfd = memfd_create("buffer", 0), kept = dup(memfd);
	fill(bytes, LENGTH, 2);
	EQUAL(pwrite(memfd, bytes, LENGTH, OFFSET), LENGTH);
	REFUSED(ibv_reg_dmabuf_mr(b.pd, OFFSET, LENGTH + 1, IOVA, memfd, all_access()), EINVAL);
	const struct ibv_mr *mr = ibv_reg_dmabuf_mr(b.pd, OFFSET, LENGTH, IOVA, memfd, all_access());
	CHECK(mr && close(memfd) == 0);
	a.peer.rkey = mr->rkey;
	a.peer.buffer = IOVA;

	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, LENGTH), 0), OK);
	CHECK(holds(a.buffer, LENGTH, 2));
	fill(a.buffer, 500, 3);
	post_receive(&b, 1, (struct ibv_sge){ IOVA + 100, 500, mr->lkey });
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 500), 0), OK);
	EQUAL(pread(kept, bytes, 500, OFFSET + 100), 500);
	CHECK(holds(bytes, 500, 3));

	/* The card's access now raises SIGBUS. */
	EQUAL(ftruncate(kept, 0), 0);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, 8), 0), BAD_REMOTE_ADDRESS);
}

static sigjmp_buf recovery;

static void recover(int number)
{
	siglongjmp(recovery, number);
}

static void check_dma_survives(struct endpoint *a, struct endpoint *b)
{
	uint8_t *page = map_pages(PAGE, PROT_READ | PROT_WRITE);
	const struct ibv_mr *mr = ibv_reg_mr(a->pd, page, PAGE, all_access());
	EQUAL(mprotect(page, PAGE, PROT_NONE), 0);
	struct ibv_sge gone = { (uintptr_t)page, 64, mr->lkey };
	EQUAL(outcome(a, IBV_WR_SEND, gone, 0), INVALID_LKEY);
	EQUAL(outcome(a, IBV_WR_RDMA_READ, gone, 0), INVALID_LKEY);
	check_delivery(a, b);
}

SCENARIO(a_fault_in_dma_fails_the_request_and_any_other_is_the_programs)
{
	static struct endpoint a, b;
	volatile uint8_t *const forbidden = map_pages(PAGE, PROT_NONE);
	EQUAL(sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = recover }, NULL), 0);
	open_pair(&a, &b, (struct options){ 0 });

	/* A handler from before the device was opened, then one from after. */
	for (volatile int round = 0; round < 2; round++) {
		if (!sigsetjmp(recovery, 1)) {
			check_dma_survives(&a, &b);
			*forbidden = 1;
			CHECK(!"the fault was lost");
		}
		EQUAL(port_counter(&b, "recv_wrs"), round + 1);
		CHECK(signal(SIGSEGV, recover) == recover);
	}
	signal(SIGSEGV, SIG_DFL);
	check_dma_survives(&a, &b);
	pid_t child = fork();
	if (!child)
		_exit(*forbidden);
	EQUAL(status_of(child), 128 + SIGSEGV);
}
