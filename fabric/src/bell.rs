//! How a process's background thread sleeps, and how peers wake it.
//!
//! Every sleep has a time limit, so a process that scribbles on a bell can only cause a delay.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use rustix::thread::futex;
use zerocopy::FromBytes;

use crate::directory::ProcessId;
use crate::shared::Shared;
use crate::topology::MAX_PROCESSES;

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
pub(crate) struct Bell {
    sleep: AtomicU32,
    /// Counts the rings that the hub has passed on to the process.
    offers: AtomicU32,
}

pub(crate) type Bells = [Bell; MAX_PROCESSES];

impl Bell {
    /// Call it after publishing the work. Its fence pairs with that of [`BellHandle::announce`]:
    /// either the sleeper sees the work, or this sees the sleeper.
    pub fn ring(&self, urgency: Urgency) {
        fence(SeqCst);
        let sleep = self.sleep.load(Relaxed);
        let audible =
            sleep == Sleep::Light as u32 || sleep == Sleep::Deep as u32 && urgency == Urgency::Stalled;
        if audible && self.sleep.swap(AWAKE, Relaxed) != AWAKE {
            let _ = futex::wake(&self.sleep, futex::Flags::empty(), 1);
        }
    }

    pub fn offers(&self) -> u32 {
        self.offers.load(Acquire)
    }

    pub fn count_offer(&self) {
        self.offers.fetch_add(1, Release);
        self.ring(Urgency::Stalled);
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
        self.own().sleep.store(sleep as u32, Relaxed);
        fence(SeqCst);
    }

    /// Says whether someone rang, as against the time running out.
    pub fn wait(&self, sleep: Sleep, limit: Duration) -> bool {
        let limit = futex::Timespec { tv_sec: limit.as_secs() as i64, tv_nsec: limit.subsec_nanos().into() };
        let _ = futex::wait(&self.own().sleep, futex::Flags::empty(), sleep as u32, Some(&limit));
        self.own().sleep.swap(AWAKE, Relaxed) == AWAKE
    }

    /// Turns a deep sleep into a light one without ending it. Look for work afterwards.
    pub fn lighten(&self) {
        let _ = self.own().sleep.compare_exchange(Sleep::Deep as u32, Sleep::Light as u32, Relaxed, Relaxed);
        fence(SeqCst);
    }

    pub fn wake(&self) {
        self.own().ring(Urgency::Stalled);
    }
}
