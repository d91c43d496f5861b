//! Looks for misuse that a real card punishes silently, or only sometimes.

use std::collections::VecDeque;
use std::hash::Hasher;
use std::time::Duration;

use az::Az;
use rustc_hash::FxHasher;

use super::Card;
use crate::abi::io::{TxMetaDesc, TxWqe};
use crate::abi::{Access, Key, Operation};
use crate::error::Violation;
use crate::objects::{LocalData, Request, WqeInfo, total_length};
use crate::platform::{Observer, Platform, RequestId, shared_bytes};

/// Each new request or receive is compared with this many others that are outstanding.
pub(crate) const OVERLAP_WINDOW: usize = 16;
const DIGEST_CHUNK: usize = 4096;

pub(crate) struct Checker {
    hold: Duration,
    /// These requests are held back, each until the time beside it.
    held: VecDeque<(Duration, RequestId)>,
    recent_writes: VecDeque<RequestId>,
    /// This is set if software reports what it has consumed to every CQ's doorbell.
    pub trusts_cq_doorbells: bool,
}

impl Card {
    /// Starts the checks. A card may read a buffer at any time before its completion, so each
    /// request now waits for [`Card::release_held`], or for as long as `hold`.
    pub fn enable_checks(&mut self, hold: Duration, trusts_cq_doorbells: bool) {
        self.checker = Some(Checker {
            hold,
            held: VecDeque::new(),
            recent_writes: VecDeque::new(),
            trusts_cq_doorbells,
        });
    }

    /// Releases the held requests, because software is about to wait for completions.
    pub fn release_held(&mut self) {
        self.release_due(Duration::MAX);
    }

    pub(crate) fn holds_requests(&self) -> bool {
        self.checker.as_ref().is_some_and(|it| !it.held.is_empty())
    }

    pub(crate) fn release_due(&mut self, now: Duration) {
        let Some(Checker { held, .. }) = &mut self.checker else { return };
        while let Some(&(_, id)) = held.front().filter(|(due, _)| *due <= now) {
            held.pop_front();
            self.requester.make_ready(id);
        }
    }

    pub(crate) fn inspect_and_hold(&mut self, platform: &impl Platform, id: RequestId, wqe: &TxWqe) {
        let digest = self.digest(platform, &self.requester.requests[id]);
        self.requester.requests[id].digest = digest;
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
    }

    /// Hashes the bytes that a request takes from memory.
    fn digest(&self, platform: &impl Platform, request: &Request) -> Option<u64> {
        let LocalData::Buffers(list) = &request.work.local else { return None };
        if request.operation() == Operation::Read {
            return None;
        }
        let length: usize = total_length(list).az();
        let view = self.mrs.view(request.pd, Access::empty());
        let mut hasher = FxHasher::default();
        let mut buffer = [0; DIGEST_CHUNK];
        for offset in (0..length).step_by(DIGEST_CHUNK) {
            let part = &mut buffer[..DIGEST_CHUNK.min(length - offset)];
            view.peek(platform.memory(), list, offset.az(), shared_bytes(part)).ok()?;
            hasher.write(part);
        }
        Some(hasher.finish())
    }

    #[cold]
    pub(crate) fn compare_digest(&self, platform: &impl Platform, request: &Request) {
        if let LocalData::Buffers([first, _]) = request.work.local
            && self.digest(platform, request).is_some_and(|now| Some(now) != request.digest)
        {
            let WqeInfo { qp, length, .. } = request.wqe_info;
            platform.observer().warn(Violation::BufferChanged {
                qp,
                request: request.wqe_info.name(),
                length,
                address: first.address,
                key: first.key,
            });
        }
    }

    pub(crate) fn warn_if_in_use(&self, platform: &impl Platform, key: Key) {
        let uses_it = |request: &&Request| match &request.work.local {
            LocalData::Buffers(list) => list.iter().any(|sge| sge.length > 0 && sge.key == key),
            LocalData::Inline(_) => false,
        };
        let mut users = self.requester.requests.values().filter(uses_it);
        if let Some(first) = users.next() {
            platform.observer().warn(Violation::EarlyDeregistration {
                key,
                qp: first.wqe_info.qp,
                requests: 1 + users.count(),
            });
        }
    }
}

fn reserved_field_in_use(wqe: &TxWqe, request: &Request) -> Option<&'static str> {
    let TxMetaDesc { ctrl2, ctrl3, reserved, reserved2, length, .. } = wqe.meta;
    let buffers = match request.work.local {
        LocalData::Inline(_) => &[],
        _ => &wqe.data[usize::from(request.operation() != Operation::Send)..][..length.get().into()],
    };
    let fields = [
        ("ctrl2 of a WQE", ctrl2 & TxMetaDesc::CTRL2_RESERVED != 0),
        ("ctrl3 of a WQE", ctrl3 & TxMetaDesc::CTRL3_RESERVED != 0),
        ("padding of a WQE", reserved != 0 || reserved2 != [0; 6]),
        ("lkey of a WQE", buffers.iter().any(|buffer| buffer.key.get() >> Key::BITS != 0)),
    ];
    fields.into_iter().find_map(|(field, is_in_use)| is_in_use.then_some(field))
}
