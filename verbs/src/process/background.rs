//! The thread that steps the engines whenever the program's own threads do not.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use softefa_fabric::ring::{WakeOn, WakerHandle};
use softefa_fabric::telemetry::waits::SAMPLE_INTERVAL;
use softefa_fabric::topology::MAX_PORTS;
use softefa_os::scheduling::{ask_for_quick_wakeups, use_cores_of_parent};
use softefa_os::thread::RawThread;
use softefa_os::valgrind::{is_under_valgrind, keep_thread_out_of_leak_reports};

use super::attendance::{self, awaits_event};
use super::{cpu_access, with_any_engine};
use crate::Error;
use crate::engine::waits::{WaitSampler, account_for_polls};
use crate::engine::{EngineId, calls, table};
use crate::error::Step;

/// The thread looks this often whether the program still steps its engines.
const SLEEP_BESIDE_CALLERS: Duration = Duration::from_millis(1);
/// No doorbell goes unnoticed for much longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
/// While doorbells must be sampled, a sleep lasts for the time since the last progress, divided by this.
const IDLE_DIVISOR: u32 = 4;
/// Doorbells are sampled for this long after one has come without a hook.
const SAMPLING_TIME: Duration = Duration::from_secs(1);
/// The thread stays awake this long for a program that sleeps until an event.
const LINGER: Duration = Duration::from_micros(100);

pub(super) struct Background {
    thread: RawThread,
    waker: WakerHandle,
    stopping: Arc<AtomicBool>,
}

impl Background {
    pub fn start(waker: WakerHandle, sampler: WaitSampler) -> Result<Self, Error> {
        let stopping = Arc::new(AtomicBool::new(false));
        let thread = RawThread::spawn(c"softefa", {
            let (waker, stopping) = (waker.clone(), stopping.clone());
            move || Worker::new(waker, sampler).run(&stopping)
        });
        Ok(Self { thread: thread.step("start the background thread")?, waker, stopping })
    }

    pub fn stop(self) {
        self.stopping.store(true, Relaxed);
        self.waker.wake();
        self.thread.join();
    }
}

struct Worker {
    waker: WakerHandle,
    sampler: WaitSampler,
    sampled_at: Instant,
    progressed_at: Instant,
    samples_doorbells_until: Instant,
    /// Says for each engine whether the program has stepped it since the last look.
    was_called: [bool; MAX_PORTS],
    was_woken: bool,
    crowding: u32,
}

/// What stepping the engines has found.
struct Round {
    progressed: bool,
    /// The first timer falls due after this long.
    until_due: Duration,
}

impl Worker {
    fn new(waker: WakerHandle, sampler: WaitSampler) -> Self {
        let now = Instant::now();
        Self {
            waker,
            sampler,
            sampled_at: now,
            progressed_at: now,
            samples_doorbells_until: now,
            was_called: [false; _],
            was_woken: false,
            crowding: 1,
        }
    }

    fn run(mut self, stopping: &AtomicBool) {
        keep_thread_out_of_leak_reports();
        use_cores_of_parent();
        // Valgrind would complain of a system call that it does not know.
        if !is_under_valgrind() {
            ask_for_quick_wakeups();
        }
        while !stopping.load(Relaxed) {
            record_cpu_access();
            self.sample_if_due();
            if self.look_for_callers() {
                self.progressed_at = Instant::now();
                self.waker.prepare_to_wait(WakeOn::Stall);
                if !table::in_use().any(awaits_event) {
                    let timeout = self.step().until_due.min(SLEEP_BESIDE_CALLERS * self.crowding);
                    self.was_woken = self.waker.wait(WakeOn::Stall, timeout);
                    continue;
                }
            }
            self.linger();
            self.waker.prepare_to_wait(WakeOn::Any);
            // Peers count on a thread in this kind of sleep to have seen all that they sent.
            self.was_woken = true;
            let Round { progressed, until_due } = self.step();
            if !progressed && !stopping.load(Relaxed) {
                self.was_woken = self.waker.wait(WakeOn::Any, until_due.min(self.longest_sleep()));
            }
        }
    }

    fn sample_if_due(&mut self) {
        if self.sampled_at.elapsed() >= SAMPLE_INTERVAL {
            RawThread::exit_if_only_ours_are_left();
            self.sampler.publish();
            for id in EngineId::all() {
                table::with(id, |engine| {
                    self.crowding = engine.port.crowding();
                    engine.look_for_missed_hooks();
                    engine.port.watch_hub(engine.has_unsent());
                });
            }
            self.sampled_at = Instant::now();
        }
    }

    /// Says whether the program has stepped any engine since the last look.
    fn look_for_callers(&mut self) -> bool {
        let were_any = self.was_called.contains(&true);
        EngineId::all().for_each(|id| self.was_called[id.index()] = attendance::take_calls(id));
        let are_any = self.was_called.contains(&true);
        if were_any && !are_any {
            account_for_polls();
        }
        are_any
    }

    /// A program that waits for an event is not using its core, and a wake-up would cost more than the wait.
    fn linger(&mut self) {
        while table::in_use().any(awaits_event) && self.progressed_at.elapsed() < LINGER {
            record_cpu_access();
            self.step();
            thread::yield_now();
        }
    }

    /// Steps the engines that the program is not seeing to, or all of them after a peer's wake-up.
    fn step(&mut self) -> Round {
        let mut round = Round { progressed: false, until_due: Duration::MAX };
        let mut expects_doorbells = attendance::take_hand_over() || calls::has_waiters();
        for id in
            table::in_use().filter(|&id| self.was_woken || !self.was_called[id.index()] || awaits_event(id))
        {
            table::with(id, |engine| {
                let started = engine.requests_started();
                engine.port.rouse_unacked_peers();
                round.progressed |= attendance::step(engine);
                expects_doorbells |= engine.requests_started() != started || engine.lacks_hooks();
                round.until_due =
                    engine.prepare_to_sleep().map_or(round.until_due, |it| it.min(round.until_due));
            });
        }
        if round.progressed {
            self.progressed_at = Instant::now();
        }
        if expects_doorbells {
            self.samples_doorbells_until = Instant::now() + SAMPLING_TIME;
        }
        Round { until_due: round.until_due.max(SHORTEST_SLEEP), ..round }
    }

    /// Packets wake the thread and doorbells do not, so only doorbells without hooks need short sleeps.
    fn longest_sleep(&self) -> Duration {
        if Instant::now() < self.samples_doorbells_until {
            (self.progressed_at.elapsed() / IDLE_DIVISOR).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)
        } else {
            LONGEST_SLEEP * self.crowding
        }
    }
}

/// A signal handler may be waiting for this. It need not wake the thread, which never sleeps for long.
fn record_cpu_access() {
    if cpu_access::is_pending() {
        with_any_engine(|engine| cpu_access::record(&engine.platform.diagnostics));
    }
}
