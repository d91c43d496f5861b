//! How a process's background thread sleeps, and how peers wake it.
//!
//! Every sleep has a time limit, so a process that scribbles on a bell can only cause a delay.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::thread::futex;
use zerocopy::FromBytes;

use crate::directory::{PROCESS_SLOTS, ProcessId};
use crate::shared::Shared;
use crate::word::Word;

const AWAKE: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Sleep {
    /// Any packet or answer wakes the thread.
    Light = 1,
    /// The program's own threads are moving packets, so peers save themselves the system call.
    Deep = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Ordinary,
    /// Ends a deep sleep as well.
    Stalled,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
pub(crate) struct Bell<W = AtomicU32> {
    sleep: W,
}

pub(crate) type Bells = [Bell; PROCESS_SLOTS];

impl<W: Word> Bell<W> {
    #[cfg(test)]
    pub fn over(sleep: W) -> Self {
        Self { sleep }
    }

    /// Says whether the caller, who has published its work, must wake the sleeper. The fence pairs with
    /// that of [`Bell::announce`]: either the sleeper sees the work, or this sees the sleeper.
    pub fn claim_sleeper(&self, urgency: Urgency) -> bool {
        self.sleep.fence(SeqCst);
        let sleep = self.sleep.load(Relaxed);
        let audible =
            sleep == Sleep::Light as u32 || sleep == Sleep::Deep as u32 && urgency == Urgency::Stalled;
        audible && self.sleep.swap(AWAKE, Relaxed) != AWAKE
    }

    pub fn announce(&self, sleep: Sleep) {
        self.sleep.store(sleep as u32, Relaxed);
        self.sleep.fence(SeqCst);
    }

    pub fn lighten(&self) {
        self.sleep.replace_if(Sleep::Deep as u32, Sleep::Light as u32);
        self.sleep.fence(SeqCst);
    }

    /// Ends a sleep, and says whether someone rang.
    pub fn get_up(&self) -> bool {
        self.sleep.swap(AWAKE, Relaxed) == AWAKE
    }
}

impl Bell {
    pub fn ring(&self, urgency: Urgency) {
        if self.claim_sleeper(urgency) {
            let _ = futex::wake(&self.sleep, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

/// A process's own bell, usable without its port.
#[derive(Clone)]
pub struct BellHandle {
    pub(crate) bells: Arc<Shared<Bells>>,
    pub(crate) owner: ProcessId,
}

impl BellHandle {
    pub(crate) fn of(&self, process: ProcessId) -> &Bell {
        &self.bells[process.slot()]
    }

    pub(crate) fn own(&self) -> &Bell {
        self.of(self.owner)
    }

    /// Says that the thread is about to sleep. Look for work once more before [`BellHandle::wait`].
    pub fn announce(&self, sleep: Sleep) {
        self.own().announce(sleep);
    }

    /// Says whether someone rang, as against the time running out.
    pub fn wait(&self, sleep: Sleep, limit: Duration) -> bool {
        let limit = futex::Timespec { tv_sec: limit.as_secs() as i64, tv_nsec: limit.subsec_nanos().into() };
        let _ = futex::wait(&self.own().sleep, futex::Flags::empty(), sleep as u32, Some(&limit));
        self.own().get_up()
    }

    /// Turns a deep sleep into a light one without ending it. Look for work afterwards.
    pub fn lighten(&self) {
        self.own().lighten();
    }

    pub fn wake(&self) {
        self.own().ring(Urgency::Stalled);
    }
}
