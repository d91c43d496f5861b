//! Publishes what the process is waiting for, with what the hooks have seen of its program.

use std::time::Instant;

use rustc_hash::FxHashMap;
use softefa_device_model::abi::admin::Opcode;
use softefa_device_model::abi::{CqNumber, QpNumber};
use softefa_device_model::card::Pending;
use softefa_fabric::telemetry::waits::{Calls, LastPoll, Sampler};
use softefa_fabric::telemetry::{CallSite, CardOwner, QpMaker};

use super::{Engine, calls};
use crate::diagnostics::backtrace::Backtrace;

#[derive(Default)]
pub(crate) struct Waits {
    /// These map a card and a queue to the cookie by which the hooks know the queue.
    pub qp_cookies: FxHashMap<(usize, QpNumber), u64>,
    pub cq_cookies: FxHashMap<(usize, CqNumber), u64>,
    sampler: Sampler,
    /// The shim hooks this process's verbs.
    has_hooks: bool,
    is_within_libfabric: bool,
    last_poll: Option<Instant>,
    wants_poll_site: bool,
    poll_site: Option<CallSite>,
}

impl Waits {
    pub fn new(has_hooks: bool, is_within_libfabric: bool) -> Self {
        Self { has_hooks, is_within_libfabric, ..Self::default() }
    }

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
}

impl Engine {
    pub fn is_sample_due(&self) -> bool {
        self.waits.sampler.is_due()
    }

    /// Takes the CQEs so far for read, in each CQ that may have been polled without its doorbell. The sooner
    /// this follows the last poll, the fewer unread CQEs are missed.
    pub fn account_for_polls(&mut self) {
        let was_polled = calls::take_unannounced_polls();
        for (&(card, cq), _) in self.waits.cq_cookies.iter().filter(|&(_, &cookie)| was_polled(cookie)) {
            self.cards[card].assume_cq_read(cq);
        }
    }

    /// `stalled` is the admin command that a fault rule is holding up.
    pub fn publish_waits(&mut self, stalled: Option<Opcode>) {
        self.account_for_polls();
        let Self { cards, platform, waits, .. } = self;
        for (position, card) in cards.iter().enumerate() {
            waits.sampler.add_card(platform.telemetry.card(position), position, card, &platform.memory);
        }
        for (&(position, qp), _) in
            waits.qp_cookies.iter().filter(|&(_, &cookie)| calls::is_within_batch(cookie))
        {
            if let Some((mark, pending)) = cards[position].pending_batch(qp) {
                waits.sampler.add_item(position, mark, pending);
            }
        }
        for item in waits.sampler.items() {
            // A library's ids are its own pointers, which would mean nothing to its user.
            if let Pending::Request(request) = &mut item.pending
                && platform.diagnostics.qp_maker(request.qp) != QpMaker::Program
            {
                request.wr_id = None;
            }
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
            waits.poll_site = None;
        }
    }
}
