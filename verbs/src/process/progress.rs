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

use softefa_device_model::card::Scan;
use softefa_fabric::ring::{WakeOn, WakerHandle};
use softefa_os::scheduling::ask_for_quick_wakeups;
use softefa_os::thread::RawThread;
use softefa_os::trycopy::{is_under_valgrind, keep_thread_out_of_leak_reports};

use super::ProcessState;
use crate::Error;
use crate::engine::Engine;
use crate::engine::channel::USES_EVENTS;
use crate::error::Step;

/// While callers are active, or requests are outstanding.
const LONG_SLEEP: Duration = Duration::from_millis(1);
/// No doorbell goes unnoticed for much longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
/// A sleep is this part of the time for which nothing has happened.
const IDLE_SHARE: u32 = 4;
/// How long the background thread stays awake for a program that sleeps until an event.
const LINGER: Duration = Duration::from_micros(100);
const DEPTHS_INTERVAL: Duration = Duration::from_millis(200);
/// Empty polls after which a caller suspects that its peer is not running.
const POLLS_BEFORE_STALL: u32 = 400;
/// Empty polls between two yields, from then on.
const YIELD_INTERVAL: u32 = 16;
const CROWDED_YIELD_INTERVAL: u32 = 4;
/// A yield that takes longer has let another program run.
const REAL_YIELD: Duration = Duration::from_micros(3);

/// A caller has stepped since the background thread last looked.
static CALLED: AtomicBool = AtomicBool::new(false);
/// The program may be asleep until a completion event, whatever it did a moment ago.
static AWAITS_EVENT: AtomicBool = AtomicBool::new(false);

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
    /// Grows while yields find other work on this core. Spinning would then only hold that up.
    static CROWDING: Cell<u8> = const { Cell::new(0) };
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

/// The caller has rung a doorbell.
pub fn after_post() {
    // Without answers, a program that only posts would fill the ring.
    as_caller(|engine| {
        (engine.send(Scan::Active) || engine.send(Scan::All))
            | (engine.port.is_congested() && engine.receive())
    });
}

/// The caller may have rung one.
pub fn after_poll() {
    as_caller(|engine| engine.send(Scan::Active));
}

/// The caller is about to look for completions. If it reports the CQ's arms through [`arm`], it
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
    engine.release_held();
    if noting_arms(engine, |engine| engine.send(Scan::Active) | engine.receive()) {
        return EMPTY_POLLS.set(0);
    }
    let (empty_polls, is_crowded) = (EMPTY_POLLS.get().wrapping_add(1), CROWDING.get() >= 4);
    EMPTY_POLLS.set(empty_polls);
    if empty_polls.is_multiple_of(POLLS_BEFORE_STALL) {
        engine.port.kick_unacked_peers();
    }
    drop(state);
    let (patience, interval) =
        if is_crowded { (0, CROWDED_YIELD_INTERVAL) } else { (POLLS_BEFORE_STALL, YIELD_INTERVAL) };
    if empty_polls >= patience && empty_polls.is_multiple_of(interval) {
        give_way();
    }
}

#[cold]
fn give_way() {
    let (started, crowding) = (Instant::now(), CROWDING.get());
    thread::yield_now();
    CROWDING.set(if started.elapsed() > REAL_YIELD {
        (crowding + 2).min(32)
    } else {
        crowding.saturating_sub(1)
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

/// The caller is about to wait inside a library, where it cannot step.
pub fn before_wait() {
    if let Ok(mut state) = ProcessState::lock()
        && let Some(engine) = state.engine()
    {
        engine.release_held();
        step(engine);
        CALLED.store(false, Relaxed);
        engine.port.waker().wake();
    }
}

pub(crate) struct Background {
    thread: RawThread,
    waker: WakerHandle,
    stopping: Arc<AtomicBool>,
}

impl Background {
    pub fn start(waker: WakerHandle) -> Result<Self, Error> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (its_waker, its_stopping) = (waker.clone(), stopping.clone());
        let thread = RawThread::spawn(c"softefa", move || run(&its_waker, &its_stopping));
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
    let (mut rung, mut last_progress, mut depths_published) = (false, Instant::now(), Instant::now());
    while !stopping.load(Relaxed) {
        if depths_published.elapsed() >= DEPTHS_INTERVAL {
            with_engine(|engine| {
                engine.publish_depths();
                engine.port.watch_hub();
            });
            depths_published = Instant::now();
        }
        let callers_are_active = CALLED.swap(false, Relaxed);
        if callers_are_active {
            last_progress = Instant::now();
            waker.prepare_to_wait(WakeOn::Stall);
            if !AWAITS_EVENT.load(Relaxed) {
                rung.then(|| with_engine(step));
                rung = waker.wait(WakeOn::Stall, LONG_SLEEP);
                continue;
            }
        }
        // The program is not using its core, and a wake-up would cost more than the wait.
        while AWAITS_EVENT.load(Relaxed) && last_progress.elapsed() < LINGER {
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
        rung = waker.wait(WakeOn::Any, (last_progress.elapsed() / IDLE_SHARE).clamp(SHORTEST_SLEEP, longest));
    }
}

/// `None` once the last device has been closed.
fn with_engine<T>(act: impl FnOnce(&mut Engine) -> T) -> Option<T> {
    ProcessState::lock().ok()?.engine().map(act)
}
