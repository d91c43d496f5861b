//! Publishes what the process is waiting for, with what the hooks have seen of its program.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Instant;

use az::Az;
use softefa_device_model::abi::QpNumber;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::card::Card;
use softefa_fabric::telemetry::Frame;
use softefa_fabric::telemetry::waits::{Calls, LastPoll, Sampler};

use super::Engine;
use crate::diagnostics::backtrace::Backtrace;

/// This is set once the shim has had the chance to hook libfabric.
pub static HAS_SEEN_LIBFABRIC: AtomicBool = AtomicBool::new(false);
/// Counts the threads that are inside a call of libfabric that waits.
pub static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// Remembers the QPs that are between `ibv_wr_start` and `ibv_wr_complete`. libefa keeps such a batch in its
/// own memory, where the card cannot see it. Two QPs may share an entry, which at worst hides one of them.
pub struct OpenBatches([AtomicU64; 64]);

pub static OPEN_BATCHES: OpenBatches = OpenBatches([const { AtomicU64::new(0) }; 64]);

impl OpenBatches {
    #[inline]
    fn entry(&self, cookie: u64) -> &AtomicU64 {
        // This is Fibonacci hashing, since a cookie is an aligned address.
        &self.0
            [(cookie.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - self.0.len().ilog2())).az::<usize>()]
    }

    #[inline]
    pub fn open(&self, cookie: u64) {
        self.entry(cookie).store(cookie, Relaxed);
    }

    #[inline]
    pub fn close(&self, cookie: u64) {
        self.entry(cookie).store(0, Relaxed);
    }

    fn is_open(&self, cookie: u64) -> bool {
        cookie != 0 && self.entry(cookie).load(Relaxed) == cookie
    }
}

/// How a program has polled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Poll {
    /// libefa tells the CQ's doorbell of every CQE that it reads.
    Verbs,
    /// libfabric's direct data path seldom does.
    Direct,
}

#[derive(Default)]
pub(crate) struct Waits {
    sampler: Sampler,
    /// The shim hooks this process's verbs.
    has_hooks: bool,
    is_within_libfabric: bool,
    has_polled: bool,
    has_polled_directly: bool,
    last_poll: Option<Instant>,
    wants_poll_site: bool,
    poll_site: Vec<Frame>,
}

impl Waits {
    pub fn new(has_hooks: bool, is_within_libfabric: bool) -> Self {
        Self { has_hooks, is_within_libfabric, ..Self::default() }
    }

    #[inline]
    pub fn note_poll(&mut self, poll: Poll) {
        self.has_polled = true;
        self.has_polled_directly |= poll == Poll::Direct;
        if self.wants_poll_site {
            self.take_poll_site();
        }
    }

    #[cold]
    fn take_poll_site(&mut self) {
        self.wants_poll_site = false;
        self.poll_site = Backtrace::here().program_frames();
    }

    fn last_poll(&self) -> LastPoll {
        let sees_all = self.has_hooks && (!self.is_within_libfabric || HAS_SEEN_LIBFABRIC.load(Relaxed));
        match self.last_poll {
            Some(at) => LastPoll::Ago(at.elapsed()),
            None if sees_all => LastPoll::Never,
            None => LastPoll::Unknown,
        }
    }
}

impl Engine {
    pub fn is_sample_due(&self) -> bool {
        self.waits.sampler.is_due()
    }

    /// Gives up on knowing which of the CQEs so far have been read, if libfabric has polled them itself. The
    /// sooner this follows the last poll, the fewer unread CQEs are missed.
    pub fn account_for_direct_polls(&mut self) {
        if std::mem::take(&mut self.waits.has_polled_directly) || WAITERS.load(Relaxed) > 0 {
            self.cards.iter_mut().for_each(Card::assume_cqs_read);
        }
    }

    /// `qps` gives the card, the number and the cookie of each QP.
    pub fn publish_waits(
        &mut self,
        qps: impl Iterator<Item = (usize, QpNumber, u64)>,
        stalled: Option<Opcode>,
    ) {
        self.account_for_direct_polls();
        let Self { cards, platform, waits, .. } = self;
        for (position, card) in cards.iter().enumerate() {
            waits.sampler.add_card(platform.telemetry.card(position), position, card, &platform.memory);
        }
        for (position, qp, _) in qps.filter(|&(.., cookie)| OPEN_BATCHES.is_open(cookie)) {
            if let Some((mark, pending)) = cards[position].pending_batch(qp) {
                waits.sampler.add_item(position, mark, pending);
            }
        }
        if std::mem::take(&mut waits.has_polled) || WAITERS.load(Relaxed) > 0 {
            waits.last_poll = Some(Instant::now());
        }
        let calls = Calls {
            last_poll: waits.last_poll(),
            poll_site: waits.poll_site.clone(),
            stalled_command: stalled.map(|opcode| opcode.to_string()),
        };
        waits.sampler.publish(&platform.telemetry, calls);
        // A backtrace takes too long for a process that is moving data.
        waits.wants_poll_site = !waits.sampler.quiet_for().is_zero();
        if !waits.wants_poll_site {
            waits.poll_site.clear();
        }
    }
}
