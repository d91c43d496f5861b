/* Changes its rank at each stage of a process's life. Prints the stage, its host name and its card's GID. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void show(int stage)
{
	char host[64];
	union ibv_gid gid;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *card = devices && *devices ? ibv_open_device(*devices) : NULL;
	if (!card || ibv_query_gid(card, 1, 0, &gid) || gethostname(host, sizeof(host)))
		exit(1);
	printf("%d %s ", stage, host);
	for (int i = 0; i < 16; i += 2)
		printf("%02x%02x%c", gid.raw[i], gid.raw[i + 1], i < 14 ? ':' : '\n');
	fflush(stdout);
}

static void show_in_child(int stage, const char *rank)
{
	int status;
	if (!fork()) {
		setenv("RANK", rank, 1);
		show(stage);
		exit(0);
	}
	if (wait(&status) < 0 || status)
		exit(1);
}

int main(int argc, char **argv)
{
	char host[64];
	if (argc > 1) {
		show(4);
		return 0;
	}

	/* Looking at the name and the devices binds neither a child nor this process. */
	gethostname(host, sizeof(host));
	ibv_free_device_list(ibv_get_device_list(NULL));
	show_in_child(0, "1");
	setenv("RANK", "2", 1);
	show(1);

	/* An open card binds this process, but neither a child nor the next program. */
	setenv("RANK", "3", 1);
	show(2);
	show_in_child(3, "0");
	execl("/proc/self/exe", argv[0], "again", NULL);
	return 1;
}
