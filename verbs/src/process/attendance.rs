//! Which engines the program's own threads are stepping, and which it may be waiting on.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use softefa_fabric::topology::MAX_PORTS;

use crate::engine::{Engine, EngineId};

/// Other threads read this often, so it lies apart from the engine and is written only when it changes.
#[repr(align(128))]
struct Attendance {
    /// This thread has stepped the engine since the background thread last looked. Zero is none.
    caller: AtomicUsize,
    /// The program may be asleep until a completion event, whatever it did a moment ago.
    awaits_event: AtomicBool,
}

static ENGINES: [Attendance; MAX_PORTS] =
    [const { Attendance { caller: AtomicUsize::new(0), awaits_event: AtomicBool::new(false) } }; _];
/// A thread has gone into a library that rings doorbells without passing a hook.
static HAS_HANDED_OVER: AtomicBool = AtomicBool::new(false);

/// Tells the threads that exist at one time apart. It is never zero.
#[derive(Clone, Copy)]
pub(super) struct Caller(pub usize);

#[inline]
pub(super) fn note_call(id: EngineId, Caller(thread): Caller) {
    let caller = &ENGINES[id.index()].caller;
    if caller.load(Relaxed) != thread {
        caller.store(thread, Relaxed);
    }
}

pub(super) fn is_left_to(id: EngineId, Caller(thread): Caller) -> bool {
    [0, thread].contains(&ENGINES[id.index()].caller.load(Relaxed))
}

/// Says whether any thread has stepped the engine since the last call of this function.
pub(super) fn take_calls(id: EngineId) -> bool {
    let caller = &ENGINES[id.index()].caller;
    caller.load(Relaxed) != 0 && caller.swap(0, Relaxed) != 0
}

/// Makes sure that any packet wakes the background thread while a CQ is armed.
#[inline]
pub(super) fn note_arms(engine: &Engine) {
    let (awaits_event, is_armed) = (&ENGINES[engine.id().index()].awaits_event, engine.has_armed_cq());
    if awaits_event.load(Relaxed) != is_armed {
        awaits_event.store(is_armed, Relaxed);
    }
    if is_armed {
        engine.port.waker().wake_on_any();
    }
}

pub(super) fn awaits_event(id: EngineId) -> bool {
    ENGINES[id.index()].awaits_event.load(Relaxed)
}

pub(super) fn hand_over(id: EngineId) {
    take_calls(id);
    HAS_HANDED_OVER.store(true, Relaxed);
}

pub(super) fn take_hand_over() -> bool {
    HAS_HANDED_OVER.swap(false, Relaxed)
}

/// Steps an engine, and says whether it had anything to do.
pub(super) fn step(engine: &mut Engine) -> bool {
    let progressed = engine.step();
    note_arms(engine);
    progressed
}
