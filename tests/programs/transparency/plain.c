/* Never touches a card, and fails if it can tell that the shim is there. It is built for glibc and for musl. */
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int lines_with(const char *path, const char *text)
{
	char line[4096];
	int count = 0;
	FILE *file = fopen(path, "r");
	assert(file);
	while (fgets(line, sizeof(line), file))
		count += !!strstr(line, text);
	fclose(file);
	return count;
}

int main(void)
{
	assert(errno == 0);
	const char *loader_error = dlerror();
	assert(!loader_error);

	struct sigaction action;
	struct stat status;
	char name[256];
	int failures = sigaction(SIGSEGV, NULL, &action) + stat("/", &status) + gethostname(name, sizeof(name)) +
		       close(open("/dev/null", O_RDONLY));
	assert(failures == 0 && action.sa_handler == SIG_DFL);
	assert(lines_with("/proc/self/maps", "libgcc_s") == 0 && lines_with("/proc/self/status", "Threads:\t1\n") == 1);

	/* This is what `mlockall` holds against `ulimit -l`. */
	long pages = 0;
	FILE *file = fopen("/proc/self/statm", "r");
	assert(file);
	int found = fscanf(file, "%ld", &pages);
	assert(found == 1);
	fclose(file);
	printf("%ld %d\n", pages * 4, lines_with("/proc/self/maps", "libsoftefa") > 0);
	return 0;
}
