/* two_libfabrics PRIVATE PUBLIC: loads both copies of libfabric, and checks that `fi_fabric` means the second. */
#include <assert.h>
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <string.h>

static void open_fabric_through(void *handle, const char *expected)
{
	typeof(fi_getinfo) *get_info = dlsym(handle, "fi_getinfo");
	typeof(fi_fabric) *open_fabric = dlsym(handle, "fi_fabric");
	struct fi_info *info;
	struct fid_fabric *fabric;
	Dl_info owner;
	assert(get_info && open_fabric);
	int failure = get_info(FI_VERSION(1, 18), NULL, NULL, 0, NULL, &info) || open_fabric(info->fabric_attr, &fabric, NULL);
	assert(!failure && !strcmp(info->fabric_attr->prov_name, "efa"));
	int is_known = dladdr(fabric->fid.ops, &owner);
	assert(is_known && !strcmp(owner.dli_fname, expected));
}

int main(int argc, char **argv)
{
	assert(argc == 3);
	void *first = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL), *second = dlopen(argv[2], RTLD_NOW | RTLD_GLOBAL);
	assert(first && second && first != second);
	open_fabric_through(first, argv[1]);
	open_fabric_through(RTLD_DEFAULT, argv[2]);
	return 0;
}
