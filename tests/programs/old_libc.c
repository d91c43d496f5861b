/* Under a glibc that lacks them, this finds the shim's functions by name, as Python and Rust do, and uses them. */
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CARD "/dev/infiniband/uverbs0"
#define CALL(library, name, ...) ((int (*)(TYPES_##name))found(library, #name))(__VA_ARGS__)
#define TYPES_stat const char *, struct stat *
#define TYPES_lstat64 TYPES_stat
#define TYPES_fstat int, struct stat *
#define TYPES_fstatat int, const char *, struct stat *, int
#define TYPES_statx int, const char *, int, unsigned, void *
#define TYPES_close_range unsigned, unsigned, int
#define TYPES_closefrom int
#define TYPES_cudaMalloc void **, size_t
#define TYPES_cudaMemcpy void *, const void *, size_t, int
#define TYPES_nvmlInit_v2 void

static void *found(const char *library, const char *name)
{
	void *function = dlsym(library ? dlopen(library, RTLD_NOW) : RTLD_DEFAULT, name);
	assert(function);
	return function;
}

static void use_files(void)
{
	enum { STATX_TYPE_ONLY = 1, STX_MODE = 14 };
	struct stat status;
	uint16_t extended[128] __attribute__((aligned(8)));
	int card = open(CARD, O_RDWR), other = dup(0), last = dup(0);
	assert(!CALL(NULL, stat, CARD, &status) && S_ISCHR(status.st_mode));
	assert(!CALL(NULL, lstat64, "/proc/self", &status) && S_ISLNK(status.st_mode));
	assert(!CALL(NULL, fstat, card, &status) && S_ISCHR(status.st_mode));
	assert(!CALL(NULL, fstatat, AT_FDCWD, "/proc/self", &status, 0) && S_ISDIR(status.st_mode));
	assert(!CALL(NULL, statx, AT_FDCWD, CARD, 0, STATX_TYPE_ONLY, extended) && S_ISCHR(extended[STX_MODE]));
	assert(CALL(NULL, stat, "/nothing", &status) == -1 && errno == ENOENT);
	assert(!stat(CARD, &status) && S_ISCHR(status.st_mode));
	assert(!CALL(NULL, close_range, other, other, 0) && close(other) == -1);
	CALL(NULL, closefrom, card);
	assert(close(card) == -1 && close(last) == -1);
}

static void use_a_gpu(void)
{
	enum { DEFAULT_KIND = 4 };
	char back[6] = "";
	void *memory;
	assert(!CALL("libcudart.so.12", cudaMalloc, &memory, 100));
	assert(!CALL("libcudart.so.12", cudaMemcpy, memory, "there", 6, DEFAULT_KIND));
	assert(!CALL("libcudart.so.12", cudaMemcpy, back, memory, 6, DEFAULT_KIND) && !strcmp(back, "there"));
	assert(!CALL("libnvidia-ml.so.1", nvmlInit_v2));
}

int main(void)
{
	use_a_gpu();
	use_files();
	printf("glibc %s\n", gnu_get_libc_version());
}
