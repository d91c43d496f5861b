/* What a thread may do beside a real card: be cancelled, block signals, have a small stack, or be the last. */
#include "../scenarios/endpoint.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { SMALL_STACK = 16 << 10 };

static struct endpoint a, b;
static bool has_finished;

static void *on_thread(void *(*work)(void *), size_t stack)
{
	pthread_attr_t attributes;
	pthread_t thread;
	void *result;
	pthread_attr_init(&attributes);
	EQUAL(pthread_attr_setstacksize(&attributes, stack), 0);
	EQUAL(pthread_create(&thread, &attributes, work, NULL), 0);
	EQUAL(pthread_join(thread, &result), 0);
	return result;
}

/* Takes the longest paths: a first post, a page fault in DMA, a refusal, and the making and end of objects. */
static void use_the_card(void)
{
	check_delivery(&a, &b);
	void *page = map_pages(PAGE, PROT_READ | PROT_WRITE);
	struct ibv_mr *mr = ibv_reg_mr(a.pd, page, PAGE, all_access());
	CHECK(mr);
	EQUAL(mprotect(page, PAGE, PROT_NONE), 0);
	post_receive(&b, 1, span(&b, 0, PAGE));
	EQUAL(outcome(&a, IBV_WR_SEND, (struct ibv_sge){ (uintptr_t)page, PAGE, mr->lkey }, 0), INVALID_LKEY);
	EQUAL(ibv_dereg_mr(mr), 0);
	REFUSED(ibv_reg_mr(a.pd, page, PAGE, all_access()), EFAULT);
	EQUAL(ibv_destroy_qp(open_endpoint((struct options){ .beside = &a }).qp), 0);
	has_finished = true;
}

static void *use_it(void *unused)
{
	use_the_card();
	return unused;
}

static void *use_it_while_cancelled(void *unused)
{
	pthread_cancel(pthread_self());
	use_the_card();
	pthread_testcancel();
	return unused;
}

SCENARIO(a_pending_cancellation_waits_for_the_program)
{
	open_pair(&a, &b, (struct options){ 0 });
	CHECK(on_thread(use_it_while_cancelled, 1 << 20) == PTHREAD_CANCELED);
	CHECK(has_finished);
}

static void finish(void *unused)
{
	has_finished = !unused;
}

static void *open_while_cancelled(void *path)
{
	pthread_cleanup_push(finish, NULL);
	pthread_cancel(pthread_self());
	open(getenv("OPENED"), O_RDONLY);
	pthread_cleanup_pop(0);
	return path;
}

SCENARIO(a_thread_is_cancelled_through_the_shims_frames)
{
	const char *paths[] = { "/dev/null", "/sys/class/infiniband_verbs/abi_version" };
	for (int i = 0; i < 2; i++) {
		has_finished = false;
		setenv("OPENED", paths[i], 1);
		CHECK(on_thread(open_while_cancelled, 1 << 20) == PTHREAD_CANCELED);
		CHECK(has_finished);
	}
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
}

SCENARIO(a_thread_may_block_every_signal)
{
	sigset_t all, mask;
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	sigfillset(&all);
	EQUAL(pthread_sigmask(SIG_SETMASK, &all, NULL), 0);
	use_the_card();
	EQUAL(pthread_sigmask(SIG_SETMASK, NULL, &mask), 0);
	CHECK(sigismember(&mask, SIGSEGV) && sigismember(&mask, SIGBUS));
}

SCENARIO(a_thread_may_have_a_small_stack)
{
	open_pair(&a, &b, (struct options){ 0 });
	on_thread(use_it, SMALL_STACK);
	CHECK(has_finished);
}

SCENARIO(a_coroutine_may_have_a_small_stack)
{
	static ucontext_t caller, coroutine;
	char *stack = map_pages(PAGE + SMALL_STACK, PROT_READ | PROT_WRITE);
	EQUAL(mprotect(stack, PAGE, PROT_NONE), 0);
	open_pair(&a, &b, (struct options){ 0 });
	EQUAL(getcontext(&coroutine), 0);
	coroutine.uc_stack = (stack_t){ .ss_sp = stack + PAGE, .ss_size = SMALL_STACK };
	coroutine.uc_link = &caller;
	makecontext(&coroutine, use_the_card, 0);
	EQUAL(swapcontext(&caller, &coroutine), 0);
	CHECK(has_finished);
}

static void *outlive_main(void *main_thread)
{
	EQUAL(pthread_join((pthread_t)main_thread, NULL), 0);
	/* The background thread has several looks at the process meanwhile, and must leave it alone. */
	sleep(1);
	use_the_card();
	return NULL;
}

static void check_finished(void)
{
	CHECK(has_finished);
	puts("the exit handlers ran");
}

