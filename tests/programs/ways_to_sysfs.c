/* Prints each way of reaching the card's files that misses them. */
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <pty.h>
#include <stdio.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CLASS "/sys/class/infiniband"
#define ABI CLASS "_verbs/abi_version"

static void try(const char *way, int is_found)
{
	if (!is_found)
		printf("%s\n", way);
}

static int stop_below_top(const char *path, const struct stat *status, int type, struct FTW *place)
{
	(void)path, (void)status, (void)type;
	return place->level;
}

int main(void)
{
	struct dirent **names;
	struct statfs system;
	glob_t matches;
	int terminal[2];

	try("scandirat", scandirat(AT_FDCWD, CLASS, &names, NULL, NULL) > 2);
	try("freopen", freopen(ABI, "r", stdin) != NULL);
	try("statfs", !statfs(CLASS, &system));
	try("two slashes", !access("/" ABI, R_OK));
	try("the device's number", !access("/sys/dev/char/231:192/device/uevent", R_OK));
	try("the driver's version", !access("/sys/dev/char/231:192/device/driver/module/version", R_OK));
	try("a terminal", !openpty(&terminal[0], &terminal[1], NULL, NULL, NULL));
	try("glob", !glob("/dev/infini*/uverbs*", 0, NULL, &matches));
	try("nftw", nftw(CLASS, stop_below_top, 8, FTW_PHYS) == 1);
	try("a raw system call", syscall(SYS_openat, AT_FDCWD, ABI, O_RDONLY) >= 0);
	try("a relative path", !chdir("/sys/class") && !access("infiniband", R_OK));
	return 0;
}
