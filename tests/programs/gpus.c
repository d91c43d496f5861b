/* Scenarios with GPU memory. They are linked against the stand-in, and need --gpus. */
#include "scenarios/endpoint.h"

typedef uint64_t on_gpu;
struct ipc_handle { char bytes[64]; };
struct properties { int kind, handle_types, location, device; uint64_t rest[2]; };
int cudaSetDevice(int), cudaMalloc(on_gpu *, size_t), cudaFree(on_gpu), cudaMemcpy(on_gpu, on_gpu, size_t, int);
int cudaMemset(on_gpu, int, size_t), cudaLaunchKernel(void), cudaGetLastError(void), cudaDeviceEnablePeerAccess(int, unsigned);
int cudaIpcGetMemHandle(struct ipc_handle *, on_gpu), cudaIpcOpenMemHandle(on_gpu *, struct ipc_handle, unsigned);
int cuMemGetHandleForAddressRange(int *, on_gpu, size_t, int, uint64_t), cuPointerGetAttribute(void *, int, on_gpu);
int cuMemAddressReserve(on_gpu *, size_t, size_t, on_gpu, uint64_t), cuMemCreate(uint64_t *, size_t, const struct properties *, uint64_t);
int cuMemMap(on_gpu, size_t, size_t, uint64_t, uint64_t), cuMemRelease(uint64_t), cuMemUnmap(on_gpu, size_t);
int nvmlInit_v2(void), nvmlDeviceGetCount_v2(unsigned *);

enum { MIB = 1 << 20, BY_ADDRESS = 4, NOT_SUPPORTED = 801 };

static on_gpu allocate(int gpu, size_t length)
{
	on_gpu address;
	EQUAL(cudaSetDevice(gpu), 0);
	EQUAL(cudaMalloc(&address, length), 0);
	return address;
}

static void fill_gpu(on_gpu address, size_t length, unsigned seed)
{
	uint8_t *bytes = malloc(length);
	fill(bytes, length, seed);
	EQUAL(cudaMemcpy(address, (uintptr_t)bytes, length, BY_ADDRESS), 0);
	free(bytes);
}

static bool gpu_holds(on_gpu address, size_t length, unsigned seed)
{
	uint8_t *bytes = malloc(length);
	EQUAL(cudaMemcpy((uintptr_t)bytes, address, length, BY_ADDRESS), 0);
	bool result = holds(bytes, length, seed);
	free(bytes);
	return result;
}

static int export(on_gpu address, size_t length)
{
	int fd;
	EQUAL(cuMemGetHandleForAddressRange(&fd, address, length, 1, 0), 0);
	return fd;
}

/* Makes the GPU's memory the endpoint's buffer. */
static void move_to_gpu(struct endpoint *e, on_gpu address, size_t length, bool as_dmabuf)
{
	int fd = as_dmabuf ? export(address, length) : -1;
	e->buffer = (uint8_t *)address;
	CHECK(e->mr = as_dmabuf ? ibv_reg_dmabuf_mr(e->pd, 0, length, address, fd, all_access()) : ibv_reg_mr(e->pd, e->buffer, length, all_access()));
	close(fd);
}

SCENARIO(every_operation)
{
	struct endpoint a, b;
	struct efadv_mr_attr attributes;
	open_pair(&a, &b, (struct options){ 0 });
	EQUAL(efadv_query_mr(a.mr, &attributes, sizeof(attributes)) || attributes.ic_id_validity, 0);
	on_gpu here = allocate(0, MIB), there = allocate(1, MIB);
	move_to_gpu(&a, here, MIB, true);
	move_to_gpu(&b, there, MIB, false);
	a.peer = address_of(&b);
	EQUAL(efadv_query_mr(a.mr, &attributes, sizeof(attributes)), 0);
	EQUAL(attributes.ic_id_validity, 7);

	fill_gpu(here, 1000, 1);
	post_receive(&b, 1, span(&b, 5, 1000));
	EQUAL(outcome(&a, IBV_WR_SEND, span(&a, 0, 1000), 0), OK);
	CHECK(gpu_holds(there + 5, 1000, 1));
	fill_gpu(there, MIB, 2);
	EQUAL(outcome(&a, IBV_WR_RDMA_READ, span(&a, 0, MIB), 0), OK);
	CHECK(gpu_holds(here, MIB, 2));
	fill_gpu(here, MIB, 3);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, MIB), 0), OK);
	CHECK(gpu_holds(there, MIB, 3));

	REFUSED(ibv_reg_mr(a.pd, (void *)there, 2 * MIB, 0), EFAULT);
	EQUAL(cudaFree(there), 0);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0), BAD_REMOTE_ADDRESS);
}

