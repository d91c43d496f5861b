/* Calls the shim's `chdir` twice. With libc preloaded ahead of the shim, it has no definition to go on to. */
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>

int main(void)
{
	Dl_info shim = { 0 };
	dladdr(dlsym(RTLD_DEFAULT, "__asan_default_options"), &shim);
	assert(shim.dli_fname);
	int (*change_directory)(const char *) = dlsym(dlopen(shim.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "chdir");
	for (int i = 0; i < 2; i++) {
		errno = 0;
		int result = change_directory("/");
		assert(result == -1 && errno == ENOSYS);
	}
	return 0;
}
