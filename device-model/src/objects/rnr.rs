//! Requests that found no receive posted, and wait to be sent again.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::abi::{Gid, QpNumber};
use crate::platform::RequestId;

const RETRY_INTERVAL: Duration = Duration::from_micros(100);

/// How often a queue pair sends again after "receiver not ready".
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RnrRetry(pub u8);

impl RnrRetry {
    pub const ENDLESS: Self = Self(7);
}

/// A sending and a receiving queue pair.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct QpFlow {
    pub source: QpNumber,
    pub destination: Gid,
    pub dest_qp: QpNumber,
}

enum Due {
    Request(RequestId),
    Probe(QpFlow),
}

/// A request with counted retries has a timer of its own. Endless ones are parked by [`QpFlow`], and only one
/// of each flow probes: thousands retrying at once would crowd out other queue pairs.
#[derive(Default)]
pub(crate) struct RnrQueue {
    /// These are in order of time, because the interval is constant.
    timers: VecDeque<(Duration, Due)>,
    /// Each entry has exactly one timer.
    parked: FxHashMap<QpFlow, VecDeque<RequestId>>,
}

impl RnrQueue {
    pub fn is_empty(&self) -> bool {
        self.timers.is_empty()
    }

    pub fn retry_later(&mut self, now: Duration, request: RequestId) {
        self.timers.push_back((now + RETRY_INTERVAL, Due::Request(request)));
    }

    /// Parks a request. One that was parked before keeps its place at the front.
    pub fn park(&mut self, now: Duration, qp_flow: QpFlow, request: RequestId, again: bool) {
        let parked = self.parked.entry(qp_flow).or_insert_with(|| {
            self.timers.push_back((now + RETRY_INTERVAL, Due::Probe(qp_flow)));
            VecDeque::new()
        });
        if again { parked.push_front(request) } else { parked.push_back(request) }
    }

    /// Returns the next request parked in `qp_flow`, to be sent without waiting for the timer.
    pub fn unpark(&mut self, qp_flow: QpFlow) -> Option<RequestId> {
        self.parked.get_mut(&qp_flow)?.pop_front()
    }

    pub fn next_due(&mut self, now: Duration) -> Option<RequestId> {
        while self.timers.front()?.0 <= now {
            match self.timers.pop_front()?.1 {
                Due::Request(request) => return Some(request),
                Due::Probe(qp_flow) => {
                    if let Some(request) = self.unpark(qp_flow) {
                        self.timers.push_back((now + RETRY_INTERVAL, Due::Probe(qp_flow)));
                        return Some(request);
                    }
                    self.parked.remove(&qp_flow);
                }
            }
        }
        None
    }

    /// Forgets parked requests that have ended, so that they do not use up probes.
    pub fn retain(&mut self, is_live: impl Fn(RequestId) -> bool) {
        for parked in self.parked.values_mut() {
            parked.retain(|&request| is_live(request));
        }
    }
}
