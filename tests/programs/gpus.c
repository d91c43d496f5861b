/* Scenarios with GPU memory. They are linked against the stand-in, and need --gpus. */
#include "scenarios/endpoint.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/socket.h>

typedef uint64_t on_gpu;
struct ipc_handle { char bytes[64]; };
struct properties { int kind, handle_types, location, device; uint64_t win32; uint8_t compression, is_for_rdma, rest[6]; };
struct access { int location, device, rights; };
typedef void *stream, *event;
int cudaSetDevice(int), cudaMalloc(on_gpu *, size_t), cudaFree(on_gpu), cudaMemcpy(on_gpu, on_gpu, size_t, int);
int cudaMemset(on_gpu, int, size_t), cudaLaunchKernel(void), cudaGetLastError(void), cudaDeviceEnablePeerAccess(int, unsigned);
int cudaIpcGetMemHandle(struct ipc_handle *, on_gpu), cudaIpcOpenMemHandle(on_gpu *, struct ipc_handle, unsigned);
int cuMemGetHandleForAddressRange(int *, on_gpu, size_t, int, uint64_t), cuPointerGetAttribute(void *, int, on_gpu);
int cuMemAddressReserve(on_gpu *, size_t, size_t, on_gpu, uint64_t), cuMemCreate(uint64_t *, size_t, const struct properties *, uint64_t);
int cuMemMap(on_gpu, size_t, size_t, uint64_t, uint64_t), cuMemRelease(uint64_t), cuMemUnmap(on_gpu, size_t);
int cuMemSetAccess(on_gpu, size_t, const struct access *, size_t), cuMemAddressFree(on_gpu, size_t), cuPointerSetAttribute(const int *, int, on_gpu);
int cuMemExportToShareableHandle(int *, uint64_t, int, uint64_t), cuMemImportFromShareableHandle(uint64_t *, intptr_t, int);
int cudaMemGetInfo(size_t *, size_t *), cudaMallocHost(uint8_t **, size_t), cudaMemcpyAsync(on_gpu, on_gpu, size_t, int, stream);
int cudaStreamCreateWithFlags(stream *, unsigned), cudaStreamSynchronize(stream), cudaStreamWaitEvent(stream, event, unsigned);
int cudaEventCreate(event *), cudaEventRecord(event, stream), cudaMemsetAsync(on_gpu, int, size_t, stream), cudaGraphCreate(void **, unsigned);
void *gdr_open(void);
int gdr_pin_buffer(void *, on_gpu, size_t, uint64_t, uint32_t, unsigned long *), gdr_map(void *, unsigned long, uint8_t **, size_t);
int gdr_copy_to_mapping(unsigned long, void *, const void *, size_t), __cudaPopCallConfiguration(void), __cudaLaunchKernel(void);
int cudaDeviceReset(void), nvmlInit_v2(void), nvmlDeviceGetCount_v2(unsigned *);

enum { MIB = 1 << 20, GRAIN = 2 * MIB, BY_ADDRESS = 4, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NOT_SUPPORTED = 801 };
enum { AS_FILE = 1, NON_BLOCKING = 1, READ_ONLY = 1, READ_WRITE = 3, SYNC_MEMOPS = 6, IS_FOR_RDMA = 15 };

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

static uint64_t create(bool is_for_rdma, int handle_types)
{
	uint64_t pages;
	EQUAL(cudaSetDevice(0), 0);
	EQUAL(cuMemCreate(&pages, GRAIN, &(struct properties){ 1, handle_types, 1, .is_for_rdma = is_for_rdma }, 0), 0);
	return pages;
}

static int allow(on_gpu address, size_t length, int rights)
{
	return cuMemSetAccess(address, length, &(struct access){ 1, 0, rights }, 1);
}

static on_gpu map(uint64_t pages, int rights)
{
	on_gpu address;
	EQUAL(cuMemAddressReserve(&address, GRAIN, 0, 0, 0) || cuMemMap(address, GRAIN, 0, pages, 0), 0);
	CHECK(!rights || !allow(address, GRAIN, rights));
	return address;
}

static size_t bytes_in_use(void)
{
	size_t free, total;
	EQUAL(cudaMemGetInfo(&free, &total), 0);
	return total - free;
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
	/* Nothing looks at the result of a launch with <<<...>>>, so the next copy must fail. */
	on_gpu result = allocate(0, MIB);
	__cudaPopCallConfiguration();
	__cudaLaunchKernel();
	EQUAL(cudaMemcpy((uintptr_t)&(int){ 0 }, result, sizeof(int), BY_ADDRESS), NOT_SUPPORTED);
	EQUAL(cudaGraphCreate(&(void *){ 0 }, 0), NOT_SUPPORTED);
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
	EQUAL(cudaDeviceReset() || cudaDeviceEnablePeerAccess(!!partner.child, 0), 0);
	join(partner);
}

