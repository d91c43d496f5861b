//! Requests that found no receive posted, and wait to be sent again.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use az::Az;
use rustc_hash::FxHashMap;

use crate::abi::{Gid, QpNumber};
use crate::platform::RequestId;

const RETRY_INTERVAL: Duration = Duration::from_micros(100);
/// The interval between a flow's probes doubles after this many, up to 25.6 ms.
const PROBES_PER_DOUBLING: u32 = 2;
const MAX_DOUBLINGS: u32 = 8;

/// How often a queue pair sends again after "receiver not ready".
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RnrRetry(pub u8);

impl RnrRetry {
    pub const ENDLESS: Self = Self(7);
}

/// A sending and a receiving queue pair.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QpFlow {
    pub source: QpNumber,
    pub destination: Gid,
    pub dest_qp: QpNumber,
}

#[derive(Default)]
struct Parked {
    requests: VecDeque<RequestId>,
    /// Counts the probes since one last found a receive.
    probes: u32,
    due: Duration,
}

impl Parked {
    /// Sets the time of the next probe. It is a multiple of the interval, so that all flows which have
    /// waited long share one wake-up.
    fn schedule(&mut self, now: Duration) -> Duration {
        let interval = RETRY_INTERVAL * (1 << (self.probes / PROBES_PER_DOUBLING).min(MAX_DOUBLINGS));
        let past_multiple = if self.probes == 0 { 0 } else { now.as_nanos() % interval.as_nanos() };
        self.due = now + interval - Duration::from_nanos(past_multiple.az());
        self.due
    }
}

/// A request with counted retries has a timer of its own. Endless ones are parked by [`QpFlow`], and only one
/// of each flow probes: thousands retrying at once would crowd out other queue pairs.
#[derive(Default)]
pub(crate) struct RnrQueue {
    /// These are in order of time, because their interval is constant.
    retries: VecDeque<(Duration, RequestId)>,
    parked: FxHashMap<QpFlow, Parked>,
    /// A timer counts only if it has its flow's [`Parked::due`].
    probes: BinaryHeap<Reverse<(Duration, QpFlow)>>,
}

impl RnrQueue {
    pub fn is_empty(&self) -> bool {
        self.retries.is_empty() && self.probes.is_empty()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let probe = self.probes.peek().map(|&Reverse((due, _))| due);
        probe.into_iter().chain(self.retries.front().map(|&(due, _)| due)).min()
    }

    pub fn retry_later(&mut self, now: Duration, request: RequestId) {
        self.retries.push_back((now + RETRY_INTERVAL, request));
    }

    /// Parks a request. One that was parked before keeps its place at the front.
    pub fn park(&mut self, now: Duration, qp_flow: QpFlow, request: RequestId, again: bool) {
        let Parked { requests, .. } = self.parked.entry(qp_flow).or_insert_with(|| {
            let mut parked = Parked::default();
            self.probes.push(Reverse((parked.schedule(now), qp_flow)));
            parked
        });
        if again { requests.push_front(request) } else { requests.push_back(request) }
    }

    /// Ends the back-off of a flow in which a request has ended, and returns its next parked request.
    pub fn unpark(&mut self, now: Duration, qp_flow: QpFlow) -> Option<RequestId> {
        let parked = self.parked.get_mut(&qp_flow)?;
        if std::mem::take(&mut parked.probes) >= PROBES_PER_DOUBLING {
            self.probes.push(Reverse((parked.schedule(now), qp_flow)));
        }
        parked.requests.pop_front()
    }

    pub fn next_due(&mut self, now: Duration) -> Option<RequestId> {
        if self.retries.front().is_some_and(|&(due, _)| due <= now) {
            return self.retries.pop_front().map(|(_, request)| request);
        }
        while let Some(&Reverse((due, qp_flow))) = self.probes.peek().filter(|timer| timer.0.0 <= now) {
            self.probes.pop();
            let Some(parked) = self.parked.get_mut(&qp_flow).filter(|it| it.due == due) else { continue };
            if let Some(request) = parked.requests.pop_front() {
                parked.probes = parked.probes.saturating_add(1);
                self.probes.push(Reverse((parked.schedule(now), qp_flow)));
                return Some(request);
            }
            self.parked.remove(&qp_flow);
        }
        None
    }

    /// Forgets parked requests that have ended, so that they do not use up probes.
    pub fn retain(&mut self, is_live: impl Fn(RequestId) -> bool) {
        for parked in self.parked.values_mut() {
            parked.requests.retain(|&request| is_live(request));
        }
    }
}
