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

use crate::topology::{PROCESS_TABLE_SIZE, ProcessId};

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

pub type Wakers = [Waker; PROCESS_TABLE_SIZE];

impl<W: Word> Waker<W> {
    #[cfg(test)]
    pub(super) fn over(sleep: W) -> Self {
        Self { sleep }
    }

    /// Says whether the caller, who has published its work, must wake the sleeper. The fence pairs with
    /// that of [`Waker::prepare_to_wait`]: either the sleeper sees the work, or this sees the sleeper.
    pub(crate) fn claim_sleeper(&self, urgency: Urgency) -> bool {
        self.sleep.fence(SeqCst);
        let sleep = self.sleep.load(Relaxed);
        let should_wake =
            sleep == WakeOn::Any as u32 || sleep == WakeOn::Stall as u32 && urgency == Urgency::Stalled;
        should_wake && self.sleep.swap(AWAKE, Relaxed) != AWAKE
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
        if self.claim_sleeper(urgency) {
            let _ = futex::wake(&self.sleep, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

/// A process's own waker, usable without its port.
#[derive(Clone)]
pub struct WakerHandle {
    pub(crate) wakers: Arc<Shared<Wakers>>,
    pub(crate) owner: ProcessId,
}

impl WakerHandle {
    pub(crate) fn of(&self, process: ProcessId) -> &Waker {
        &self.wakers[process.index()]
    }

    pub fn owner(&self) -> ProcessId {
        self.owner
    }

    fn own(&self) -> &Waker {
        self.of(self.owner)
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
