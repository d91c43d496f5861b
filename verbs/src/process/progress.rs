//! What the hooks do around the program's posts and polls.
//!
//! The background thread is the guarantee: with it alone, everything works. Threads that post and
//! poll are the speed: two spinning ranks leave no core for anyone else, so they do the work
//! themselves, and the background thread keeps out of their way.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softefa_device_model::abi::QpNumber;
use softefa_device_model::card::Scan;
use softefa_fabric::topology::MAX_PORTS;
use softefa_os::clock::process_cpu_time;
use softefa_os::scheduling::give_way;

use super::attendance::{self, Caller, note_arms, note_call};
use crate::engine::channel::USES_EVENTS;
use crate::engine::table::{self, Inside};
use crate::engine::{Engine, EngineId};

/// After this many empty polls, a caller suspects that its peer is not running.
const POLLS_BEFORE_STALL: u32 = 400;
/// From then on, it yields once in this many empty polls.
const YIELD_INTERVAL: u32 = 16;
const CONTENDED_YIELD_INTERVAL: u32 = 4;
/// A core counts as contended from this value of [`Poller::contention`] on.
const CONTENDED: u8 = 4;
const MAX_CONTENTION: u8 = 32;
/// A yield that takes longer has let another program run.
const REAL_YIELD: Duration = Duration::from_micros(3);
/// A yield that takes longer has let a thread run that does not yield itself.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// After so many slow yields with no progress, a caller looks whether its own process is taking the time.
const SLOW_YIELDS_BEFORE_SUSPICION: u8 = 3;
/// This is longer than a time slice.
const PAUSE_IN_YIELDING: Duration = Duration::from_millis(10);
const PAUSE_FOR_HUB: Duration = Duration::from_millis(1);
/// One empty poll in this many also steps another engine.
const HELP_INTERVAL: u32 = 2;

/// What is kept of a thread that polls.
struct Poller {
    empty_polls: Cell<u32>,
    /// Grows while yields find other work on this core. Spinning would then only hold that up.
    contention: Cell<u8>,
    helped: Cell<usize>,
    slow_yields: Cell<u8>,
    yields_again_at: Cell<Option<Instant>>,
}

thread_local! {
    static POLLER: Poller = const {
        Poller {
            empty_polls: Cell::new(0),
            contention: Cell::new(0),
            helped: Cell::new(0),
            slow_yields: Cell::new(0),
            yields_again_at: Cell::new(None),
        }
    };
}

impl Poller {
    #[inline]
    fn caller(&self) -> Caller {
        Caller(std::ptr::from_ref(self).addr())
    }

    #[inline]
    fn note_progress(&self, engine: &Engine) {
        self.empty_polls.set(0);
        self.slow_yields.set(0);
        note_arms(engine);
    }

    /// Steps the engines that no other thread is polling, because this one may be waiting for them. It takes
    /// one in its turn, or under `--check` all, since they hold requests back until a poll.
    #[inline(never)]
    fn help(&self, own: EngineId, is_checked: bool, inside: &Inside) {
        let others = table::in_use().filter(|&id| id != own && attendance::is_left_to(id, self.caller()));
        let next = others.clone().find(|id| id.index() > self.helped.get()).or(others.clone().next());
        for id in others.filter(|&id| is_checked || Some(id) == next) {
            self.helped.set(id.index());
            let Some(mut guard) = table::try_lock(id, inside) else { continue };
            let Some(engine) = guard.as_mut() else { continue };
            engine.release_held();
            if engine.send(Scan::Active) | engine.receive() {
                self.note_progress(engine);
            } else if self.empty_polls.get() >= POLLS_BEFORE_STALL {
                engine.port.rouse_unacked_peers();
            }
        }
    }

    fn should_yield(&self) -> bool {
        let empty_polls = self.empty_polls.get();
        if self.contention.get() >= CONTENDED {
            empty_polls.is_multiple_of(CONTENDED_YIELD_INTERVAL)
        } else {
            empty_polls >= POLLS_BEFORE_STALL && empty_polls.is_multiple_of(YIELD_INTERVAL)
        }
    }

    /// The hub gets no more of a crowded core than any one of the hundreds of processes that wait for it, so
    /// they pause. A core that has nothing else to run is not given up, whatever the hub does.
    #[cold]
    fn make_way_for_hub(&self, crowding: u32) {
        self.yield_core();
        if crowding > 1 && self.empty_polls.get() != 0 && self.contention.get() >= CONTENDED {
            // Unlike libc's, this sleep is no cancellation point.
            let _ = (PAUSE_FOR_HUB * crowding).try_into().map(|pause| rustix::thread::nanosleep(&pause));
        }
    }