SCENARIO(a_region_spans_two_mappings)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	on_gpu range;
	EQUAL(cudaSetDevice(0) || cuMemAddressReserve(&range, 4 * MIB, 0, 0, 0), 0);
	for (int half = 1; half >= 0; half--) {
		uint64_t pages = create(true, 0);
		EQUAL(cuMemMap(range + half * GRAIN, GRAIN, 0, pages, 0) || cuMemRelease(pages), 0);
	}
	EQUAL(allow(range, 4 * MIB, READ_WRITE), 0);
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

SCENARIO(only_as_a_dmabuf)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	on_gpu memory = allocate(0, MIB);
	REFUSED(ibv_reg_mr(e.pd, (void *)memory, MIB, all_access()), EFAULT);
	move_to_gpu(&e, memory, MIB, true);
}

SCENARIO(the_rules_of_virtual_memory)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	uint64_t pages = create(false, 0);
	on_gpu address = map(pages, 0);
	int byte = 0, is_for_rdma;
	EQUAL(cudaMemset(address, 1, 1), INVALID_VALUE);
	EQUAL(allow(address, MIB, READ_ONLY), INVALID_VALUE);
	EQUAL(allow(address, GRAIN, READ_ONLY), 0);
	EQUAL(cudaMemcpy((uintptr_t)&byte, address, 1, BY_ADDRESS), 0);
	EQUAL(cudaMemset(address, 1, 1), INVALID_VALUE);
	EQUAL(cuPointerSetAttribute(&(int){ 1 }, SYNC_MEMOPS, address), NOT_SUPPORTED);
	EQUAL(cuPointerSetAttribute(&(int){ 1 }, SYNC_MEMOPS, allocate(0, 1)), 0);
	EQUAL(cuPointerGetAttribute(&is_for_rdma, IS_FOR_RDMA, address) || is_for_rdma, 0);
	REFUSED(ibv_reg_mr(e.pd, (void *)address, GRAIN, 0), EFAULT);
	EQUAL(cuMemGetHandleForAddressRange(&(int){ 0 }, address, GRAIN, 1, 0), INVALID_VALUE);
	EQUAL(cuMemExportToShareableHandle(&(int){ 0 }, pages, AS_FILE, 0), INVALID_VALUE);
	EQUAL(cudaFree(address), INVALID_VALUE);
	EQUAL(cuMemAddressFree(address, GRAIN), INVALID_VALUE);
	EQUAL(cuMemUnmap(address, MIB), INVALID_VALUE);
	EQUAL(cuMemUnmap(address, GRAIN) || cuMemAddressFree(address, GRAIN), 0);
	pid_t child = fork();
	if (!child)
		_exit(cudaMalloc(&address, 1));
	EQUAL(status_of(child), NOT_INITIALIZED);
}

SCENARIO(the_last_reference_frees_the_memory)
{
	int fd;
	uint64_t pages = create(true, AS_FILE);
	on_gpu address = map(pages, READ_WRITE);
	fill_gpu(address, GRAIN, 1);
	EQUAL(cuMemExportToShareableHandle(&fd, pages, AS_FILE, 0) || cuMemUnmap(address, GRAIN) || cuMemRelease(pages), 0);
	EQUAL(cuMemImportFromShareableHandle(&pages, fd, AS_FILE) || close(fd), 0);
	address = map(pages, READ_WRITE);
	EQUAL(cuMemRelease(pages), 0);
	CHECK(gpu_holds(address, GRAIN, 1));

	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	move_to_gpu(&a, address, GRAIN, true);
	EQUAL(cuMemUnmap(address, GRAIN), 0);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, GRAIN), 0), OK);
	CHECK(holds(b.buffer, GRAIN, 1));
	EQUAL(bytes_in_use(), GRAIN);
	EQUAL(ibv_dereg_mr(a.mr), 0);
	EQUAL(bytes_in_use(), 0);
}

/* This is the bug of a cache of registrations that does not hear of cudaFree. */
SCENARIO(a_registration_outlives_its_allocation)
{
	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	on_gpu first = allocate(0, MIB);
	move_to_gpu(&a, first, MIB, false);
	EQUAL(cudaFree(first), 0);
	EQUAL(allocate(0, MIB), first);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0), INVALID_LKEY);
}

/* Sends a descriptor, or with -1 receives one. */
static int pass_descriptor(struct partner partner, int fd)
{
	struct { struct cmsghdr header; int fd; } control = { { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS }, fd };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 }, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control) };
	EQUAL(fd < 0 ? recvmsg(partner.socket, &message, 0) : sendmsg(partner.socket, &message, 0), 1);
	return control.fd;
}

/* The exporter is killed, and the other process never initializes CUDA before it has sent the bytes. */
SCENARIO(a_dmabuf_outlives_its_process)
{
	struct partner partner = fork_onto("node0");
	if (!partner.child) {
		allocate(0, 64 * MIB);
		on_gpu memory = allocate(0, MIB);
		fill_gpu(memory, MIB, 1);
		pass_descriptor(partner, export(memory, MIB));
		pause();
	}
	int fd = pass_descriptor(partner, -1);
	EQUAL(system("[ $(nvidia-smi -i 0 --query-gpu=memory.used --format=csv,noheader,nounits) = 65 ]"), 0);
	EQUAL(kill(partner.child, SIGKILL) || status_of(partner.child) != 128 + SIGKILL, 0);

	struct endpoint a, b;
	open_pair(&a, &b, (struct options){ 0 });
	a.buffer = NULL;
	CHECK(a.mr = ibv_reg_dmabuf_mr(a.pd, 0, MIB, 0, fd, 0));
	close(fd);
	EQUAL(outcome(&a, IBV_WR_RDMA_WRITE, span(&a, 0, MIB), 0), OK);
	CHECK(holds(b.buffer, MIB, 1));
	EQUAL(bytes_in_use(), MIB);
}

