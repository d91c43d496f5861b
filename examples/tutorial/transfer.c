/*
 * A client sends a table to a server over SRD, one row in each message. The server checks the
 * table, and replies with its verdict.
 *
 *     ./transfer            the server
 *     ./transfer ADDRESS    the client
 *
 * This file has three bugs on purpose. docs/tutorial.md finds and mends them.
 */
#include <stdio.h>
#include <string.h>

#include "endpoint.h"

enum { ROWS = 32, COLUMNS = 64 };
enum { SEND_CQ_DEPTH = 16 };

struct row {
	uint32_t number;
	uint32_t values[COLUMNS];
};

struct verdict {
	uint32_t rows;
	uint32_t bad_rows;
};

static void fill(struct row *row, uint32_t number)
{
	row->number = number;
	for (uint32_t column = 0; column < COLUMNS; column++)
		row->values[column] = number * COLUMNS + column;
}

static struct verdict judge(const struct row table[ROWS])
{
	struct verdict verdict = { .rows = ROWS };
	for (uint32_t i = 0; i < ROWS; i++) {
		struct row expected;
		fill(&expected, i);
		verdict.bad_rows += memcmp(&table[i], &expected, sizeof(expected)) != 0;
	}
	return verdict;
}

static int client(struct endpoint *ep)
{
	static struct row table[ROWS];
	static struct verdict verdict;
	struct ibv_mr *table_mr = register_memory(ep, table, sizeof(table));
	struct ibv_mr *verdict_mr = register_memory(ep, &verdict, sizeof(verdict));
	post_receive(ep, verdict_mr, &verdict, sizeof(verdict));
	barrier(ep); /* Both ends have posted their receives. */

	for (uint32_t i = 0; i < ROWS; i++) {
		fill(&table[i], i);
		post_send(ep, table_mr, &table[i], sizeof(table[i]));
	}
	await_completion(ep->receive_cq);

	printf("the table of %u rows is %s\n", verdict.rows, verdict.bad_rows ? "CORRUPT" : "intact");
	return verdict.bad_rows ? 1 : 0;
}

static int server(struct endpoint *ep)
{
	static struct row inbox[ROWS], table[ROWS];
	static struct verdict verdict;
	struct ibv_mr *inbox_mr = register_memory(ep, inbox, sizeof(inbox));
	struct ibv_mr *verdict_mr = register_memory(ep, &verdict, sizeof(verdict.rows));
	for (uint32_t i = 0; i < ROWS; i++)
		post_receive(ep, inbox_mr, &inbox[i], sizeof(inbox[i]));
	barrier(ep); /* Both ends have posted their receives. */

	for (uint32_t i = 0; i < ROWS; i++) {
		const struct row *row = await_completion(ep->receive_cq);
		table[i] = *row;
	}

	verdict = judge(table);
	post_send(ep, verdict_mr, &verdict, sizeof(verdict));
	await_completion(ep->send_cq);
	return 0;
}

int main(int argc, char **argv)
{
	const char *address = argc > 1 ? argv[1] : NULL;
	struct endpoint ep = open_endpoint(address, SEND_CQ_DEPTH);
	int status = address ? client(&ep) : server(&ep);
	barrier(&ep); /* Neither end closes its QP while the other still needs it. */
	close_endpoint(&ep);
	return status;
}
