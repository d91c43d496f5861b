/* Many processes, each on a node of its own, and the clocks that measure them. */
#pragma once

#include "../scenarios/endpoint.h"

#include <time.h>

enum { MAX_NODES = 257, MAX_CARDS = 32 };

/* The cases read their arguments from these: `scale CASE FIRST SECOND`. */
extern int first, second;

/* Shared by all processes. */
extern struct address (*addresses)[MAX_CARDS];

double seconds(clockid_t clock);
void *map_shared(size_t length);
/* Starts a process on each node from node1 to node<count>, which runs `work` with that number and exits. */
void start_nodes(int count, void (*work)(int node));
/* Fails unless every process has succeeded. */
void wait_for_nodes(void);
/* Waits until that many processes have called it. */
void barrier(int count);
/* Takes one completion, which must be a success, and sleeps between polls. */
void await_politely(struct ibv_cq *cq);
/* Opens an endpoint that is aimed at itself. */
struct endpoint open_loop(struct options options);
/* Writes 8 bytes to the endpoint's peer that many times, and waits for each. */
void write_in_turn(struct endpoint *endpoint, int count);