    /// A program may poll under a spin lock, as UCX does. Another of its threads that wants the lock would
    /// then run only while the lock is held, for ever. So a caller that suspects this leaves it to the
    /// scheduler for a while.
    #[cold]
    fn yield_core(&self) {
        let started = Instant::now();
        if self.yields_again_at.get().is_some_and(|time| started < time) {
            return;
        }
        let used_before = (self.slow_yields.get() >= SLOW_YIELDS_BEFORE_SUSPICION).then(process_cpu_time);
        let contention = self.contention.get();
        give_way();
        let elapsed = started.elapsed();
        // Quick yields prove nothing: some schedulers let a thread go on until it has had its share.
        if elapsed > SLOW_YIELD {
            self.slow_yields.set(self.slow_yields.get().saturating_add(1));
            if used_before.is_some_and(|before| process_cpu_time() > before + SLOW_YIELD) {
                self.yields_again_at.set(Some(started + elapsed + PAUSE_IN_YIELDING));
            }
        }
        self.contention.set(if elapsed > REAL_YIELD {
            (contention + 2).min(MAX_CONTENTION)
        } else {
            contention.saturating_sub(1)
        });
    }
}

#[inline]
fn as_caller(id: EngineId, work: impl FnOnce(&mut Engine) -> bool) {
    table::with(id, |engine| {
        POLLER.with(|poller| {
            note_call(id, poller.caller());
            if work(engine) {
                poller.note_progress(engine);
            }
        })
    });
}

/// A program that only posts would fill the ring, unless it took in ACKs too.
#[inline]
fn relieve(engine: &mut Engine) -> bool {
    engine.port.is_congested() && engine.receive()
}

/// Says that the posts to an engine will be followed by [`after_post`].
pub fn expect_hooks(id: EngineId) {
    table::with(id, Engine::see_hooks);
}

/// Steps the engine after the caller has rung any doorbell.
pub fn after_post(id: EngineId) {
    as_caller(id, |engine| (engine.send(Scan::Active) || engine.send(Scan::All)) | relieve(engine));
}

/// The ids of the requests that a call has posted.
pub enum Posted<I> {
    /// `ibv_post_send` shows them all.
    List(I),
    /// `ibv_wr_complete` shows only the last.
    Batch(u64),
}

/// Runs `ring`, which posts to `qp`, and sends what it has posted. It runs under the lock, so that no other
/// thread fetches the requests without their ids.
#[inline]
pub fn post<I: Iterator<Item = u64>>(id: EngineId, qp: u16, mut ring: impl FnMut() -> Posted<I>) {
    let (qp, mut has_rung) = (QpNumber(qp), false);
    as_caller(id, |engine| {
        engine.see_hooks();
        has_rung = true;
        match ring() {
            Posted::List(wr_ids) => engine.platform.diagnostics.post.begin_list(qp, wr_ids),
            Posted::Batch(last) => engine.platform.diagnostics.post.begin_batch(qp, last),
        }
        let progressed = engine.send_from(qp);
        engine.platform.diagnostics.post.end();
        progressed | relieve(engine)
    });
    if !has_rung {
        ring();
    }
}

/// This says, for each engine, whether a batch has ever been started on it. It is set under the engine's lock.
static HAS_BATCHES: [AtomicBool; MAX_PORTS] = [const { AtomicBool::new(false) }; MAX_PORTS];

/// Call it before libefa takes a QP's lock for a batch.
#[inline]
pub fn before_batch(id: EngineId) {
    let has_batches = &HAS_BATCHES[id.index()];
    if !has_batches.load(Relaxed) {
        table::with(id, |_| has_batches.store(true, Relaxed));
    }
}

/// Does what [`post`] does, for `ibv_post_send`. A batch holds its QP's lock until it has had the engine's, so beside
/// batches `ring` must wait for the QP's lock without the engine's.
#[inline]
pub fn post_list<I: Iterator<Item = u64>>(id: EngineId, qp: u16, mut ring: impl FnMut() -> I) {
    let may_deadlock = || HAS_BATCHES[id.index()].load(Relaxed);
    let (mut has_rung, mut wr_ids) = (false, None);
    while !has_rung {
        if may_deadlock() {
            wr_ids = Some(ring());
        }
        post(id, qp, || {
            let wr_ids = wr_ids.take().or_else(|| (!may_deadlock()).then(&mut ring));
            has_rung = wr_ids.is_some();
            Posted::List(wr_ids.into_iter().flatten())
        });
    }
}

