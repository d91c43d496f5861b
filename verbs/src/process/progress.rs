//! Who steps the engine.
//!
//! The background thread is the guarantee: with it alone, everything works. Threads that post and
//! poll are the speed: two spinning ranks leave no core for anyone else, so they do the work
//! themselves, and the background thread keeps out of their way.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use softefa_device_model::abi::QpNumber;
use softefa_device_model::card::Scan;
use softefa_fabric::ring::{WakeOn, WakerHandle};
use softefa_fabric::telemetry::waits::SAMPLE_INTERVAL;
use softefa_os::scheduling::ask_for_quick_wakeups;
use softefa_os::thread::RawThread;
use softefa_os::trycopy::{is_under_valgrind, keep_thread_out_of_leak_reports};

use super::{ProcessState, cpu_access, with_engine};
use crate::Error;
use crate::engine::Engine;
use crate::engine::channel::USES_EVENTS;

use crate::error::Step;

/// The background thread sleeps no longer than this while callers are active or requests are outstanding.
const LONG_SLEEP: Duration = Duration::from_millis(1);
/// No doorbell goes unnoticed for much longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
/// A sleep lasts for the time since the last progress, divided by this.
const IDLE_DIVISOR: u32 = 4;
/// The background thread stays awake this long for a program that sleeps until an event.
const LINGER: Duration = Duration::from_micros(100);

/// After this many empty polls, a caller suspects that its peer is not running.
const POLLS_BEFORE_STALL: u32 = 400;
/// From then on, it yields once in this many empty polls.
const YIELD_INTERVAL: u32 = 16;
const CONTENDED_YIELD_INTERVAL: u32 = 4;
/// A core counts as contended from this value of `CONTENTION` on.
const CONTENDED: u8 = 4;
const MAX_CONTENTION: u8 = 32;
/// A yield that takes longer has let another program run.
const REAL_YIELD: Duration = Duration::from_micros(3);

/// A caller has stepped since the background thread last looked.
static CALLED: AtomicBool = AtomicBool::new(false);
/// The program may be asleep until a completion event, whatever it did a moment ago.
static AWAITS_EVENT: AtomicBool = AtomicBool::new(false);

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
    /// Grows while yields find other work on this core. Spinning would then only hold that up.
    static CONTENTION: Cell<u8> = const { Cell::new(0) };
}

fn noting_arms(engine: &mut Engine, work: impl FnOnce(&mut Engine) -> bool) -> bool {
    let progressed = work(engine);
    if progressed {
        note_arms(engine);
    }
    progressed
}

fn step(engine: &mut Engine) -> bool {
    noting_arms(engine, Engine::step)
}

fn note_arms(engine: &Engine) {
    let armed = engine.has_armed_cq();
    AWAITS_EVENT.store(armed, Relaxed);
    if armed {
        engine.port.waker().wake_on_any();
    }
}

fn as_caller(work: impl FnOnce(&mut Engine) -> bool) {
    if let Ok(mut state) = ProcessState::lock()
        && let Some(engine) = state.engine()
    {
        CALLED.store(true, Relaxed);
        if noting_arms(engine, work) {
            EMPTY_POLLS.set(0);
        }
    }
}

fn step_after_post(engine: &mut Engine) -> bool {
    let mut progressed = engine.send(Scan::Active);
    if !progressed || engine.platform.diagnostics.post.awaits_fetch() {
        progressed |= engine.send(Scan::All);
    }
    engine.platform.diagnostics.post.end();
    // A program that only posts would fill the ring, unless it took in ACKs too.
    progressed | (engine.port.is_congested() && engine.receive())
}

/// Steps the engine after the caller has rung a doorbell.
pub fn after_post() {
    as_caller(step_after_post);
}

/// Works like [`after_post`], for a caller that has posted just these requests to `qp`.
pub fn after_post_list(qp: u16, wr_ids: impl Iterator<Item = u64>) {
    as_caller(|engine| {
        engine.platform.diagnostics.post.begin_list(QpNumber(qp), wr_ids);
        step_after_post(engine)
    });
}

/// Runs `ring`, which posts a batch that ends with `last_wr_id` to `qp`, and steps the engine. It runs under
/// the lock, so that no other thread fetches the batch without the id.
pub fn post_batch(qp: u16, last_wr_id: u64, ring: impl FnOnce()) {
    let mut ring = Some(ring);
    let mut ring_once = || ring.take().map(|ring| ring());
    as_caller(|engine| {
        ring_once();
        engine.platform.diagnostics.post.begin_batch(QpNumber(qp), last_wr_id);
        step_after_post(engine)
    });
    ring_once();
}

/// Steps the engine after a poll, which may have rung a doorbell.
pub fn after_poll() {
    as_caller(|engine| engine.send(Scan::Active));
}

