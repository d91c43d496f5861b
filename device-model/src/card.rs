//! The card's state, and the step that looks at its doorbells.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::address_handle::AddressHandles;
use crate::completion_queue::CompletionQueue;
use crate::event_counter::EventCounters;
use crate::fast_region::FastRegions;
use crate::id::Rotation;
use crate::layout::Cqe;
use crate::queue_pair::QueuePair;
use crate::region::{BlockOrder, Regions};
use crate::reliability::Answers;
use crate::requester::Requester;
use crate::scrutiny::Scrutiny;
use crate::{
    Attention, Cause, CqNumber, Defect, Failure, Gid, Host, Memory, Mistake, PdNumber, Profile, QpEvents,
    QpNumber, QpState, Scope, Subject, UarNumber, Wire,
};

/// One owner's part of a card.
#[derive(Default)]
pub struct Card {
    pub(crate) gid: Gid,
    pub(crate) profile: Profile,
    pub(crate) uars: FxHashSet<UarNumber>,
    pub(crate) pds: FxHashSet<PdNumber>,
    pub(crate) regions: Regions,
    pub(crate) fast_regions: FastRegions,
    pub(crate) event_counters: EventCounters,
    pub(crate) address_handles: AddressHandles,
    pub(crate) cqs: IndexMap<CqNumber, CompletionQueue, FxBuildHasher>,
    pub(crate) qps: IndexMap<QpNumber, QueuePair, FxBuildHasher>,
    pub(crate) uar_numbers: Rotation,
    pub(crate) pd_numbers: Rotation,
    pub(crate) cq_numbers: Rotation,
    pub(crate) requester: Requester,
    pub(crate) answers: Answers,
    pub(crate) attention: Attention,
    /// Whether any CQ was ever made with events.
    pub(crate) has_events: bool,
    pub(crate) scrutiny: Option<Scrutiny>,
}

impl Card {
    pub fn new(gid: Gid, profile: Profile) -> Self {
        let regions = Regions::new(BlockOrder(profile.capabilities.ordered_blocks));
        Self { gid, profile, regions, ..Self::default() }
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Acts on the doorbells and timers, and sends what it can. Says whether there was anything to do.
    pub fn step(&mut self, host: &impl Host, wire: &mut impl Wire) -> bool {
        self.step_within(Scope::All, host, wire)
    }

    #[inline]
    pub fn step_within(&mut self, scope: Scope, host: &impl Host, wire: &mut impl Wire) -> bool {
        let mut attention = std::mem::take(&mut self.attention);
        let mut progressed = attention.look(scope, self.qps.len(), |index| {
            !self.qps[index].is_quiet(host.memory()) && self.fetch_requests(host, wire, index)
        });
        self.attention = attention;
        progressed |= self.has_requests() && self.transmit(host, wire);
        if !self.has_events {
            return progressed;
        }
        for cq in self.cqs.values_mut().filter(|cq| cq.config.interrupts) {
            progressed |= cq.sample_doorbell(host);
        }
        progressed
    }

    /// Whether it may have work without any doorbell.
    pub fn has_requests(&self) -> bool {
        !self.requester.requests.is_empty() || self.requester.pieces.await_retransmission()
    }

    /// The requests outstanding, and the descriptors of receives posted.
    pub fn depths(&self, memory: &impl Memory) -> [u64; 2] {
        let receives = self.qps.values().map(|qp| u64::from(qp.receives_posted(memory)));
        [self.requester.requests.len() as u64, receives.sum()]
    }

    /// Whether software may be asleep until a completion arrives.
    pub fn has_armed_cq(&self) -> bool {
        self.cqs.values().any(CompletionQueue::is_armed)
    }

    /// Promises that every arm of `cq` will be reported through [`Card::cq_armed`].
    pub fn trap_cq_arms(&mut self, cq: CqNumber) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.arms_are_trapped = true;
        }
    }

    /// Software has written an arm to the doorbell of `cq` since the last step.
    pub fn cq_armed(&mut self, host: &impl Host, cq: CqNumber) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.arm(host);
        }
    }

    #[inline(never)]
    fn fetch_requests(&mut self, host: &impl Host, wire: &mut impl Wire, index: usize) -> bool {
        let Some((&number, qp)) = self.qps.get_index(index) else { return false };
        match qp.state {
            QpState::Rts => {}
            QpState::Err => return self.flush_rings(host, number),
            _ => return false,
        }
        let posted = match qp.sends_posted(host.memory(), number) {
            Ok(posted) => posted,
            Err(mistake) => {
                host.warn(mistake);
                self.enter_error_state(host, number);
                return true;
            }
        };
        for _ in 0..posted {
            match self.qps[index].fetch_send(host.memory(), number) {
                (echo, Ok(wqe)) => self.start_request(host, wire, echo, &wqe),
                (echo, Err(_)) => self.complete_send(host, echo, Err(Defect::Unreadable.into())),
            }
        }
        posted > 0
    }

    pub(crate) fn enter_error_state(&mut self, host: &impl Host, qp: QpNumber) {
        self.qps[&qp].state = QpState::Err;
        for request in self.requester.withdraw(|request| request.echo.qp == qp) {
            self.complete_send(host, request.echo, Err(Cause::QpInError));
        }
        self.flush_rings(host, qp);
    }

    /// Completes whatever is posted to a queue pair in ERR.
    fn flush_rings(&mut self, host: &impl Host, number: QpNumber) -> bool {
        let sends = self.qps[&number].sends_posted(host.memory(), number).unwrap_or(0);
        for _ in 0..sends {
            let (echo, _) = self.qps[&number].fetch_send(host.memory(), number);
            self.complete_send(host, echo, Err(Cause::QpInError));
        }
        let mut flushed = sends > 0;
        let config = self.qps[&number].config;
        // One ring's worth at most, however fast software posts.
        for _ in 0..config.receive_ring.entries {
            let Some(receive) = self.qps[&number].fetch_receive(host, number, self.profile.max_rq_sge) else {
                break;
            };
            let cqe =
                Cqe { request_id: receive.request_id.into(), flags: Cqe::RECEIVE_QUEUE, ..Cqe::default() };
            self.count_event(host, number, QpEvents::RECEIVE_ERROR);
            let failure =
                Failure { qp: number, subject: Subject::Receive, peer: None, cause: Cause::QpInError };
            self.complete(host, config.receive_cq, number, cqe, Some(failure));
            flushed = true;
        }
        flushed
    }

    pub(crate) fn complete(
        &mut self,
        host: &impl Host,
        cq: CqNumber,
        qp: QpNumber,
        mut cqe: Cqe,
        failure: Option<Failure>,
    ) {
        cqe.qp = qp.0.into();
        if let Some(mut failure) = failure {
            if let Cause::Access(error) = &mut failure.cause {
                self.regions.explain(host, error);
            }
            cqe.status = failure.cause.status() as u8;
            host.failed(failure);
        }
        let queue = &mut self.cqs[&cq];
        if self.scrutiny.as_ref().is_some_and(|it| queue.is_full(host, it.trusts_cq_doorbells)) {
            host.warn(Mistake::CqOverflow { cq, qp, depth: queue.config.depth });
        }
        queue.push(host, cqe);
    }
}
