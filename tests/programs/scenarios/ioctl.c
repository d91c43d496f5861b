/* Talks to the device file without the library. */
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include "endpoint.h"

struct call {
	struct {
		uint16_t length, object, method, count;
		uint64_t reserved1;
		uint32_t driver, reserved2;
	} header;
	struct ib_uverbs_attr attributes[16];
};

static struct call call_of(uint16_t object, uint16_t method)
{
	return (struct call){ .header = { sizeof(struct ib_uverbs_ioctl_hdr), object, method, .driver = RDMA_DRIVER_EFA } };
}

static struct call with(struct call call, uint16_t id, uint16_t length, uint64_t data)
{
	call.attributes[call.header.count++] = (struct ib_uverbs_attr){ id, length, UVERBS_ATTR_F_MANDATORY, .data = data };
	call.header.length += sizeof(struct ib_uverbs_attr);
	return call;
}

static int errno_of(const struct endpoint *e, struct call call)
{
	return ioctl(e->context->cmd_fd, RDMA_VERBS_IOCTL, &call) ? errno : 0;
}

static struct call command(uint64_t number, const void *in, uint16_t in_length, const void *out, uint16_t out_length)
{
	struct call call = with(call_of(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE), UVERBS_ATTR_WRITE_CMD, 8, number);
	return with(with(call, UVERBS_ATTR_CORE_IN, in_length, (uintptr_t)in), UVERBS_ATTR_CORE_OUT, out_length, (uintptr_t)out);
}

SCENARIO(malformed_ioctls_get_the_kernels_errno)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	const void *forbidden = map_pages(PAGE, PROT_NONE);
	uint8_t room[256] = { 0 };
	const struct call destroy_pd = call_of(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY);
	struct call call;

	CHECK(ioctl(e.context->cmd_fd, RDMA_VERBS_IOCTL, forbidden) == -1 && errno == EFAULT);
	CHECK(ioctl(e.context->cmd_fd, _IO(RDMA_IOCTL_MAGIC, 99), room) == -1 && errno == ENOTTY);
	CHECK(write(e.context->cmd_fd, room, 3) == -1 && errno == EINVAL);
	call = destroy_pd, call.header.length++;
	EQUAL(errno_of(&e, call), EINVAL);
	call = destroy_pd, call.header.reserved1 = 1;
	EQUAL(errno_of(&e, call), EPROTONOSUPPORT);
	call = with(destroy_pd, 0, 0, e.pd->handle), call.header.driver++;
	EQUAL(errno_of(&e, call), EINVAL);
	EQUAL(errno_of(&e, call_of(UVERBS_OBJECT_PD, 9)), EPROTONOSUPPORT);
	EQUAL(errno_of(&e, destroy_pd), EINVAL);
	EQUAL(errno_of(&e, with(destroy_pd, 9, 0, 0)), EPROTONOSUPPORT);
	EQUAL(errno_of(&e, with(destroy_pd, 0, 4, e.pd->handle)), EINVAL);
	EQUAL(errno_of(&e, with(destroy_pd, 0, 0, 12345)), ENOENT);
	EQUAL(errno_of(&e, with(destroy_pd, 0, 0, -1)), EINVAL);
	EQUAL(errno_of(&e, with(destroy_pd, 0, 0, e.mr->handle)), EINVAL);
	EQUAL(errno_of(&e, call_of(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)), EINVAL);
	EQUAL(errno_of(&e, command(IB_USER_VERBS_CMD_REG_MR, room, 16, room, 12)), ENOSPC);
	EQUAL(errno_of(&e, command(IB_USER_VERBS_CMD_REG_MR, forbidden, 40, room, 12)), EFAULT);
	EQUAL(errno_of(&e, command(IB_USER_VERBS_CMD_CREATE_SRQ, room, 64, room, 64)), EOPNOTSUPP);

	/* More than the card has, so each must have been given back. */
	for (int i = 0; i < 300; i++)
		EQUAL(errno_of(&e, command(IB_USER_VERBS_CMD_ALLOC_PD, NULL, 8, forbidden, 4)), EFAULT);
	close_endpoint(&e);
}

static uint32_t pick(uint32_t bound)
{
	return random() % bound;
}

/* Well-framed calls with arbitrary contents, on a context of their own, beside one that must not suffer. */
SCENARIO(random_ioctls_harm_nobody)
{
	struct endpoint a, b, victim = open_endpoint((struct options){ 0 });
	open_pair(&a, &b, (struct options){ 0 });
	uint32_t *room = map_pages(2 * PAGE, PROT_READ | PROT_WRITE);
	EQUAL(mprotect((uint8_t *)room + PAGE, PAGE, PROT_NONE), 0);
	const uint64_t at = (uintptr_t)room;
	const uint32_t words[] = { 0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 16, 32, 64, 255, 4096, 1u << 31, -1u };
	struct call cq = call_of(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE), qp = call_of(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE);
	cq = with(with(with(with(with(with(cq, 0, 0, 0), 1, 4, 16), 2, 8, 1), 4, 4, 0), 6, 4, at), 0x1000, 12, at);
	qp = with(with(with(with(qp, 0, 0, 0), 2, 0, victim.pd->handle), 4, 0, victim.send_cq->handle), 5, 0, victim.send_cq->handle);
	qp = with(with(with(with(with(with(qp, 7, 8, 1), 8, 20, at), 9, 8, 255), 13, 20, at), 14, 4, at), 0x1000, 16, at + 32);

	unsigned accepted = 0;
	srandom(1);
	for (int round = 0; round < 100000; round++) {
		for (int i = 0; i < 32; i++)
			room[i] = words[pick(sizeof(words) / sizeof(words[0]))];
		const struct call choices[] = {
			cq, qp,
			with(with(call_of(3 + pick(2), 1), 0, 0, 4 + pick(60)), 1, 4 + 4 * pick(2), at),
			command(pick(8) ? 25 + pick(2) : pick(17), room, pick(2) ? 112 : 16 + 8 * pick(6), room + 512, 256),
		};
		struct call call = choices[pick(4)];
		struct ib_uverbs_attr *damaged = &call.attributes[pick(call.header.count)];
		if (!pick(4))
			damaged->data = pick(2) ? room[0] : at + PAGE - pick(16);
		if (!pick(8))
			damaged->len = pick(200);
		accepted += !errno_of(&victim, call);
	}
	CHECK(accepted > 100);
	EQUAL(ibv_close_device(victim.context), 0);
	check_delivery(&a, &b);
}
