/* A library that opens and closes a card as it is loaded, and so while the loader holds its lock. */
#include <infiniband/verbs.h>
#include <stdio.h>

__attribute__((constructor)) static void probe(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(devices[0]);
	if (context && !ibv_close_device(context))
		puts("opened and closed");
	ibv_free_device_list(devices);
}