/// Steps the engine before the caller looks for completions. A caller that arms the CQ through [`arm`]
/// passes the CQ's cookie.
pub fn before_poll(cookie: Option<u64>) {
    // Were the CQ not marked before its poll, the poll's doorbell would be taken for an arm.
    let state = if cookie.is_some() && USES_EVENTS.load(Relaxed) {
        ProcessState::lock().ok()
    } else {
        ProcessState::try_lock()
    };
    let Some(mut state) = state else { return thread::yield_now() };
    let Some(engine) = state.engine() else { return };
    if let Some((card, _, cq)) = cookie.and_then(|cookie| engine.find_cq(cookie)) {
        card.trap_cq_arms(cq);
    }
    CALLED.store(true, Relaxed);
    engine.waits.before_poll();
    engine.release_held();
    if noting_arms(engine, |engine| engine.send(Scan::Active) | engine.receive()) {
        return EMPTY_POLLS.set(0);
    }
    let empty_polls = EMPTY_POLLS.get().wrapping_add(1);
    EMPTY_POLLS.set(empty_polls);
    if empty_polls.is_multiple_of(POLLS_BEFORE_STALL) {
        engine.port.kick_unacked_peers();
    }
    drop(state);
    let should_yield = if CONTENTION.get() >= CONTENDED {
        empty_polls.is_multiple_of(CONTENDED_YIELD_INTERVAL)
    } else {
        empty_polls >= POLLS_BEFORE_STALL && empty_polls.is_multiple_of(YIELD_INTERVAL)
    };
    if should_yield {
        yield_core();
    }
}

#[cold]
fn yield_core() {
    let started = Instant::now();
    let contention = CONTENTION.get();
    thread::yield_now();
    CONTENTION.set(if started.elapsed() > REAL_YIELD {
        (contention + 2).min(MAX_CONTENTION)
    } else {
        contention.saturating_sub(1)
    });
}

/// Runs `ring`, which arms a CQ and says whether it did, so that no poll can cover the arm unseen.
pub fn arm(cookie: u64, ring: impl FnOnce() -> bool) {
    let mut state = ProcessState::lock();
    let rung = ring();
    let Some(engine) = state.as_mut().ok().and_then(|state| state.engine()) else { return };
    if rung && let Some((card, platform, cq)) = engine.find_cq(cookie) {
        card.trap_cq_arms(cq);
        card.cq_armed(&platform, cq);
        note_arms(engine);
        engine.release_held();
        step(engine);
    }
}

/// Hands over to the background thread, because the caller is about to wait inside a library.
pub fn before_wait() {
    with_engine(|engine| {
        engine.waits.before_poll();
        engine.release_held();
        step(engine);
        CALLED.store(false, Relaxed);
        engine.port.waker().wake();
    });
}

pub(crate) struct Background {
    thread: RawThread,
    waker: WakerHandle,
    stopping: Arc<AtomicBool>,
}

impl Background {
    pub fn start(waker: WakerHandle) -> Result<Self, Error> {
        let stopping = Arc::new(AtomicBool::new(false));
        let thread = RawThread::spawn(c"softefa", {
            let waker = waker.clone();
            let stopping = stopping.clone();
            move || run(&waker, &stopping)
        });
        Ok(Self { thread: thread.step("start the background thread")?, waker, stopping })
    }

    pub fn stop(self) {
        self.stopping.store(true, Relaxed);
        self.waker.wake();
        self.thread.join();
    }
}

fn run(waker: &WakerHandle, stopping: &AtomicBool) {
    keep_thread_out_of_leak_reports();
    // Valgrind would complain of a system call that it does not know.
    if !is_under_valgrind() {
        ask_for_quick_wakeups();
    }
    let mut was_woken = false;
    let mut last_progress = Instant::now();
    let mut sampled_at = Instant::now();
    let mut callers_were_active = false;
    while !stopping.load(Relaxed) {
        record_cpu_access();
        if sampled_at.elapsed() >= SAMPLE_INTERVAL {
            with_engine(|engine| {
                engine.publish_waits(None);
                engine.port.watch_hub();
            });
            sampled_at = Instant::now();
        }
        let callers_are_active = CALLED.swap(false, Relaxed);
        if std::mem::replace(&mut callers_were_active, callers_are_active) && !callers_are_active {
            with_engine(Engine::account_for_polls);
        }
        if callers_are_active {
            last_progress = Instant::now();
            waker.prepare_to_wait(WakeOn::Stall);
            if !AWAITS_EVENT.load(Relaxed) {
                if was_woken {
                    with_engine(step);
                }
                was_woken = waker.wait(WakeOn::Stall, LONG_SLEEP);
                continue;
            }
        }
        // The program is not using its core, and a wake-up would cost more than the wait.
        while AWAITS_EVENT.load(Relaxed) && last_progress.elapsed() < LINGER {
            record_cpu_access();
            if with_engine(step) == Some(true) {
                last_progress = Instant::now();
            }
            thread::yield_now();
        }
        waker.prepare_to_wait(WakeOn::Any);
        let Some((progressed, has_requests)) = with_engine(|engine| {
            engine.port.kick_unacked_peers();
            (step(engine), engine.has_requests())
        }) else {
            return;
        };
        if progressed {
            last_progress = Instant::now();
            continue;
        }
        let longest = if has_requests { LONG_SLEEP } else { LONGEST_SLEEP };
        was_woken =
            waker.wait(WakeOn::Any, (last_progress.elapsed() / IDLE_DIVISOR).clamp(SHORTEST_SLEEP, longest));
    }
}

/// A signal handler may be waiting for this. It need not wake the thread, which never sleeps for long.
fn record_cpu_access() {
    if cpu_access::is_pending() {
        with_engine(|engine| cpu_access::record(&engine.platform.diagnostics));
    }
}
