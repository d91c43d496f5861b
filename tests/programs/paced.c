/* Sends numbered messages with a pause of so many microseconds before each, and prints the order of arrival. */
#include "scenarios/endpoint.h"

enum { MESSAGES = 48, SHOWN = 16 };

int main(int argc, char **argv)
{
	struct endpoint a, b;
	CHECK(argc == 2);
	open_pair(&a, &b, (struct options){ 0 });
	for (int i = 0; i < MESSAGES; i++)
		post_receive(&b, i, span(&b, i, 1));
	for (int i = 0; i < MESSAGES; i++) {
		usleep(atoi(argv[1]));
		a.buffer[i] = i;
		post(&a, IBV_WR_SEND, i, span(&a, i, 1), 0);
	}
	/* The last messages have too few behind them to be overtaken as often as the seed says. */
	for (int i = 0; i < SHOWN; i++)
		printf("%d ", b.buffer[next_completion(b.receive_cq).wr_id]);
	for (int i = 0; i < MESSAGES; i++)
		EQUAL(next_completion(a.send_cq).vendor_err, OK);
	puts("");
}
