/* Before each ioctl that the library makes, sends every copy of it that has one thing wrong. */
#include <dlfcn.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#include "transcript.h"

enum { ROOM = 512, MOST_ATTRIBUTES = 24, INLINE = 8 };

/* At a fixed address, so that a pointer that is taken for a number gives the same result in each run. */
static struct arena {
	uint8_t page[PAGE], buffers[MOST_ATTRIBUTES][ROOM];
	uint64_t header[sizeof(struct ib_uverbs_ioctl_hdr) / 8];
	struct ib_uverbs_attr attributes[MOST_ATTRIBUTES];
} *const arena = (void *)0x20000000;
static const uint32_t values[] = { 0, 1, 2, 0xff, 1 << 12, 1u << 31, -1u };
static const char *step;

static int real_ioctl(int fd, unsigned long request, void *argument)
{
	int (*next)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
	return next(fd, request, argument);
}

static struct ib_uverbs_attr *fresh_copy(const struct ib_uverbs_ioctl_hdr *call, unsigned index)
{
	memset(arena->buffers, 0, sizeof(arena->buffers));
	memcpy(arena->header, call, call->length);
	for (unsigned i = 0; i < call->num_attrs; i++) {
		struct ib_uverbs_attr *attribute = &arena->attributes[i];
		if (attribute->len > INLINE)
			memcpy(arena->buffers[i], (void *)attribute->data, attribute->len);
		if (attribute->len > INLINE || (attribute->data >> 40 && attribute->data >> 48 == 0))
			attribute->data = (uintptr_t)arena->buffers[i];
	}
	return &arena->attributes[index];
}

static void send_copy(int fd)
{
	printf(" %d", real_ioctl(fd, RDMA_VERBS_IOCTL, arena->header) ? errno : 0);
}

static void damage(int fd, const struct ib_uverbs_ioctl_hdr *call, unsigned index)
{
	const unsigned id = call->attrs[index].attr_id, length = call->attrs[index].len;
	const unsigned lengths[] = { 0, length ? length - 1 : 1, length / 2, length + 4, length + 16 };
	printf("%s, attribute %#x, absent, reserved, lengths and tail:", step, id);
	*fresh_copy(call, index) = (struct ib_uverbs_attr){ .attr_id = 0x7ff };
	send_copy(fd);
	fresh_copy(call, index)->attr_data.reserved = 1;
	send_copy(fd);
	for (unsigned i = 0; i < sizeof(lengths) / sizeof(lengths[0]); i++) {
		fresh_copy(call, index)->len = lengths[i];
		send_copy(fd);
	}
	fresh_copy(call, index)->len += 64;
	arena->buffers[index][length + 63] = 1;
	send_copy(fd);

	for (int word = -1; word < (int)(length > INLINE ? length / 4 : 0); word++) {
		printf("\n%s, attribute %#x, word %d:", step, id, word);
		for (unsigned i = 0; i < sizeof(values) / sizeof(values[0]); i++) {
			struct ib_uverbs_attr *attribute = fresh_copy(call, index);
			if (word < 0)
				attribute->data = values[i];
			else
				memcpy(arena->buffers[index] + 4 * word, &values[i], 4);
			send_copy(fd);
		}
	}
	putchar('\n');
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;
	va_start(arguments, request);
	struct ib_uverbs_ioctl_hdr *call = va_arg(arguments, void *);
	va_end(arguments);
	for (unsigned i = 0; step && request == RDMA_VERBS_IOCTL && i < call->num_attrs; i++)
		damage(fd, call, i);
	step = NULL;
	return real_ioctl(fd, request, call);
}

/* Each gets a context of its own, whose closing frees what the damaged copies made. */
#define DAMAGED(name, ...) \
	do { \
		struct endpoint e = open_endpoint((struct options){ .channel = true }); \
		struct ibv_qp_init_attr qp = { .send_cq = e.send_cq, .recv_cq = e.send_cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER }; \
		const union ibv_gid gid = address_of(&e).gid; \
		(void)qp, (void)gid, step = name; \
		(void)(__VA_ARGS__); \
		CHECK(!step); \
		EQUAL(ibv_close_device(e.context), 0); \
	} while (0)

void damaged_ioctls(void)
{
	CHECK(mmap(arena, sizeof(*arena), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == arena);
	DAMAGED("query_device", ibv_query_device_ex(e.context, NULL, &(struct ibv_device_attr_ex){ 0 }));
	DAMAGED("query_port", ibv_query_port(e.context, 1, &(struct ibv_port_attr){ 0 }));
	DAMAGED("query_gid", ibv_query_gid_ex(e.context, 1, 0, &(struct ibv_gid_entry){ 0 }, 0));
	DAMAGED("query_gid_table", ibv_query_gid_table(e.context, (struct ibv_gid_entry[2]){ 0 }, 2, 0));
	DAMAGED("alloc_pd", ibv_alloc_pd(e.context));
	DAMAGED("dealloc_pd", ibv_dealloc_pd(e.pd));
	DAMAGED("reg_mr", ibv_reg_mr(e.pd, arena->page, PAGE, IBV_ACCESS_LOCAL_WRITE));
	DAMAGED("reg_dmabuf_mr", ibv_reg_dmabuf_mr(e.pd, 0, PAGE, 0, -1, 0));
	DAMAGED("query_mr", efadv_query_mr(e.mr, &(struct efadv_mr_attr){ 0 }, sizeof(struct efadv_mr_attr)));
	DAMAGED("create_ah", create_ah(e.pd, gid));
	DAMAGED("create_cq", ibv_create_cq(e.context, 16, NULL, e.channel, 0));
	DAMAGED("destroy_cq", ibv_destroy_cq(e.send_cq));
	DAMAGED("create_qp", efadv_create_driver_qp(e.pd, &qp, EFADV_QP_DRIVER_TYPE_SRD));
	DAMAGED("query_qp", ibv_query_qp(e.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &qp));
	DAMAGED("modify_qp", ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qkey = 1 }, IBV_QP_QKEY));
#if HAS_RAW_QUEUES
	DAMAGED("query_counters", ibv_query_comp_cntr_caps(e.context, &(struct ibv_comp_cntr_caps){ 0 }));
	DAMAGED("create_counter", ibv_create_comp_cntr(e.context, &(struct ibv_comp_cntr_init_attr){ 0 }));
	DAMAGED("query_port_speed", ibv_query_port_speed(e.context, 1, &(uint64_t){ 0 }));
#endif
}