SCENARIO(a_cq_and_a_counter_live_on_the_gpu)
{
	struct endpoint e = open_endpoint((struct options){ 0 }), peer = open_endpoint((struct options){ 0 });
	on_gpu memory = allocate(0, MIB);
	struct efadv_cq_init_attr ring = { .flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF, .ext_mem_dmabuf = { .length = PAGE, .fd = export(memory, MIB) } };
	struct ibv_cq_ex *cq = efadv_create_cq(e.context, &(struct ibv_cq_init_attr_ex){ .cqe = 8 }, &ring, sizeof(ring));
	CHECK(cq);
	struct efadv_comp_cntr_init_attr place = { .flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM,
		.comp_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_DMABUF, .dmabuf = { .offset = PAGE, .fd = ring.ext_mem_dmabuf.fd } } };
	struct ibv_comp_cntr *counter = efadv_create_comp_cntr(e.context, &(struct ibv_comp_cntr_init_attr){ 0 }, &place, sizeof(place));
	CHECK(counter);
	EQUAL(ibv_set_comp_cntr(counter, 42), 0);

	struct ibv_qp_init_attr_ex attributes = { .send_cq = e.send_cq, .recv_cq = ibv_cq_ex_to_cq(cq), .cap = { 8, 8, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = e.pd };
	CHECK(e.qp = efadv_create_qp_ex(e.context, &attributes, &(struct efadv_qp_init_attr){ 0 }, sizeof(struct efadv_qp_init_attr)));
	make_ready(e.qp, false);
	aim(&peer, address_of(&e));
	post_receive(&e, 1, span(&e, 0, 100));
	EQUAL(outcome(&peer, IBV_WR_SEND, span(&peer, 0, 77), 0), OK);
	uint16_t words[PAGE];
	EQUAL(cudaMemcpy((uintptr_t)words, memory, sizeof(words), BY_ADDRESS), 0);
	EQUAL(words[3], 77);
	EQUAL(words[PAGE / 2], 42);
}

SCENARIO(without_gpudirect)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	on_gpu memory = allocate(0, MIB);
	REFUSED(ibv_reg_mr(e.pd, (void *)memory, MIB, all_access()), EFAULT);
	EQUAL(cuMemGetHandleForAddressRange(&(int){ 0 }, memory, MIB, 1, 0), NOT_SUPPORTED);
}

SCENARIO(memcpy_on_the_cpu)
{
	*(volatile char *)allocate(0, MIB) = 1;
}

SCENARIO(memcpy_by_cuda)
{
	EQUAL(cudaMemset(allocate(0, MIB), 1, 1), 0);
}

SCENARIO(a_launch)
{
	EQUAL(cudaLaunchKernel(), NOT_SUPPORTED);
	EQUAL(cudaGetLastError(), NOT_SUPPORTED);
	EQUAL(cudaGetLastError(), 0);
}

