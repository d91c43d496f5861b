/*
 * Shows whether one call of a library's function moves a packet.
 *
 * The process has no background thread and sends only to itself, so nothing moves between its calls.
 * The card's counters before and after a call therefore give the answer, however slow the machine is.
 */
#pragma once

#include "../scenarios/endpoint.h"

/* Each program defines these. The first posts one message, and the second takes all completions. */
void send_to_self(void);
void drain(void);

/* Delivers a first message, so that later ones need no set-up. */
void warm_up(void);
/* Finishes all that is under way, with or without hooks. */
void settle(void);

void watch(const char *counter);
/* Prints `NAME: shim` or `NAME: library` for where `function` lies, then `, moves` or `, stalls` if a counter is watched. */
void report(const char *name, const void *function);

/* `call` posts a request and returns zero. */
#define TRY_POST(name, function, call) (watch("tx_pkts"), EQUAL(call, 0), report(name, function))
/* `call` looks or waits for completions, while a message is on its way. */
#define TRY_POLL(name, function, call) (send_to_self(), watch("rx_pkts"), (void)(call), report(name, function))