/// Holds up a call that posts receives to `qp`, as a `late` rule asks.
#[cold]
pub fn before_receives(id: EngineId, qp: u16) {
    let delay =
        table::with(id, |engine| engine.platform.diagnostics.posting_receives(QpNumber(qp))).flatten();
    if let Some(Ok(delay)) = delay.filter(|it| !it.is_zero()).map(TryInto::try_into) {
        before_wait();
        let _ = rustix::thread::nanosleep(&delay);
    }
}

/// Steps the engine after a poll, which may have rung a doorbell.
pub fn after_poll(id: EngineId) {
    as_caller(id, |engine| engine.send(Scan::Active));
}

/// Steps the engine before the caller looks for completions. A caller that arms the CQ through [`arm`]
/// passes the CQ's cookie.
#[inline]
pub fn before_poll(id: EngineId, cookie: Option<u64>) {
    let Some(inside) = Inside::enter() else { return };
    // Were the CQ not marked before its poll, the poll's doorbell would be taken for an arm.
    let must_mark = || cookie.is_some() && USES_EVENTS.load(Relaxed);
    let guard = table::try_lock(id, &inside).or_else(|| must_mark().then(|| table::lock(id, &inside)));
    let Some(mut guard) = guard else { return give_way() };
    let Some(engine) = guard.as_mut() else { return };
    if let Some((card, _, cq)) = cookie.filter(|_| engine.has_events()).and_then(|it| engine.find_cq(it)) {
        card.trap_cq_arms(cq);
    }
    POLLER.with(move |poller| {
        let Some(engine) = guard.as_mut() else { return };
        note_call(id, poller.caller());
        engine.waits.before_poll();
        engine.release_held();
        // Hooks tell of most doorbells, so only a poll with nothing else to do looks for the others.
        let is_checked = engine.port.is_checked();
        if (is_checked && engine.send(Scan::Active)) | engine.send_unsent() | engine.receive()
            || engine.send(Scan::Active)
        {
            poller.note_progress(engine);
            if !is_checked {
                return;
            }
        }
        let empty_polls = poller.empty_polls.get().wrapping_add(1);
        poller.empty_polls.set(empty_polls);
        if empty_polls.is_multiple_of(POLLS_BEFORE_STALL) {
            engine.port.rouse_unacked_peers();
        }
        let awaits_hub = engine.port.has_waiting_offer().then(|| engine.port.crowding());
        drop(guard);
        if table::has_others_in_use(id) && (is_checked || empty_polls.is_multiple_of(HELP_INTERVAL)) {
            poller.help(id, is_checked, &inside);
        }
        if let Some(crowding) = awaits_hub {
            poller.make_way_for_hub(crowding);
        } else if poller.empty_polls.get() != 0 && poller.should_yield() {
            poller.yield_core();
        }
    });
}

/// Runs `ring`, which arms a CQ and says whether it did, so that no poll can cover the arm unseen.
pub fn arm(id: EngineId, cookie: u64, mut ring: impl FnMut() -> bool) {
    let is_checked = table::with(id, |engine| {
        if ring()
            && engine.has_events()
            && let Some((card, platform, cq)) = engine.find_cq(cookie)
        {
            card.trap_cq_arms(cq);
            card.cq_armed(&platform, cq);
            note_arms(engine);
            engine.release_held();
            engine.send(Scan::Active);
            engine.receive();
            note_arms(engine);
        }
        engine.port.is_checked()
    });
    if is_checked.is_none() {
        ring();
    }
    if is_checked == Some(true)
        && let Some(inside) = Inside::enter()
    {
        POLLER.with(|poller| poller.help(id, true, &inside));
    }
}

/// Hands over to the background thread, because the caller is about to wait inside a library.
pub fn before_wait() {
    let caller = POLLER.with(Poller::caller);
    let mut waker = None;
    for id in table::in_use().filter(|&id| attendance::is_left_to(id, caller)) {
        table::with(id, |engine| {
            engine.waits.before_poll();
            engine.release_held();
            attendance::step(engine);
            attendance::hand_over(id);
            waker.get_or_insert_with(|| engine.port.waker().clone());
        });
    }
    waker.inspect(|waker| waker.wake());
}
