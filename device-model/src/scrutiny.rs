//! Looking for misuse that a real card punishes silently, or only sometimes.

use std::collections::VecDeque;
use std::hash::Hasher;
use std::time::Duration;

use rustc_hash::FxHasher;

use crate::layout::{SendMeta, SendWqe};
use crate::region::{Sge, total_length};
use crate::requester::{Request, RequestId};
use crate::work_request::{Echo, LocalData};
use crate::{Access, Card, Host, Key, Mistake, Operation, shared_bytes};

/// How many requests in flight, or posted receives, each new one is compared with.
pub(crate) const NEIGHBOURS: usize = 16;

pub(crate) struct Scrutiny {
    hold: Duration,
    /// With the time at which each is due.
    held: VecDeque<(Duration, RequestId)>,
    recent_writes: VecDeque<RequestId>,
    /// Whether software reports what it has consumed to every CQ's doorbell.
    pub trusts_cq_doorbells: bool,
}

impl Card {
    /// Starts the checks. A card may read a buffer at any time before its completion, so each
    /// request now waits for [`Card::release_held`], or for as long as `hold`.
    pub fn scrutinize(&mut self, hold: Duration, trusts_cq_doorbells: bool) {
        let (held, recent_writes) = Default::default();
        self.scrutiny = Some(Scrutiny { hold, held, recent_writes, trusts_cq_doorbells });
    }

    /// Software is about to wait for completions.
    pub fn release_held(&mut self) {
        self.release_due(Duration::MAX);
    }

    pub(crate) fn holds_requests(&self) -> bool {
        self.scrutiny.as_ref().is_some_and(|it| !it.held.is_empty())
    }

    pub(crate) fn release_due(&mut self, now: Duration) {
        let Some(Scrutiny { held, .. }) = &mut self.scrutiny else { return };
        while let Some(&(_, id)) = held.front().filter(|(due, _)| *due <= now) {
            held.pop_front();
            self.requester.make_ready(id);
        }
    }

    pub(crate) fn inspect_and_hold(&mut self, host: &impl Host, id: RequestId, wqe: &SendWqe) {
        let digest = self.digest(host, &self.requester.requests[id]);
        self.requester.requests[id].digest = digest;
        let (requests, Some(scrutiny)) = (&self.requester.requests, &mut self.scrutiny) else { return };
        let request = &requests[id];
        if let Some(field) = reserved_field_in_use(wqe, request) {
            host.warn(Mistake::ReservedBits { qp: request.echo.qp, field });
        }
        if request.operation() == Operation::Write {
            let earlier = scrutiny.recent_writes.iter().filter_map(|&id| requests.get(id));
            let mut rivals = earlier.filter(|it| it.path.destination == request.path.destination);
            if let Some(address) = rivals.find_map(|it| it.remote().overlap(request.remote())) {
                host.warn(Mistake::OverlappingWrites { qp: request.echo.qp, address });
            }
            scrutiny.recent_writes.truncate(NEIGHBOURS - 1);
            scrutiny.recent_writes.push_front(id);
        }
        scrutiny.held.push_back((host.now() + scrutiny.hold, id));
    }

    /// Of the bytes that a request takes from memory.
    fn digest(&self, host: &impl Host, request: &Request) -> Option<u64> {
        let LocalData::Buffers(list) = &request.work.local else { return None };
        let length = (request.operation() != Operation::Read).then(|| total_length(list) as usize)?;
        let (view, mut hasher) = (self.regions.view(request.pd, Access::empty()), FxHasher::default());
        let mut buffer = [0; 4096];
        for offset in (0..length).step_by(buffer.len()) {
            let part = &mut buffer[..4096.min(length - offset)];
            view.peek(host.memory(), list, offset as u32, shared_bytes(part)).ok()?;
            hasher.write(part);
        }
        Some(hasher.finish())
    }

    #[cold]
    pub(crate) fn compare_digest(&self, host: &impl Host, request: &Request) {
        if let LocalData::Buffers([first, _]) = request.work.local
            && self.digest(host, request).is_some_and(|now| Some(now) != request.digest)
        {
            let Echo { qp, ordinal, length, .. } = request.echo;
            host.warn(Mistake::BufferChanged { qp, ordinal, length, address: first.address, key: first.key });
        }
    }

    pub(crate) fn look_for_users_of(&self, host: &impl Host, key: Key) {
        let uses_it = |request: &&Request| match &request.work.local {
            LocalData::Buffers(list) => list.iter().any(|sge| sge.length > 0 && sge.key == key),
            LocalData::Inline(_) => false,
        };
        let mut users = self.requester.requests.values().filter(uses_it);
        if let Some(first) = users.next() {
            host.warn(Mistake::EarlyDeregistration { key, qp: first.echo.qp, requests: 1 + users.count() });
        }
    }
}

impl Sge {
    /// The first address that both ranges have.
    pub(crate) fn overlap(self, other: Self) -> Option<u64> {
        let start = self.address.max(other.address);
        let covers = |sge: Self| start - sge.address < sge.length.into();
        (self.key == other.key && covers(self) && covers(other)).then_some(start)
    }
}

fn reserved_field_in_use(wqe: &SendWqe, request: &Request) -> Option<&'static str> {
    let SendMeta { ctrl2, reserved: [ctrl3, reserved], reserved2, length, .. } = wqe.meta;
    let buffers = match request.work.local {
        LocalData::Inline(_) => &[],
        _ => &wqe.data[usize::from(request.operation() != Operation::Send)..][..length.get().into()],
    };
    let fields = [
        ("ctrl2 of a WQE", ctrl2 & SendMeta::CTRL2_RESERVED != 0),
        ("ctrl3 of a WQE", ctrl3 & SendMeta::CTRL3_RESERVED != 0),
        ("padding of a WQE", reserved != 0 || reserved2 != [0; 6]),
        ("lkey of a WQE", buffers.iter().any(|buffer| buffer.key.get() >> Key::BITS != 0)),
    ];
    fields.into_iter().find_map(|(field, is_in_use)| is_in_use.then_some(field))
}
