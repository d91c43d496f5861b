//! How a process's background thread sleeps, and how peers wake it.
//!
//! Every sleep has a timeout, so a process that scribbles on a waker can only cause a delay.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::thread::futex;
use softefa_os::atomic::Word;
use softefa_os::shm::Shared;
use zerocopy::FromBytes;

use super::offers::OfferQueue;
use super::{Fenced, ReadyMap};
use crate::topology::{MAX_PORTS, PROCESS_TABLE_SIZE, PortId, ProcessId};

const AWAKE: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum WakeOn {
    /// Any packet or ACK wakes the thread.
    Any = 1,
    /// The program's own threads are moving packets, so peers save themselves the system call.
    Stall = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Ordinary,
    /// Also wakes a thread that sleeps with [`WakeOn::Stall`].
    Stalled,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Waker<W = AtomicU32> {
    sleep: W,
}

/// All that peers write to get one process's attention.
#[derive(FromBytes)]
#[repr(C)]
struct Attention {
    waker: Waker,
    offers: OfferQueue,
    /// Each port has a map for its packets and one for its ACKs.
    ready: [[ReadyMap; 2]; MAX_PORTS],
}

/// The table that all processes of a host can write.
#[derive(FromBytes)]
#[repr(C)]
pub struct Wakers([Attention; PROCESS_TABLE_SIZE]);

impl Wakers {
    #[inline]
    pub fn of(&self, process: ProcessId) -> &Waker {
        &self.0[process.index()].waker
    }

    pub(crate) fn offers(&self, process: ProcessId) -> &OfferQueue {
        &self.0[process.index()].offers
    }

    /// Returns the map of the rings that bring packets to `port`.
    #[inline]
    pub fn packets(&self, port: PortId) -> &ReadyMap {
        &self.0[port.process.index()].ready[port.index.index()][0]
    }

    /// Returns the map of the rings that bring ACKs to `port`.
    #[inline]
    pub fn acks(&self, port: PortId) -> &ReadyMap {
        &self.0[port.process.index()].ready[port.index.index()][1]
    }

    /// Forgets the offers that were meant for the last process with this one's index.
    pub fn reset(&self, process: ProcessId) {
        self.offers(process).0.store(0, Relaxed);
    }
}

impl<W: Word> Waker<W> {
    #[cfg(test)]
    pub(super) fn over(sleep: W) -> Self {
        Self { sleep }
    }

    /// Says whether the caller, who has published its work, must wake the sleeper. Its fence pairs with
    /// that of [`Waker::prepare_to_wait`]: either the sleeper sees the work, or this sees the sleeper.
    #[inline]
    pub(crate) fn claim_sleeper(&self, _: Fenced, urgency: Urgency) -> bool {
        let sleep = self.sleep.load(Relaxed);
        let should_wake =
            sleep == WakeOn::Any as u32 || sleep == WakeOn::Stall as u32 && urgency == Urgency::Stalled;
        should_wake && self.sleep.swap(AWAKE, Relaxed) != AWAKE
    }

    pub(super) fn fence(&self) -> Fenced {
        self.sleep.fence(SeqCst);
        Fenced(())
    }

    pub fn prepare_to_wait(&self, sleep: WakeOn) {
        self.sleep.store(sleep as u32, Relaxed);
        self.sleep.fence(SeqCst);
    }

    pub fn wake_on_any(&self) {
        self.sleep.replace_if(WakeOn::Stall as u32, WakeOn::Any as u32);
        self.sleep.fence(SeqCst);
    }

    /// Ends a sleep, and says whether a peer had already ended it.
    pub fn mark_awake(&self) -> bool {
        self.sleep.swap(AWAKE, Relaxed) == AWAKE
    }
}

impl Waker {
    pub fn wake(&self, urgency: Urgency) {
        self.wake_after(self.fence(), urgency);
    }

    #[inline]
    pub fn wake_after(&self, fenced: Fenced, urgency: Urgency) {
        if self.claim_sleeper(fenced, urgency) {
            self.wake_claimed();
        }
    }

    #[cold]
    fn wake_claimed(&self) {
        let _ = futex::wake(&self.sleep, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Wakes a thread that sleeps through ordinary kicks. Returns false if the thread is awake, because it
    /// may then be about to sleep without a look.
    pub(crate) fn rouse(&self) -> bool {
        let sleep = self.sleep.load(Relaxed);
        if sleep == WakeOn::Stall as u32 {
            self.wake(Urgency::Stalled);
        }
        sleep != AWAKE
    }
}

/// A process's own waker, usable without its port.
#[derive(Clone)]
pub struct WakerHandle {
    pub(crate) wakers: Arc<Shared<Wakers>>,
    pub(crate) owner: ProcessId,
}

impl WakerHandle {
    fn own(&self) -> &Waker {
        self.wakers.of(self.owner)
    }

    /// Says that the thread is about to sleep. Look for work once more before [`WakerHandle::wait`].
    pub fn prepare_to_wait(&self, sleep: WakeOn) {
        self.own().prepare_to_wait(sleep);
    }

    /// Sleeps, and returns true if the thread was woken and false if it timed out.
    pub fn wait(&self, sleep: WakeOn, timeout: Duration) -> bool {
        let timeout =
            futex::Timespec { tv_sec: timeout.as_secs() as i64, tv_nsec: timeout.subsec_nanos().into() };
        let _ = futex::wait(&self.own().sleep, futex::Flags::empty(), sleep as u32, Some(&timeout));
        self.own().mark_awake()
    }

    /// Changes a sleep from [`WakeOn::Stall`] to [`WakeOn::Any`] without ending it. Look for work
    /// afterwards.
    pub fn wake_on_any(&self) {
        self.own().wake_on_any();
    }

    pub fn wake(&self) {
        self.own().wake(Urgency::Stalled);
    }
}
