/*
 * churn KILLS MESSAGES FABRIC...: workers on a node each flood each other, and all but the first are killed at random.
 *
 * A message that is corrupt, comes twice, or was acknowledged and never came ends the run, as does an error on the way
 * to a living peer. After each kill, every pair must move MESSAGES more, so a hang shows too. The file `stop` ends it early.
 */
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>

#include "scenarios/endpoint.h"

enum { WORKERS = 4, WINDOW = 64, RECEIVES = WORKERS * WINDOW, SLOT = 512, READ_SIZE = 3 * MTU, READ_INTERVAL = 512 };
enum { SOURCE = 0, READS = READ_SIZE, INBOX = READS + WORKERS * READ_SIZE, OUTBOX = INBOX + RECEIVES * SLOT, IS_READ = 1 << 8 };

/* A life is one process in a worker's place. Its number is its qkey, so nothing meant for the last one reaches it. */
static struct board {
	struct {
		atomic_uint life, doomed;
		struct address addresses[2];
		atomic_ulong sent_to[WORKERS];
	} workers[WORKERS];
	atomic_ulong checked;
} *board;

struct message {
	uint32_t from, life;
	/* All numbers below `acknowledged` had completed when this one was posted. */
	uint64_t number, acknowledged;
	uint8_t body[];
};

/* A set of numbers: all below `floor`, and some of the next 64. */
struct numbers {
	uint64_t floor, next;
};

static void insert(struct numbers *set, uint64_t number)
{
	CHECK(number - set->floor < 64 && !(set->next >> (number - set->floor) & 1));
	for (set->next |= UINT64_C(1) << (number - set->floor); set->next & 1; set->next >>= 1)
		set->floor++;
}

static struct peer {
	struct endpoint to;
	unsigned life, heard_life;
	uint64_t posted;
	bool is_reading;
	struct numbers completed, received;
} peers[WORKERS];

static size_t body_length(uint64_t number)
{
	return number * 37 % (SLOT - sizeof(struct message));
}

static void post_to(unsigned index, uint64_t id, struct ibv_sge buffer)
{
	struct endpoint *to = &peers[index].to;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(to->qp);
	ibv_wr_start(qp);
	qp->wr_id = id | index;
	if (id & IS_READ)
		ibv_wr_rdma_read(qp, to->peer.rkey, to->peer.buffer + SOURCE);
	else
		ibv_wr_send(qp);
	ibv_wr_set_sge(qp, buffer.lkey, buffer.addr, buffer.length);
	ibv_wr_set_ud_addr(qp, to->ah, to->peer.qp, peers[index].life);
	EQUAL(ibv_wr_complete(qp), 0);
}

static void feed(unsigned me, unsigned life, unsigned index)
{
	struct peer *peer = &peers[index];
	struct endpoint *e = &peer->to;
	unsigned latest = board->workers[index].life;
	if (peer->life != latest) {
		if (peer->posted != peer->completed.floor || peer->is_reading)
			return;
		peer->life = latest;
		peer->posted = peer->completed.floor = 0;
		e->peer = board->workers[index].addresses[latest % 2];
	}
	for (; peer->posted < peer->completed.floor + WINDOW - 1; peer->posted++) {
		size_t offset = OUTBOX + (index * WINDOW + peer->posted % WINDOW) * SLOT;
		struct message *message = (void *)(e->buffer + offset);
		*message = (struct message){ me, life, peer->posted, peer->completed.floor };
		fill(message->body, body_length(peer->posted), peer->posted);
		post_to(index, peer->posted << 16, span(e, offset, sizeof(*message) + body_length(peer->posted)));
		if (peer->posted % READ_INTERVAL == 0 && !peer->is_reading) {
			peer->is_reading = true;
			post_to(index, IS_READ, span(e, READS + index * READ_SIZE, READ_SIZE));
		}
	}
}

static void check_completion(unsigned me, struct ibv_wc done)
{
	unsigned index = done.wr_id % IS_READ;
	struct peer *peer = &peers[index];
	if (done.vendor_err != OK) {
		EQUAL(done.vendor_err == ABORTED ? BAD_DEST_QP : done.vendor_err, BAD_DEST_QP);
		CHECK(board->workers[index].doomed >= peer->life);
	}
	if (done.wr_id & IS_READ) {
		CHECK(done.vendor_err || holds(peer->to.buffer + READS + index * READ_SIZE, READ_SIZE, peer->life));
		memset(peer->to.buffer + READS + index * READ_SIZE, 0, READ_SIZE);
		peer->is_reading = false;
	} else {
		insert(&peer->completed, done.wr_id >> 16);
		board->workers[me].sent_to[index] += !done.vendor_err;
	}
}