static struct endpoint sender, receiver;

/* Starts to copy the pattern 1 over zeros, which the sender has registered. */
static stream start_copy(void)
{
	stream copies;
	uint8_t *source;
	open_pair(&sender, &receiver, (struct options){ 0 });
	move_to_gpu(&sender, allocate(0, MIB), MIB, true);
	EQUAL(cudaMallocHost(&source, MIB) || cudaStreamCreateWithFlags(&copies, NON_BLOCKING), 0);
	fill(source, MIB, 1);
	EQUAL(cudaMemcpyAsync((on_gpu)sender.buffer, (on_gpu)source, MIB, BY_ADDRESS, copies), 0);
	return copies;
}

static void send_and_tell(void)
{
	EQUAL(outcome(&sender, IBV_WR_RDMA_WRITE, span(&sender, 0, MIB), 0), OK);
	puts(holds(receiver.buffer, MIB, 1) ? "fresh" : "stale");
}

SCENARIO(the_wrong_stream_is_synchronized)
{
	start_copy();
	EQUAL(cudaStreamSynchronize(NULL), 0);
	send_and_tell();
}

SCENARIO(a_stream_that_waits_for_it_is_synchronized)
{
	stream copies = start_copy();
	event copied;
	EQUAL(cudaEventCreate(&copied) || cudaEventRecord(copied, copies) || cudaStreamWaitEvent(NULL, copied, 0), 0);
	EQUAL(cudaStreamSynchronize(NULL), 0);
	send_and_tell();
}

SCENARIO(a_write_lands_before_the_memset)
{
	open_pair(&sender, &receiver, (struct options){ 0 });
	move_to_gpu(&receiver, allocate(0, MIB), MIB, false);
	sender.peer = address_of(&receiver);
	EQUAL(cudaMemsetAsync((on_gpu)receiver.buffer, 0, MIB, NULL), 0);
	EQUAL(outcome(&sender, IBV_WR_RDMA_WRITE, span(&sender, 0, 8), 0), OK);
}

SCENARIO(the_program_polls_for_its_copy)
{
	uint8_t *flag;
	on_gpu source = allocate(0, 1);
	EQUAL(cudaMallocHost(&flag, 1) || cudaMemset(source, 1, 1), 0);
	*flag = 0;
	EQUAL(cudaMemcpyAsync((on_gpu)flag, source, 1, BY_ADDRESS, NULL), 0);
	while (!__atomic_load_n(flag, __ATOMIC_ACQUIRE))
		usleep(1000);
}

SCENARIO(staged_through_the_host)
{
	open_pair(&sender, &receiver, (struct options){ 0 });
	on_gpu memory = allocate(0, MIB);
	fill_gpu(memory, MIB, 1);
	EQUAL(cudaMemcpy((on_gpu)sender.buffer, memory, MIB, BY_ADDRESS), 0);
	send_and_tell();
}

SCENARIO(gdrcopy)
{
	unsigned long pin;
	uint8_t *mapping, bytes[100];
	on_gpu memory = allocate(0, MIB);
	void *driver = gdr_open();
	EQUAL(gdr_pin_buffer(driver, map(create(false, 0), READ_WRITE), MIB, 0, 0, &pin), EINVAL);
	EQUAL(gdr_pin_buffer(driver, memory, MIB, 0, 0, &pin) || gdr_map(driver, pin, &mapping, MIB), 0);
	fill(bytes, sizeof(bytes), 1);
	EQUAL(gdr_copy_to_mapping(pin, mapping + 7, bytes, sizeof(bytes)), 0);
	CHECK(gpu_holds(memory + 7, sizeof(bytes), 1) && holds(mapping + 7, sizeof(bytes), 1));
	EQUAL(gdr_copy_to_mapping(pin, mapping + MIB - 1, bytes, 2), EINVAL);
	EQUAL(cudaFree(memory), 0);
	EQUAL(gdr_copy_to_mapping(pin, mapping, bytes, 1), EINVAL);
}

SCENARIO(an_older_version_gets_its_own_arguments)
{
	int (*old_get_entry_point)(const char *, void **, uint64_t, int *), untouched = 77;
	void *function;
	CHECK(old_get_entry_point = dlsym(dlopen("libcudart.so.11.0", RTLD_NOW), "cudaGetDriverEntryPoint"));
	EQUAL(old_get_entry_point("cuStreamGetCtx", &function, 0, &untouched), 0);
	EQUAL(untouched, 77);
	CHECK(function && function == dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamGetCtx"));
}
