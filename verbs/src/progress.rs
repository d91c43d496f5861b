//! Who steps the engine.
//!
//! The background thread is the guarantee: with it alone, everything works. Threads that post and
//! poll are the speed: two spinning ranks leave no core for anyone else, so they do the work
//! themselves, and the background thread keeps out of their way.

#![allow(unsafe_code, reason = "sets the background thread's signal mask")]

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use softefa_fabric::{BellHandle, Sleep, ask_for_quick_wakeups};

use crate::Error;
use crate::engine::Engine;
use crate::error::Step;
use crate::kernel::Kernel;
use crate::memory::{is_under_valgrind, keep_thread_out_of_leak_reports};

/// No doorbell goes unnoticed for much longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
const DEPTHS_INTERVAL: Duration = Duration::from_millis(200);
/// Empty steps after which the background thread stops expecting more work.
const LINGER: u32 = 64;
/// Empty polls after which a caller suspects that its peer is not running.
const PATIENCE: u32 = 200;
/// Empty polls between two yields, from then on.
const YIELD_INTERVAL: u32 = 16;

/// A caller has stepped since the background thread last looked.
static CALLED: AtomicBool = AtomicBool::new(false);
/// The program may be asleep until a completion event, whatever it did a moment ago.
static AWAITS_EVENT: AtomicBool = AtomicBool::new(false);

/// The program has made a completion channel.
pub(crate) static USES_EVENTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

fn step(engine: &mut Engine) -> bool {
    let progressed = engine.step();
    if progressed {
        note_arms(engine);
    }
    progressed
}

/// For a caller that now waits for its requests.
fn hasten(engine: &mut Engine) -> bool {
    engine.release_held();
    step(engine)
}

fn note_arms(engine: &Engine) {
    let armed = engine.has_armed_cq();
    AWAITS_EVENT.store(armed, Relaxed);
    if armed {
        engine.port.bell().lighten();
    }
}

/// The caller has rung a doorbell, or may have.
pub fn after_post() {
    if let Ok(mut kernel) = Kernel::lock()
        && let Some(engine) = kernel.engine()
    {
        CALLED.store(true, Relaxed);
        if step(engine) {
            EMPTY_POLLS.set(0);
        }
    }
}

/// The caller is about to look for completions. If it reports the CQ's arms through [`arm`], it
/// passes the CQ's cookie.
pub fn before_poll(cookie: Option<u64>) {
    // Were the CQ not marked before its poll, the poll's doorbell would be taken for an arm.
    let kernel =
        if cookie.is_some() && USES_EVENTS.load(Relaxed) { Kernel::lock().ok() } else { Kernel::try_lock() };
    let Some(mut kernel) = kernel else { return thread::yield_now() };
    let Some(engine) = kernel.engine() else { return };
    if let Some((card, _, cq)) = cookie.and_then(|cookie| engine.find_cq(cookie)) {
        card.trap_cq_arms(cq);
    }
    CALLED.store(true, Relaxed);
    let empty_polls = if hasten(engine) { 0 } else { EMPTY_POLLS.get().wrapping_add(1) };
    EMPTY_POLLS.set(empty_polls);
    if empty_polls > 0 && empty_polls.is_multiple_of(PATIENCE) {
        engine.port.rouse_debtors();
    }
    drop(kernel);
    if empty_polls >= PATIENCE && empty_polls.is_multiple_of(YIELD_INTERVAL) {
        thread::yield_now();
    }
}

/// Runs `ring`, which arms a CQ and says whether it did, so that no poll can cover the arm unseen.
pub fn arm(cookie: u64, ring: impl FnOnce() -> bool) {
    let mut kernel = Kernel::lock();
    let rung = ring();
    let Some(engine) = kernel.as_mut().ok().and_then(|kernel| kernel.engine()) else { return };
    if rung && let Some((card, host, cq)) = engine.find_cq(cookie) {
        card.trap_cq_arms(cq);
        card.cq_armed(&host, cq);
        note_arms(engine);
        hasten(engine);
    }
}

/// The caller is about to wait inside a library, where it cannot step.
pub fn before_wait() {
    if let Ok(mut kernel) = Kernel::lock()
        && let Some(engine) = kernel.engine()
    {
        hasten(engine);
        CALLED.store(false, Relaxed);
        engine.port.bell().wake();
    }
}

pub(crate) struct Background {
    thread: JoinHandle<()>,
    bell: BellHandle,
    stopping: Arc<AtomicBool>,
}

impl Background {
    pub fn start(bell: BellHandle) -> Result<Self, Error> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (its_bell, its_stopping) = (bell.clone(), stopping.clone());
        let builder = thread::Builder::new().name("softefa".into());
        let thread = with_signals_blocked(|| builder.spawn(move || run(&its_bell, &its_stopping)));
        Ok(Self { thread: thread.step("start the background thread")?, bell, stopping })
    }

    pub fn stop(self) {
        self.stopping.store(true, Relaxed);
        self.bell.wake();
        let _ = self.thread.join();
    }
}

fn run(bell: &BellHandle, stopping: &AtomicBool) {
    keep_thread_out_of_leak_reports();
    // Valgrind would complain of a system call that it does not know.
    if !is_under_valgrind() {
        ask_for_quick_wakeups();
    }
    let with_engine = |act: fn(&mut Engine) -> bool| {
        Kernel::lock().is_ok_and(|mut kernel| kernel.engine().is_some_and(act))
    };
    let (mut rung, mut light_sleep) = (false, SHORTEST_SLEEP);
    let mut depths_published = Instant::now();
    while !stopping.load(Relaxed) {
        if depths_published.elapsed() >= DEPTHS_INTERVAL {
            with_engine(|engine| {
                engine.publish_depths();
                true
            });
            depths_published = Instant::now();
        }
        let callers_are_active = CALLED.swap(false, Relaxed);
        let mut steps_left = u32::from(rung || !callers_are_active);
        while steps_left > 0 {
            steps_left -= 1;
            if with_engine(step) {
                light_sleep = SHORTEST_SLEEP;
                steps_left = if CALLED.load(Relaxed) { 0 } else { LINGER };
            }
        }
        if callers_are_active {
            bell.announce(Sleep::Deep);
            if !AWAITS_EVENT.load(Relaxed) {
                rung = bell.wait(Sleep::Deep, LONGEST_SLEEP);
                continue;
            }
        }
        bell.announce(Sleep::Light);
        let work_slipped_in = with_engine(|engine| {
            engine.port.rouse_debtors();
            step(engine)
        });
        rung = bell.wait(Sleep::Light, if work_slipped_in { Duration::ZERO } else { light_sleep })
            || work_slipped_in;
        light_sleep = (light_sleep * 2).min(LONGEST_SLEEP);
    }
}

/// The program's signals must go to its own threads. Faults stay open, or a DMA's would be fatal.
pub(crate) fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGSEGV);
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let spawned = spawn();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned
}
