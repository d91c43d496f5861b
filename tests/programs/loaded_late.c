/* Reaches the card through a libibverbs that it loads privately. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define FROM(library, name) ((typeof(name) *)dlsym(library, #name))

int main(void)
{
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	struct ibv_device *device = FROM(verbs, ibv_get_device_list)(NULL)[0];
	if (!device || !FROM(verbs, ibv_alloc_pd)(FROM(verbs, ibv_open_device)(device)))
		return 1;
	puts(device->name);
	return 0;
}
