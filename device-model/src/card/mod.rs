//! The card's state, and the step that looks at its doorbells.

mod active_set;
mod admin;
mod checker;
mod device;
mod event_counter;
pub(crate) mod fast_mr;
mod hazards;
mod outstanding;
mod overtaken;
mod pending;
mod requester;
mod responder;
mod retransmit;

use std::time::Duration;

use rustc_hash::FxHashSet;
use zerocopy::FromZeros;

pub use self::active_set::{ActiveSet, Scan};
use self::checker::Checker;
pub use self::device::Device;
pub use self::event_counter::CounterChange;
use self::event_counter::EventCounters;
use self::fast_mr::FastMrTable;
pub use self::pending::{Arming, Mark, Obstacle, Pending, PendingRequest, QpSummary};
use self::requester::Requester;
use self::retransmit::AckCache;
use crate::abi::io::{Cqe, TxWqe};
use crate::abi::{CqNumber, Gid, PdNumber, QpEvents, QpNumber, QpState, Status, UarNumber};
use crate::error::{FailedWr, WcError, WqeError, WrKind};
use crate::objects::{
    AddressHandles, BLANK_CQE, BlockOrder, CompletionQueue, MrTable, Numbering, QueuePair, Table,
};
use crate::platform::{Condition, Fetch, Memory, Observer, PacketPort, Platform};
use crate::profile::Profile;

/// One owner's part of a card.
#[derive(Default)]
pub struct Card {
    pub(crate) gid: Gid,
    pub(crate) profile: Profile,
    pub(crate) uars: FxHashSet<UarNumber>,
    pub(crate) pds: FxHashSet<PdNumber>,
    pub(crate) mrs: MrTable,
    pub(crate) fast_mrs: FastMrTable,
    pub(crate) event_counters: EventCounters,
    pub(crate) address_handles: AddressHandles,
    pub(crate) cqs: Table<CqNumber, CompletionQueue>,
    pub(crate) qps: Table<QpNumber, QueuePair>,
    pub(crate) numbering: Numbering,
    pub(crate) requester: Requester,
    pub(crate) acks: AckCache,
    pub(crate) active_qps: ActiveSet,
    pub(crate) active_cqs: ActiveSet,
    pub(crate) armed_cqs: usize,
    /// This is set once any CQ has been created with events, or with checks enabled.
    pub(crate) reads_cq_doorbells: bool,
    pub(crate) checker: Option<Checker>,
    /// It could not transmit when it last tried, so its timers mean nothing.
    was_silent: bool,
}

#[inline(always)]
pub(crate) fn is_silent(platform: &impl Platform) -> bool {
    platform.observer().condition() != Condition::Working
}

impl Card {
    pub fn new(gid: Gid, profile: Profile) -> Self {
        let mrs = MrTable::new(BlockOrder(profile.capabilities.ordered_blocks));
        Self { gid, profile, mrs, ..Self::default() }
    }

