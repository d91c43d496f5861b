/* In two guests: writes from one's GPU to the other's, and then into a udmabuf. The client gets the server's address. */
#include "scenarios/endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>

enum { SIZE = 1 << 20, OFFSET = 3 << 20 };
static uint8_t bytes[SIZE];

static struct partner meet_over_tcp(const char *server)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(7000), .sin_addr.s_addr = server ? inet_addr(server) : 0 };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	if (server)
		EQUAL(connect(fd, (void *)&address, sizeof(address)), 0);
	else
		EQUAL(bind(fd, (void *)&address, sizeof(address)) || listen(fd, 1), 0);
	return (struct partner){ .socket = server ? fd : accept(fd, NULL, NULL) };
}

int main(int argc, char **argv)
{
	bool is_writer = argc > 1;
	struct partner partner = meet_over_tcp(argv[1]);
	struct endpoint e = open_endpoint((struct options){ 0 });
	int gpu = open(is_writer ? "/dev/softefa_gpu0" : "/dev/softefa_gpu7", O_RDWR), memory = memfd_create("", MFD_ALLOW_SEALING);
	EQUAL(ftruncate(memory, OFFSET + SIZE) || fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK), 0);
	int udmabuf = ioctl(open("/dev/udmabuf", O_RDWR), UDMABUF_CREATE, &(struct udmabuf_create){ .memfd = memory, .size = OFFSET + SIZE });
	const int files[] = { gpu, memory }, dmabufs[] = { ioctl(gpu, _IO(0xef, 0)), udmabuf };

	for (int i = 0; i < 2; i++) {
		struct efadv_mr_attr attributes;
		e.buffer = (uint8_t *)PAGE;
		CHECK(e.mr = ibv_reg_dmabuf_mr(e.pd, OFFSET, SIZE, PAGE, dmabufs[i], all_access()));
		EQUAL(efadv_query_mr(e.mr, &attributes, sizeof(attributes)), 0);
		EQUAL(attributes.ic_id_validity, files[i] == gpu ? 7 : 0);
		connect_to(partner, &e);
		if (is_writer) {
			fill(bytes, SIZE, i);
			EQUAL(pwrite(files[i], bytes, SIZE, OFFSET), SIZE);
			EQUAL(outcome(&e, IBV_WR_RDMA_WRITE, span(&e, 0, SIZE), 0), OK);
		}
		meet(partner);
		EQUAL(pread(files[i], bytes, SIZE, OFFSET), SIZE);
		CHECK(holds(bytes, SIZE, i));
	}
	meet(partner);
	return 0;
}