SCENARIO(the_process_ends_with_its_last_thread)
{
	pthread_t thread;
	open_pair(&a, &b, (struct options){ 0 });
	atexit(check_finished);
	EQUAL(pthread_create(&thread, NULL, outlive_main, (void *)pthread_self()), 0);
	pthread_exit(NULL);
}

/* The real policy needs a privilege, so these two stand in for the scheduler's interface. */
static __thread bool is_real_time;
static __thread int yields;

int sched_getscheduler(pid_t pid)
{
	return is_real_time ? SCHED_FIFO : syscall(SYS_sched_getscheduler, pid);
}

int sched_yield(void)
{
	yields++;
	return syscall(SYS_sched_yield);
}

static int yields_in_empty_polls(void)
{
	yields = 0;
	for (int i = 0; i < 2000; i++)
		EQUAL(ibv_poll_cq(a.send_cq, 1, &(struct ibv_wc){ 0 }), 0);
	return yields;
}

static bool another_thread_has(const cpu_set_t *cores)
{
	bool found = false;
	DIR *threads = opendir("/proc/self/task");
	for (struct dirent *entry; (entry = readdir(threads));) {
		cpu_set_t its;
		pid_t thread = atoi(entry->d_name);
		found |= thread && thread != gettid() && !sched_getaffinity(thread, sizeof(its), &its) && CPU_EQUAL(&its, cores);
	}
	closedir(threads);
	return found;
}

SCENARIO(a_pinned_real_time_poller_leaves_the_card_a_core)
{
	cpu_set_t all, one;
	struct rusage before, after;
	EQUAL(sched_getaffinity(0, sizeof(all), &all), 0);
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	EQUAL(sched_setaffinity(0, sizeof(one), &one), 0);
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	while (!another_thread_has(&all))
		usleep(1000);

	CHECK(yields_in_empty_polls() > 0);
	is_real_time = true;
	getrusage(RUSAGE_THREAD, &before);
	EQUAL(yields_in_empty_polls(), 0);
	getrusage(RUSAGE_THREAD, &after);
	CHECK(after.ru_nvcsw > before.ru_nvcsw);
}

static pthread_spinlock_t worker_lock;

/* UCX polls like this. */
static void *poll_under_the_lock(void *cq)
{
	for (;;) {
		pthread_spin_lock(&worker_lock);
		ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 });
		pthread_spin_unlock(&worker_lock);
		for (volatile int work = 0; work < 100; work++)
			;
	}
	return NULL;
}

SCENARIO(a_thread_gets_the_spin_lock_of_a_poller_on_its_core)
{
	cpu_set_t one = { 0 };
	CPU_SET(sched_getcpu(), &one);
	EQUAL(sched_setaffinity(0, sizeof(one), &one) || pthread_spin_init(&worker_lock, 0), 0);
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	EQUAL(pthread_create(&(pthread_t){ 0 }, NULL, poll_under_the_lock, a.receive_cq), 0);
	for (int round = 0; round < 20; round++) {
		usleep(5000);
		pthread_spin_lock(&worker_lock);
		pthread_spin_unlock(&worker_lock);
	}
}

static sigjmp_buf way_out;

static void jump(int signal)
{
	siglongjmp(way_out, signal);
}

/* A rule stalls the registration. */
SCENARIO(a_handler_jumps_out_of_a_verb)
{
	open_pair(&a, &b, (struct options){ 0 });
	check_delivery(&a, &b);
	signal(SIGALRM, jump);
	if (!sigsetjmp(way_out, 1)) {
		alarm(1);
		ibv_reg_mr(a.pd, a.buffer, PAGE, all_access());
		CHECK(false);
	}
	EQUAL(ibv_poll_cq(a.send_cq, 1, &(struct ibv_wc){ 0 }), 0);
}

static volatile bool is_posting;

static void *post_a_list(void *unused)
{
	struct ibv_sge buffer = span(&a, 0, 8);
	struct ibv_send_wr *bad, request = { .wr_id = 2, .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED, .wr.ud = { a.ah, a.peer.qp, QKEY } };
	is_posting = true;
	EQUAL(ibv_post_send(a.qp, &request, &bad), 0);
	return unused;
}

SCENARIO(a_thread_posts_while_another_has_a_batch_open)
{
	pthread_t thread;
	open_pair(&a, &b, (struct options){ 0 });
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	for (int id = 1; id <= 2; id++)
		post_receive(&b, id, span(&b, 8 * id, 8));
	ibv_wr_start(qp);
	qp->wr_id = 1;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, 8);
	ibv_wr_set_ud_addr(qp, a.ah, a.peer.qp, QKEY);
	EQUAL(pthread_create(&thread, NULL, post_a_list, NULL), 0);
	do
		usleep(100000);
	while (!is_posting);
	EQUAL(ibv_wr_complete(qp), 0);
	EQUAL(pthread_join(thread, NULL), 0);
	for (int count = 0; count < 2; count++)
		EQUAL(next_completion(a.send_cq).status || next_completion(b.receive_cq).status, 0);
}