SCENARIO(peers_and_processes_share_memory)
{
	struct partner partner = fork_onto("node0");
	struct ipc_handle handle;
	unsigned count;
	EQUAL(nvmlInit_v2() || nvmlDeviceGetCount_v2(&count), 0);
	EQUAL(count, 8);
	on_gpu own = allocate(!partner.child, MIB), other;
	fill_gpu(own, MIB, !partner.child);
	EQUAL(cudaIpcGetMemHandle(&handle, own), 0);
	exchange(partner, &handle, sizeof(handle));
	EQUAL(cudaDeviceEnablePeerAccess(!!partner.child, 0), 0);
	EQUAL(cudaDeviceEnablePeerAccess(!!partner.child, 0), 704);
	EQUAL(cudaIpcOpenMemHandle(&other, handle, 1), 0);
	int ordinal;
	EQUAL(cuPointerGetAttribute(&ordinal, 9, other + 1) || ordinal != !!partner.child, 0);
	on_gpu copy = allocate(!partner.child, MIB);
	EQUAL(cudaMemcpy(copy, other, MIB, BY_ADDRESS), 0);
	CHECK(gpu_holds(copy, MIB, !!partner.child));
	EQUAL(cudaMemcpy(copy, other, MIB + 1, BY_ADDRESS), 1);
	EQUAL(cudaMalloc(&copy, 1ul << 40), 2);
	meet(partner);
	join(partner);
}

SCENARIO(a_region_spans_two_mappings)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	on_gpu range;
	EQUAL(cudaSetDevice(0) || cuMemAddressReserve(&range, 4 * MIB, 0, 0, 0), 0);
	for (int half = 1; half >= 0; half--) {
		uint64_t pages;
		EQUAL(cuMemCreate(&pages, 2 * MIB, &(struct properties){ .kind = 1, .location = 1 }, 0), 0);
		EQUAL(cuMemMap(range + half * 2 * MIB, 2 * MIB, 0, pages, 0) || cuMemRelease(pages), 0);
	}
	move_to_gpu(&b, range, 4 * MIB, true);
	a.peer = address_of(&b);
	fill(a.buffer, 4 * MIB, 1);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 4 * MIB), 0), OK);
	CHECK(gpu_holds(range, 4 * MIB, 1));
	EQUAL(cuMemUnmap(range, 4 * MIB), 0);
	EQUAL(cudaMemset(range, 0, 1), 1);
}

/* Each GPU's memory goes in stripes over its four cards. A stripe that fails goes again on a card that works. */
SCENARIO(striped_over_all_cards)
{
	enum { GPUS = 8, RAILS = 4, SIZE = 8 * MIB, STRIPE = 128 << 10 };
	struct partner partner = fork_onto("node1");
	static struct endpoint cards[GPUS][RAILS];
	on_gpu memory[GPUS];
	for (int gpu = 0; gpu < GPUS; gpu++) {
		memory[gpu] = allocate(gpu, SIZE);
		if (partner.child)
			fill_gpu(memory[gpu], SIZE, gpu);
		for (int rail = 0; rail < RAILS; rail++) {
			cards[gpu][rail] = open_endpoint((struct options){ .card = gpu * RAILS + rail });
			move_to_gpu(&cards[gpu][rail], memory[gpu], SIZE, rail % 2);
			connect_to(partner, &cards[gpu][rail]);
		}
	}
	for (int gpu = 0; partner.child && gpu < GPUS; gpu++) {
		bool is_dead[RAILS] = { 0 };
		for (size_t done = 0, turn = 0; done < SIZE; turn++) {
			struct endpoint *card = &cards[gpu][turn % RAILS];
			unsigned status = is_dead[turn % RAILS] ? FLUSHED : outcome(card, IBV_WR_RDMA_WRITE, span(card, done, STRIPE), done);
			done += status ? 0 : STRIPE;
			is_dead[turn % RAILS] = status;
			if (status > FLUSHED)
				printf("card %zu failed with %u\n", gpu * RAILS + turn % RAILS, status);
		}
	}
	meet(partner);
	for (int gpu = 0; gpu < GPUS; gpu++)
		CHECK(gpu_holds(memory[gpu], SIZE, gpu));
	join(partner);
}
