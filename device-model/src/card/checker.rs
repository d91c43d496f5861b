//! Looks for misuse that a real card punishes silently, or only sometimes.

use std::collections::VecDeque;
use std::time::Duration;

use super::Card;
use crate::abi::io::{TxMetaDesc, TxWqe};
use crate::abi::{CqNumber, Key, Operation};
use crate::error::Violation;
use crate::objects::{CompletionQueue, LocalData, Polled, Request};
use crate::platform::{Observer, Platform, RequestId, Transit};

/// Each new request or receive is compared with this many others that are outstanding.
pub(crate) const OVERLAP_WINDOW: usize = 16;
/// A card with outstanding requests asks for a step this often, to compare a part of their buffers.
const COMPARISON_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Checker {
    hold: Duration,
    /// These requests are held back, each until the time beside it.
    held: VecDeque<(Duration, RequestId)>,
    recent_writes: VecDeque<RequestId>,
    /// These requests take turns to have their buffers compared.
    pub watched: VecDeque<RequestId>,
}

impl Checker {
    /// Returns when the next request is to be released, or else the next buffer compared.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let comparison = (!self.watched.is_empty()).then_some(now + COMPARISON_INTERVAL);
        comparison.into_iter().chain(self.held.front().map(|&(due, _)| due)).min()
    }
}

impl Card {
    /// Starts the checks. A card may read a buffer at any time before its completion, so each
    /// request now waits for [`Card::release_held`], or for as long as `hold`.
    pub fn enable_checks(&mut self, hold: Duration) {
        self.checker = Some(Checker {
            hold,
            held: VecDeque::new(),
            recent_writes: VecDeque::new(),
            watched: VecDeque::new(),
        });
        self.cqs.values_mut().for_each(CompletionQueue::enable_checks);
    }

    /// Changes how long a request waits for [`Card::release_held`].
    pub fn set_hold(&mut self, hold: Duration) {
        if let Some(checker) = &mut self.checker {
            checker.hold = hold;
        }
    }

    /// Reports that software is about to poll `cq`. Whoever reports one poll of a CQ must report them all.
    pub fn begin_poll(&mut self, cq: CqNumber) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.begin_poll();
        }
    }

    pub fn end_poll(&mut self, cq: CqNumber, polled: Polled) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.end_poll(polled);
        }
    }

    /// Releases the held requests, because software is about to wait for completions.
    pub fn release_held(&mut self) {
        self.release_due(Duration::MAX);
    }

    /// Does the checker's part of a step.
    #[cold]
    pub(crate) fn step_checker(&mut self, platform: &impl Platform, fabric: &impl Transit) {
        if self.checker.as_ref().is_some_and(|it| !it.held.is_empty()) {
            self.release_due(platform.now());
        }
        self.inspect_next_buffer(platform, fabric);
    }

    fn release_due(&mut self, now: Duration) {
        let Some(Checker { held, .. }) = &mut self.checker else { return };
        while let Some(&(_, id)) = held.front().filter(|(due, _)| *due <= now) {
            held.pop_front();
            self.requester.make_ready(id);
        }
    }

    pub(crate) fn inspect_and_hold(&mut self, platform: &impl Platform, id: RequestId, wqe: &TxWqe) {
        let watch = self.watch(platform, &self.requester.requests[id]);
        self.requester.requests[id].watch = Some(Box::new(watch));
        let Some(checker) = &mut self.checker else { return };
        let requests = &self.requester.requests;
        let request = &requests[id];
        if let Some(field) = reserved_field_in_use(wqe, request) {
            platform.observer().warn(Violation::ReservedBits { qp: request.wqe_info.qp, field });
        }
        if request.operation() == Operation::Write {
            let earlier = checker.recent_writes.iter().filter_map(|&id| requests.get(id));
            let mut others = earlier.filter(|it| it.path.destination == request.path.destination);
            if let Some(address) = others.find_map(|it| it.remote().overlap(request.remote())) {
                platform.observer().warn(Violation::OverlappingWrites { qp: request.wqe_info.qp, address });
            }
            checker.recent_writes.truncate(OVERLAP_WINDOW - 1);
            checker.recent_writes.push_front(id);
        }
        checker.held.push_back((platform.now() + checker.hold, id));
        checker.watched.push_back(id);
    }
}

/// Looks only at the bits that `efa_io_defs.h` marks as MBZ. It asks nothing of the padding.
fn reserved_field_in_use(wqe: &TxWqe, request: &Request) -> Option<&'static str> {
    let TxMetaDesc { ctrl2, ctrl3, length, .. } = wqe.meta;
    let buffers = match request.work.local {
        LocalData::Inline(_) => &[],
        _ => &wqe.data[usize::from(request.operation() != Operation::Send)..][..length.get().into()],
    };
    let fields = [
        ("ctrl2 of a WQE", ctrl2 & TxMetaDesc::CTRL2_RESERVED != 0),
        ("ctrl3 of a WQE", ctrl3 & TxMetaDesc::CTRL3_RESERVED != 0),
        ("lkey of a WQE", buffers.iter().any(|buffer| buffer.key.get() >> Key::BITS != 0)),
    ];
    fields.into_iter().find_map(|(field, is_in_use)| is_in_use.then_some(field))
}
