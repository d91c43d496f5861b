/* What a program's own checks see of the shim. */
#include <dirent.h>

#include "endpoint.h"

static void list_descriptors(char *list, size_t room)
{
	DIR *directory = opendir("/proc/self/fd");
	*list = 0;
	for (struct dirent *entry; (entry = readdir(directory));) {
		char target[256] = { 0 };
		if (readlinkat(dirfd(directory), entry->d_name, target, sizeof(target) - 1) > 0)
			snprintf(list + strlen(list), room - strlen(list), "%s %s\n", entry->d_name, target);
	}
	closedir(directory);
}

static bool is_listed(const char *list, int fd, const char *name)
{
	char line[64];
	snprintf(line, sizeof(line), "\n%d %s\n", fd, name);
	return strstr(list, line);
}

SCENARIO(descriptors_have_the_kernels_names_and_all_go)
{
	static char before[8192], now[8192];
	struct endpoint a, b;
	list_descriptors(before, sizeof(before));
	open_pair(&a, &b, (struct options){ .channel = true });
	check_delivery(&a, &b);
	list_descriptors(now, sizeof(now));
	CHECK(is_listed(now, a.context->cmd_fd, "/dev/infiniband/uverbs0"));
	CHECK(is_listed(now, a.context->async_fd, "anon_inode:[infinibandevent]"));
	CHECK(is_listed(now, a.channel->fd, "anon_inode:[infinibandevent]"));
	close_endpoint(&a);
	close_endpoint(&b);
	list_descriptors(now, sizeof(now));
	EQUAL(strcmp(before, now), 0);
}

/* Memcheck must not object to the branches on what arrives. The objects stay open, for the leak checkers. */
SCENARIO(bytes_that_arrive_are_defined_whatever_was_sent)
{
	static struct endpoint a, b;
	static struct ibv_mr *regions[2];
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < 2; i++)
		CHECK(regions[i] = ibv_reg_mr(i ? b.pd : a.pd, malloc(100), 100, all_access()));
	post_receive(&b, 1, (struct ibv_sge){ (uintptr_t)regions[1]->addr, 100, regions[1]->lkey });
	EQUAL(outcome(&a, IBV_WR_SEND, (struct ibv_sge){ (uintptr_t)regions[0]->addr, 100, regions[0]->lkey }, 0), OK);
	EQUAL(next_completion(b.receive_cq).byte_len, 100);
	CHECK(!holds(regions[1]->addr, 100, 1));
}