    /// Makes this one of several parts of a card that are driven apart, as by a thread each.
    pub fn with_numbering(self, numbering: Numbering) -> Self {
        Self { numbering, ..self }
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Acts on the doorbells and timers, and sends what it can. Returns whether there was anything to do.
    pub fn step(&mut self, platform: &impl Platform, port: &mut impl PacketPort) -> bool {
        self.step_within(Scan::All, platform, port)
    }

    #[inline]
    pub fn step_within(&mut self, scan: Scan, platform: &impl Platform, port: &mut impl PacketPort) -> bool {
        let mut progressed = ActiveSet::look_within(
            self,
            |card| &mut card.active_qps,
            scan,
            self.qps.len(),
            |card, index| {
                let has_work =
                    card.qps.get_index(index).is_some_and(|(_, qp)| !qp.is_idle(platform.memory()));
                if has_work {
                    card.fetch_requests(platform, port, index)
                } else {
                    scan == Scan::All && card.inspect_batch(platform, index)
                }
            },
        );
        progressed |= self.has_unsent() && self.transmit(platform, port);
        progressed | (self.reads_cq_doorbells && self.sample_cq_doorbells(scan, platform))
    }

    /// Acts on the send doorbell of one QP, which software has just rung.
    #[inline]
    pub fn step_qp(&mut self, qp: QpNumber, platform: &impl Platform, port: &mut impl PacketPort) -> bool {
        let fetched = self.qps.index_of(&qp).is_some_and(|index| self.fetch_requests(platform, port, index));
        fetched | (self.has_unsent() && self.transmit(platform, port))
    }

    #[inline(never)]
    fn sample_cq_doorbells(&mut self, scan: Scan, platform: &impl Platform) -> bool {
        if self.checker.is_some() {
            self.cqs.values_mut().for_each(|cq| cq.inspect_doorbell(platform));
        }
        ActiveSet::look_within(
            self,
            |card| &mut card.active_cqs,
            scan,
            self.cqs.len(),
            |card, index| {
                let Some((&number, cq)) = card.cqs.get_index(index) else { return false };
                cq.config.interrupts
                    && (scan == Scan::All || !cq.arms_are_trapped)
                    && card.change_cq(number, |cq| cq.sample_doorbell(platform))
            },
        )
    }

    /// Does anything to a CQ that may arm or disarm it.
    #[inline(always)]
    fn change_cq<T>(&mut self, cq: CqNumber, change: impl FnOnce(&mut CompletionQueue) -> T) -> T {
        let cq = &mut self.cqs[&cq];
        self.armed_cqs -= usize::from(cq.is_armed());
        let result = change(cq);
        self.armed_cqs += usize::from(cq.is_armed());
        result
    }

    /// Returns whether [`Card::transmit`] may have work, even if no doorbell is written.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.requester.has_unsent() || self.checker.is_some() && !self.requester.requests.is_empty()
    }

