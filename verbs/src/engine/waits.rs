//! Publishes what the process is waiting for, with what the hooks have seen of its program.

use std::time::Instant;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::{CqNumber, QpNumber};
use softefa_device_model::card::Pending;
use softefa_fabric::telemetry::waits::{Calls, LastPoll, Sampler};
use softefa_fabric::telemetry::{CallSite, CardOwner, QpMaker};

use super::{Engine, EngineId, calls, table};
use crate::diagnostics::backtrace::{Backtrace, is_within_libfabric};

/// What one engine knows for the samples.
#[derive(Default)]
pub(crate) struct Waits {
    /// These map a card and a queue to the cookie by which the hooks know the queue.
    pub qp_cookies: FxHashMap<(usize, QpNumber), u64>,
    pub cq_cookies: FxHashMap<(usize, CqNumber), u64>,
    wants_poll_site: bool,
    poll_site: Option<CallSite>,
}

impl Waits {
    /// Runs on a thread that is about to poll.
    #[inline]
    pub fn before_poll(&mut self) {
        if self.wants_poll_site {
            self.take_poll_site();
        }
    }

    #[cold]
    fn take_poll_site(&mut self) {
        self.wants_poll_site = false;
        self.poll_site = Some(Backtrace::here().site_in_program());
    }
}

/// Takes the samples of all engines.
pub(crate) struct WaitSampler {
    sampler: Sampler,
    /// The shim hooks this process's verbs.
    has_hooks: bool,
    is_within_libfabric: bool,
    last_poll: Option<Instant>,
}

impl WaitSampler {
    /// Runs on the thread that opens the first device.
    pub fn new(has_hooks: bool) -> Self {
        Self {
            sampler: Sampler::default(),
            has_hooks,
            is_within_libfabric: is_within_libfabric(),
            last_poll: None,
        }
    }

    fn last_poll(&mut self) -> LastPoll {
        if calls::take_polls() {
            self.last_poll = Some(Instant::now());
            return LastPoll::Ago(Default::default());
        }
        let sees_all = self.has_hooks && (!self.is_within_libfabric || calls::sees_libfabric());
        match self.last_poll {
            Some(at) => LastPoll::Ago(at.elapsed()),
            None if sees_all => LastPoll::Never,
            None => LastPoll::Unknown,
        }
    }

    pub fn publish(&mut self) {
        account_for_polls();
        let mut poll_site = None;
        table::with_each(|engine| {
            engine.add_to_sample(&mut self.sampler);
            poll_site = poll_site.take().or_else(|| engine.waits.poll_site.clone());
        });
        let first = table::with(EngineId::FIRST, |engine| {
            (engine.port.telemetry(), engine.platform.process.stalled_command())
        });
        let Some((telemetry, stalled)) = first else { return };
        let stalled_command = stalled.map(|opcode| opcode.to_string());
        let calls = Calls { last_poll: self.last_poll(), poll_site, stalled_command };
        self.sampler.publish(&telemetry, calls);
        // A backtrace takes too long for a process that is moving data.
        let is_quiet = !self.sampler.quiet_for().is_zero();
        table::with_each(|Engine { waits, .. }| {
            waits.wants_poll_site = is_quiet;
            waits.poll_site.take_if(|_| !is_quiet);
        });
    }
}

/// Takes the CQEs so far for read, in each CQ that may have been polled without its doorbell. The sooner this
/// follows the last poll, the fewer unread CQEs are missed.
pub(crate) fn account_for_polls() {
    let was_polled = calls::take_unannounced_polls();
    table::with_each(|Engine { waits, cards, .. }| {
        for (&(card, cq), _) in waits.cq_cookies.iter().filter(|&(_, &cookie)| was_polled(cookie)) {
            cards[card].assume_cq_read(cq);
        }
    });
}

impl Engine {
    fn add_to_sample(&self, sampler: &mut Sampler) {
        let Self { cards, platform, waits, .. } = self;
        let first_item = sampler.items().len();
        for (position, card) in cards.iter().enumerate() {
            sampler.add_card(platform.telemetry.card(position), position, card, &platform.memory);
        }
        for (&(position, qp), _) in
            waits.qp_cookies.iter().filter(|&(_, &cookie)| calls::is_within_batch(cookie))
        {
            if let Some((mark, pending)) = cards[position].pending_batch(qp) {
                sampler.add_item(position, mark, pending);
            }
        }
        for item in &mut sampler.items()[first_item..] {
            // A library's ids are its own pointers, which would mean nothing to its user.
            if let Pending::Request(request) = &mut item.pending
                && platform.diagnostics.qp_maker(request.qp) != QpMaker::Program
            {
                request.wr_id = None;
            }
        }
    }
}
