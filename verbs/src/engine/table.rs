//! The process's engines, each behind a lock of its own.
//!
//! A thread holds one engine at a time, except in [`lock_all`].

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, TryLockError};

use softefa_fabric::topology::{MAX_PORTS, PortIndex};
use softefa_os::sync::locked;

use super::Engine;

/// An engine has the index of its port.
pub type EngineId = PortIndex;

#[repr(align(128))]
struct Slot {
    engine: Mutex<Option<Engine>>,
    /// Counts the threads that wait for the lock. Pollers stand aside for them, since the lock is not fair.
    waiting: AtomicU32,
}

static SLOTS: [Slot; MAX_PORTS] =
    [const { Slot { engine: Mutex::new(None), waiting: AtomicU32::new(0) } }; _];
/// Has a bit for each engine that has had a QP. The others never have anything to do.
static IN_USE: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Shows that this thread may take locks. A signal handler that calls `exit` or a verb gets none, so it does
/// not wait for the call that it interrupted.
pub(crate) struct Inside(());

impl Inside {
    #[inline]
    pub fn enter() -> Option<Self> {
        if INSIDE.replace(true) { None } else { Some(Self(())) }
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        INSIDE.set(false);
    }
}

pub(crate) type Guard = MutexGuard<'static, Option<Engine>>;

#[inline]
pub(crate) fn try_lock(id: EngineId, _: &Inside) -> Option<Guard> {
    let slot = &SLOTS[id.index()];
    if slot.waiting.load(Relaxed) != 0 {
        return None;
    }
    match slot.engine.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(_)) => unreachable!("a panic ends the process"),
        Err(TryLockError::WouldBlock) => None,
    }
}

#[inline]
pub(crate) fn lock(id: EngineId, inside: &Inside) -> Guard {
    try_lock(id, inside).unwrap_or_else(|| wait_for(&SLOTS[id.index()]))
}

#[cold]
fn wait_for(slot: &'static Slot) -> Guard {
    slot.waiting.fetch_add(1, Relaxed);
    let guard = locked(&slot.engine);
    slot.waiting.fetch_sub(1, Relaxed);
    guard
}

/// Only the holder of the process's state may call this.
pub(crate) fn lock_all(inside: &Inside) -> [Guard; MAX_PORTS] {
    let mut ids = EngineId::all();
    std::array::from_fn(|_| lock(ids.next().expect("there is an id for each slot"), inside))
}

/// Takes every engine out of the table. In a forked child, the threads that were waiting are gone too.
pub(crate) fn take_all(guards: &mut [Guard; MAX_PORTS], is_forked: bool) -> Vec<Engine> {
    IN_USE.store(0, Relaxed);
    SLOTS.iter().filter(|_| is_forked).for_each(|slot| slot.waiting.store(0, Relaxed));
    guards.iter_mut().filter_map(|guard| guard.take()).collect()
}

/// Runs `act` under an engine's lock. Returns `None` if there is no such engine, or this thread has a lock.
#[inline]
pub(crate) fn with<T>(id: EngineId, act: impl FnOnce(&mut Engine) -> T) -> Option<T> {
    let inside = Inside::enter()?;
    lock(id, &inside).as_mut().map(act)
}

/// Runs `act` with each engine that is in use.
pub(crate) fn with_each(mut act: impl FnMut(&mut Engine)) {
    in_use().for_each(|id| _ = with(id, &mut act));
}

pub(crate) fn mark_in_use(id: EngineId) {
    IN_USE.fetch_or(1 << id.index(), Relaxed);
}

pub(crate) fn in_use() -> impl Iterator<Item = EngineId> + Clone {
    let in_use = IN_USE.load(Relaxed);
    EngineId::all().filter(move |id| in_use & 1 << id.index() != 0)
}

#[inline]
pub(crate) fn has_others_in_use(id: EngineId) -> bool {
    IN_USE.load(Relaxed) & !(1 << id.index()) != 0
}

/// The engine of a command. The process's state is locked too, so the engine outlasts any time for which
/// the command lets go of it.
pub(crate) struct LockedEngine<'a> {
    id: EngineId,
    guard: Option<Guard>,
    inside: &'a Inside,
}

impl<'a> LockedEngine<'a> {
    pub fn new(id: EngineId, inside: &'a Inside) -> Self {
        Self { id, guard: Some(lock(id, inside)), inside }
    }

    /// Lets other threads post and poll while this one does something slow.
    pub fn unlocked<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.guard = None;
        let result = wait();
        self.guard = Some(lock(self.id, self.inside));
        result
    }

    /// Runs `act` with this engine, after each other one that no thread is using at this moment.
    pub fn with_idle_others(&mut self, act: impl Fn(&mut Engine)) {
        let (own, inside) = (self.id, self.inside);
        if has_others_in_use(own) {
            self.unlocked(|| {
                for mut guard in in_use().filter(|&id| id != own).filter_map(|id| try_lock(id, inside)) {
                    guard.iter_mut().for_each(&act);
                }
            });
        }
        act(self);
    }
}

impl Deref for LockedEngine<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.guard.as_deref().and_then(Option::as_ref).expect("a context has its engine")
    }
}

impl DerefMut for LockedEngine<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        self.guard.as_deref_mut().and_then(Option::as_mut).expect("a context has its engine")
    }
}