    /// Returns the [time](Platform::now) at which the card next needs a step, if nothing else happens.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let checker = self.checker.as_ref().filter(|_| self.has_unsent()).and_then(|it| it.deadline(now));
        checker.into_iter().chain(self.requester.deadline()).min().filter(|_| !self.was_silent)
    }

    /// Counts the requests that the card has ever taken on.
    pub fn requests_started(&self) -> u64 {
        self.requester.posted
    }

    pub fn has_qp(&self, qp: QpNumber) -> bool {
        self.qps.get(&qp).is_some()
    }

    /// Returns the number of outstanding requests, and that of posted receive descriptors.
    pub fn depths(&self, memory: &impl Memory) -> [u64; 2] {
        let receives = self.qps.values().map(|qp| u64::from(qp.receives_posted(memory)));
        [self.requester.requests.len() as u64, receives.sum()]
    }

    /// Returns whether software may be asleep until a completion arrives.
    pub fn has_armed_cq(&self) -> bool {
        self.armed_cqs > 0
    }

    /// Promises that every arm of `cq` will be reported through [`Card::cq_armed`].
    pub fn trap_cq_arms(&mut self, cq: CqNumber) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.arms_are_trapped = true;
        }
    }

    /// Reports that software has armed `cq` through its doorbell since the last step.
    pub fn cq_armed(&mut self, platform: &impl Platform, cq: CqNumber) {
        if self.cqs.contains_key(&cq) {
            self.change_cq(cq, |cq| cq.arm(platform));
        }
    }

    #[inline(never)]
    fn fetch_requests(&mut self, platform: &impl Platform, port: &mut impl PacketPort, index: usize) -> bool {
        let Some((&number, qp)) = self.qps.get_index(index).filter(|_| !is_silent(platform)) else {
            return false;
        };
        match qp.state {
            QpState::Rts => {}
            QpState::Err => return self.flush_rings(platform, number),
            _ => return false,
        }
        let posted = match qp.sends_posted(platform.memory(), number) {
            Ok(posted) => posted,
            Err(violation) => {
                platform.observer().warn(violation);
                self.enter_error_state(platform, number);
                return true;
            }
        };
        let has_long_ids = qp.config.long_request_ids;
        for position in 0..posted {
            let mut wqe = TxWqe::new_zeroed();
            let (mut wqe_info, read) = self.qps[&number].fetch_send(platform.memory(), number, &mut wqe);
            let seen_id = platform.wr_id(Fetch { qp: number, ordinal: wqe_info.ordinal, position, posted });
            wqe_info.wr_id = if has_long_ids { Some(wqe_info.long_id()) } else { seen_id };
            match read {
                Ok(()) => self.start_request(platform, port, wqe_info, &wqe),
                Err(_) => self.fail_wqe(platform, wqe_info, WqeError::Unreadable.into()),
            }
        }
        posted > 0
    }

    /// Fails a QP whose software has written too many WQEs without a doorbell, and returns whether it did.
    #[inline(never)]
    fn inspect_batch(&mut self, platform: &impl Platform, index: usize) -> bool {
        let Some((&number, qp)) = self.qps.get_index(index).filter(|_| !is_silent(platform)) else {
            return false;
        };
        let Some(violation) = qp.overlong_batch(platform.memory(), number, self.profile.max_tx_batch) else {
            return false;
        };
        platform.observer().warn(violation);
        self.enter_error_state(platform, number);
        true
    }

    #[cold]
    pub(crate) fn enter_error_state(&mut self, platform: &impl Platform, qp: QpNumber) {
        self.qps[&qp].state = QpState::Err;
        for request in self.requester.cancel(|request| request.wqe_info.qp == qp) {
            self.fail_wqe(platform, request.wqe_info, WcError::QpInError);
        }
        self.flush_rings(platform, qp);
    }

    /// Completes whatever is posted to a queue pair in ERR.
    #[cold]
    fn flush_rings(&mut self, platform: &impl Platform, number: QpNumber) -> bool {
        let sends = self.qps[&number].sends_posted(platform.memory(), number).unwrap_or(0);
        for _ in 0..sends {
            let wqe = &mut TxWqe::new_zeroed();
            let (wqe_info, _) = self.qps[&number].fetch_send(platform.memory(), number, wqe);
            self.fail_wqe(platform, wqe_info, WcError::QpInError);
        }
        let mut flushed = sends > 0;
        let config = self.qps[&number].config;
        // One ring's worth at most, however fast software posts.
        for _ in 0..config.receive_ring.entries {
            let Some(receive) = self.qps[&number].fetch_receive(platform, number, self.profile.max_rq_sge)
            else {
                break;
            };
            let cqe = Cqe { req_id: receive.req_id.into(), flags: Cqe::RECV_QUEUE, ..BLANK_CQE };
            self.count_event(platform, number, QpEvents::RECEIVE_ERROR);
            let failure =
                FailedWr { qp: number, subject: WrKind::Receive, peer: None, cause: WcError::QpInError };
            self.complete(platform, config.receive_cq, number, cqe, Some(failure));
            flushed = true;
        }
        flushed
    }

    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        platform: &impl Platform,
        cq: CqNumber,
        qp: QpNumber,
        mut cqe: Cqe,
        failure: Option<FailedWr>,
    ) {
        cqe.qp_num = qp.0.into();
        if let Some(failure) = failure {
            cqe.status = self.report_failure(platform, failure) as u8;
        }
        self.change_cq(
            cq,
            #[inline(always)]
            |cq| cq.push(platform, cqe),
        );
    }

    #[cold]
    fn report_failure(&self, platform: &impl Platform, mut failure: FailedWr) -> Status {
        if let WcError::Access(error) = &mut failure.cause {
            self.mrs.explain(platform, error);
        }
        platform.observer().failed(failure);
        failure.cause.status()
    }
}