static void check_message(struct endpoint *e, struct ibv_wc done)
{
	struct message *message = (void *)(e->buffer + INBOX + done.wr_id * SLOT);
	CHECK(done.vendor_err == OK && message->from < WORKERS);
	EQUAL(done.byte_len, sizeof(*message) + body_length(message->number));
	CHECK(holds(message->body, body_length(message->number), message->number));
	struct peer *peer = &peers[message->from];
	if (message->life > peer->heard_life) {
		peer->heard_life = message->life;
		peer->received = (struct numbers){ 0 };
	}
	/* A late one from the life before cannot be checked against anything. */
	if (message->life == peer->heard_life) {
		CHECK(message->acknowledged <= peer->received.floor);
		insert(&peer->received, message->number);
		board->checked++;
	}
	memset(message, 0xff, SLOT);
	post_receive(e, done.wr_id, span(e, INBOX + done.wr_id * SLOT, SLOT));
}

static void work(unsigned me, unsigned life)
{
	struct endpoint e = open_endpoint((struct options){ 0 });
	fill(e.buffer + SOURCE, READ_SIZE, life);
	for (unsigned slot = 0; slot < RECEIVES; slot++)
		post_receive(&e, slot, span(&e, INBOX + slot * SLOT, SLOT));
	if (life <= WORKERS) {
		board->workers[me].addresses[0] = board->workers[me].addresses[1] = address_of(&e);
		for (unsigned index = 0; index < WORKERS; index++)
			while (!__atomic_load_n(&board->workers[index].addresses[1].buffer, __ATOMIC_ACQUIRE))
				usleep(1000);
	}
	for (unsigned index = 0; index < WORKERS; index++) {
		peers[index].to = e;
		aim(&peers[index].to, board->workers[index].addresses[0]);
	}
	EQUAL(ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qkey = life }, IBV_QP_QKEY), 0);
	board->workers[me].addresses[life % 2] = address_of(&e);
	board->workers[me].life = life;

	for (struct ibv_wc done;;) {
		for (unsigned index = 0; index < WORKERS; index++)
			if (index != me && board->workers[index].life)
				feed(me, life, index);
		for (int i = 0; i < RECEIVES && ibv_poll_cq(e.send_cq, 1, &done); i++)
			check_completion(me, done);
		for (int i = 0; i < RECEIVES && ibv_poll_cq(e.receive_cq, 1, &done); i++)
			check_message(&e, done);
	}
}

static pid_t pids[WORKERS];
static unsigned lives[WORKERS];

static void start(unsigned me, const char *fabric)
{
	static unsigned last_life;
	char node[16];
	/* Its address must go in the place that peers are not reading. */
	while (++last_life % 2 == board->workers[me].life % 2 && last_life > WORKERS)
		;
	lives[me] = last_life;
	CHECK((pids[me] = fork()) >= 0);
	if (!pids[me]) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		snprintf(node, sizeof(node), "worker%u", me);
		setenv("SOFTEFA_NODE", node, 1);
		setenv("SOFTEFA_FABRIC", fabric, 1);
		work(me, lives[me]);
	}
}

static void end(unsigned worker)
{
	board->workers[worker].doomed = lives[worker];
	EQUAL(kill(pids[worker], SIGKILL) + status_of(pids[worker]), 128 + SIGKILL);
}

static void await_progress(unsigned long messages)
{
	unsigned long wanted[WORKERS][WORKERS];
	for (int pass = 0; pass < 2; pass++)
		for (unsigned from = 0; from < WORKERS; from++)
			for (unsigned to = 0; to < WORKERS; to++) {
				if (!pass)
					wanted[from][to] = board->workers[from].sent_to[to] + messages;
				for (; pass && from != to && board->workers[from].sent_to[to] < wanted[from][to]; usleep(1000))
					EQUAL(waitpid(-1, NULL, WNOHANG), 0);
			}
}

int main(int argc, char **argv)
{
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int kills = atoi(argv[1]), messages = atoi(argv[2]), fabrics = argc - 3;
	for (unsigned worker = 0; worker < WORKERS; worker++)
		start(worker, argv[3 + worker % fabrics]);
	for (int killed = 0, victim = 0; killed <= kills; killed++) {
		if (!access("stop", F_OK))
			kills = killed;
		/* Every third dies while it starts up. */
		if (killed % 3 == 2 && killed < kills) {
			usleep(random() % 20000);
		} else {
			await_progress(messages);
			victim = 1 + random() % (WORKERS - 1);
			printf("%d killed, %lu checked, survivor %d\n", killed, (unsigned long)board->checked, pids[0]);
			fflush(stdout);
			/* Leaves time to look at the survivor. */
			if (!killed || killed == kills)
				raise(SIGSTOP);
		}
		if (killed < kills) {
			end(victim);
			start(victim, argv[3 + victim % fabrics]);
		}
	}
	for (unsigned worker = 0; worker < WORKERS; worker++)
		board->workers[worker].doomed = lives[worker];
	for (unsigned worker = 0; worker < WORKERS; worker++)
		end(worker);
}
