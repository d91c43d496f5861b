//! Looks for what software does to a request's buffers, MR or AH while the request still needs them.
//!
//! A request needs them until its target has all its bytes, and not until its completion. libfabric, for one,
//! frees a buffer when the peer says that it has the message, and that can be long before a lost ACK is
//! repeated. So each check first sees what software has done, and then makes sure that the target still lacks
//! something. Where that is in doubt nothing is reported, unless a packet later has to be read again.

use std::hash::Hasher;
use std::ops::Range;

use az::Az;
use rustc_hash::FxHasher;

use super::Card;
use crate::abi::{Access, AhNumber, Key, Operation};
use crate::error::{AccessError, Violation};
use crate::objects::{LocalData, Request, Watch, WqeInfo};
use crate::platform::{Observer, Platform, RequestId, Transit, TxContext, shared_bytes};

/// A buffer is hashed in chunks of this many bytes, so that a packet needs to check only its own.
const CHUNK: usize = 4096;
/// A step compares this many chunks of one request.
const CHUNKS_PER_STEP: usize = 2;

impl Card {
    /// Hashes the bytes that a request takes from memory.
    pub(super) fn watch(&self, platform: &impl Platform, request: &Request) -> Watch {
        let length = if request.operation() == Operation::Read { 0 } else { request.header().total_length };
        let chunks = 0..(length as usize).div_ceil(CHUNK);
        let digests = chunks.map_while(|chunk| self.digest(platform, request, chunk)).collect();
        Watch { digests, ..Watch::default() }
    }

    fn digest(&self, platform: &impl Platform, request: &Request, chunk: usize) -> Option<u64> {
        let LocalData::Buffers(list) = &request.work.local else { return None };
        let offset = chunk * CHUNK;
        let mut buffer = [0; CHUNK];
        let bytes = &mut buffer[..CHUNK.min(request.header().total_length as usize - offset)];
        let view = self.mrs.view(request.pd, Access::empty());
        view.peek(platform.memory(), list, offset.az(), shared_bytes(bytes)).ok()?;
        let mut hasher = FxHasher::default();
        hasher.write(bytes);
        Some(hasher.finish())
    }

    /// Returns whether one of the chunks has changed, unless the request has been reported already.
    fn has_changed(&self, platform: &impl Platform, request: &Request, chunks: Range<usize>) -> bool {
        let Some(watch) = request.watch.as_ref().filter(|it| !it.is_reported.get()) else { return false };
        let mut posted = chunks.map_while(|chunk| Some((chunk, *watch.digests.get(chunk)?)));
        posted.any(|(chunk, then)| self.digest(platform, request, chunk).is_some_and(|now| now != then))
    }

    /// Checks a packet that has just been read from memory, and that the target does not have.
    #[cold]
    pub(super) fn inspect_packet(&self, platform: &impl Platform, context: TxContext) {
        let request = &self.requester.requests[context.request];
        let (start, end) = (context.offset as usize, (context.offset + context.length) as usize);
        let is_last = end == request.header().total_length as usize && request.rnr_retries == 0;
        let chunks = if is_last { 0 } else { start / CHUNK }..end.div_ceil(CHUNK);
        if context.length > 0 && self.has_changed(platform, request, chunks) {
            report_change(platform, request);
        }
    }

    /// Checks a packet that the target does not have, and that could not be read from memory.
    #[cold]
    pub(super) fn inspect_failed_read(platform: &impl Platform, request: &Request, error: AccessError) {
        if let (Some(watch), AccessError::UnknownKey(key)) = (&request.watch, error)
            && !watch.is_reported.replace(true)
        {
            let qp = request.wqe_info.qp;
            platform.observer().warn(Violation::EarlyDeregistration { key, qp, requests: 1 });
        }
    }

    /// Compares the next part of the next request's buffers. This finds a change while packets wait in the
    /// fabric.
    pub(super) fn inspect_next_buffer(&mut self, platform: &impl Platform, fabric: &impl Transit) {
        let Some(checker) = &mut self.checker else { return };
        let requests = &mut self.requester.requests;
        let mut turns = std::iter::from_fn(|| checker.watched.pop_front());
        let Some(id) = turns.find(|&id| requests.contains_key(id)) else { return };
        checker.watched.push_back(id);
        let Some(watch) = &mut requests[id].watch else { return };
        let first = if watch.next_chunk < watch.digests.len() { watch.next_chunk } else { 0 };
        watch.next_chunk = first + CHUNKS_PER_STEP;

        let request = &self.requester.requests[id];
        if self.has_changed(platform, request, first..first + CHUNKS_PER_STEP)
            && self.is_undelivered(fabric, id)
        {
            report_change(platform, request);
        }
    }

    /// Returns whether some part of a request has certainly not reached its destination.
    fn is_undelivered(&self, fabric: &impl Transit, id: RequestId) -> bool {
        let request = &self.requester.requests[id];
        let is_unsent = request.bytes_left() > 0 || request.packets_in_flight == 0 && !request.any_acked;
        if is_unsent || request.operation() == Operation::Read {
            return true;
        }
        let unacked = &self.requester.unacked;
        // The empty packet that ends a write carries nothing that the target could miss.
        let is_needed = |packet: TxContext| {
            packet.request == id
                && (packet.length > 0 || !request.needs_final_packet)
                && !unacked.may_have_arrived(packet)
        };
        unacked.awaiting_retransmission().any(is_needed)
            || request.path.route.is_some_and(|route| fabric.is_on_its_way(route, is_needed))
    }

    fn undelivered(&self, fabric: &impl Transit, matches: impl Fn(&Request) -> bool) -> Vec<&Request> {
        let requests = self.requester.requests.iter().map(|(id, request)| (id, &**request));
        let found = requests.filter(|&(id, request)| matches(request) && self.is_undelivered(fabric, id));
        found.map(|(_, request)| request).collect()
    }

    pub(super) fn warn_if_mr_is_needed(&self, platform: &impl Platform, fabric: &impl Transit, key: Key) {
        let users = self.undelivered(fabric, |request| match &request.work.local {
            LocalData::Buffers(list) => list.iter().any(|sge| sge.length > 0 && sge.key == key),
            LocalData::Inline(_) => false,
        });
        for watch in users.iter().filter_map(|request| request.watch.as_ref()) {
            watch.is_reported.set(true);
        }
        if let Some(first) = users.first() {
            let (qp, requests) = (first.wqe_info.qp, users.len());
            platform.observer().warn(Violation::EarlyDeregistration { key, qp, requests });
        }
    }

    pub(super) fn warn_if_ah_is_needed(&self, platform: &impl Platform, fabric: &impl Transit, ah: AhNumber) {
        let users = self.undelivered(fabric, |request| request.ah() == ah);
        if let Some(first) = users.first() {
            let (qp, requests) = (first.wqe_info.qp, users.len());
            platform.observer().warn(Violation::EarlyAhDestruction { ah, qp, requests });
        }
    }
}

fn report_change(platform: &impl Platform, request: &Request) {
    let (Some(watch), LocalData::Buffers([first, _])) = (&request.watch, &request.work.local) else { return };
    watch.is_reported.set(true);
    let WqeInfo { qp, length, .. } = request.wqe_info;
    platform.observer().warn(Violation::BufferChanged {
        qp,
        request: request.wqe_info.name(),
        length,
        address: first.address,
        key: first.key,
    });
}
