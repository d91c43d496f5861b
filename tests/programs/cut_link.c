/* Between host 1 and host 2 of three_hosts.sh, a cut link gives 13, and the same queue pair works once
 * it has healed. */
#include "scenarios/endpoint.h"

int main(void)
{
	struct partner partner = fork_onto("far");
	struct endpoint e = open_endpoint((struct options){ 0 });
	fill(e.buffer, 1 << 20, !partner.child);
	connect_to(partner, &e);
	for (int round = 0; partner.child && round < 2; round++) {
		EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 1 << 20, 1 << 20), 0), OK);
		CHECK(holds(e.buffer + (1 << 20), 1 << 20, 1));
		memset(e.buffer + (1 << 20), 0, 1 << 20);
		if (!round) {
			EQUAL(system("ip link set net2-2 nomaster"), 0);
			for (int i = 0; i < 2; i++)
				EQUAL(outcome(&e, IBV_WR_RDMA_READ, span(&e, 2 << 20, 1 << 20), 0), UNRESPONSIVE);
			EQUAL(system("ip link set net2-2 master net2 && softefa status --wait 60"), 0);
		}
	}
	meet(partner);
	join(partner);
}
