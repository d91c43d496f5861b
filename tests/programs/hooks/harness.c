#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>

/* This is more than the round trips of any protocol that the programs use. */
enum { SETTLING_STEPS = 16 };

/* It has only a context, through which the harness steps the card and reads its counters. */
static struct endpoint card;
static int threads_withheld;
static const char *watched;
static uint64_t count_before;

static bool is_in_shim(const void *function)
{
	Dl_info shim, owner;
	CHECK(dladdr(dlsym(RTLD_DEFAULT, "__asan_default_options"), &shim));
	CHECK(dladdr(function, &owner));
	return owner.dli_fbase == shim.dli_fbase;
}

static void *do_nothing(void *argument)
{
	return argument;
}

/* The shim gets a thread that ends at once, and so never holds the engine's lock. */
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument)
{
	__typeof__(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
	if (is_in_shim(start)) {
		threads_withheld++;
		start = do_nothing;
	}
	return real(thread, attributes, start, argument);
}

/* A card sees every doorbell that was rung before a command, so a command steps the engine without any hook. */
static void step(void)
{
	EQUAL(ibv_query_port(card.context, 1, &(struct ibv_port_attr){ 0 }), 0);
}

void settle(void)
{
	for (int i = 0; i < SETTLING_STEPS; i++) {
		step();
		drain();
	}
}

void warm_up(void)
{
	card.context = open_card();
	CHECK(threads_withheld);
	settle();
	send_to_self();
	/* The first packet waits until the hub has passed its ring on. */
	while (!port_counter(&card, "rx_pkts"))
		step();
	settle();
}

void watch(const char *counter)
{
	watched = counter;
	count_before = port_counter(&card, watched);
}

static bool has_moved(void)
{
	return port_counter(&card, watched) > count_before;
}

void report(const char *name, const void *function)
{
	printf("%s: %s", name, is_in_shim(function) ? "shim" : "library");
	if (watched) {
		bool moved = has_moved();
		printf(", %s", moved ? "moves" : "stalls");
		settle();
		/* A stall counts only if there was a packet to move. */
		CHECK(moved || has_moved());
		watched = NULL;
	}
	putchar('\n');
	fflush(stdout);
}
