//! The requests that have a packet ready, by path. Those of one path take turns, one packet each.

use std::collections::VecDeque;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::request::Path;
use crate::platform::RequestId;

#[derive(Default)]
pub(crate) struct Flows {
    /// A path is here only while it has requests, so an idle peer costs nothing.
    ready: IndexMap<Path, VecDeque<RequestId>, FxBuildHasher>,
    /// Empty queues are used again, so the data path soon stops allocating.
    spare: Vec<VecDeque<RequestId>>,
    /// Every flow found its route full at this [version](crate::platform::PacketPort::room_version).
    pub all_full_at: Option<u32>,
}

impl Flows {
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    pub fn push(&mut self, path: Path, request: RequestId) {
        self.all_full_at = None;
        self.ready.entry(path).or_insert_with(|| self.spare.pop().unwrap_or_default()).push_back(request);
    }

    pub fn path(&self, flow: usize) -> Option<&Path> {
        self.ready.get_index(flow).map(|(path, _)| path)
    }

    pub fn queue(&mut self, flow: usize) -> &mut VecDeque<RequestId> {
        &mut self.ready[flow]
    }

    /// Removes a flow that has been emptied. The last one takes its place.
    pub fn remove(&mut self, flow: usize) {
        self.spare.extend(self.ready.swap_remove_index(flow).map(|(_, queue)| queue));
    }

    pub fn retain(&mut self, is_live: impl Fn(RequestId) -> bool) {
        self.all_full_at = None;
        self.ready.values_mut().for_each(|queue| queue.retain(|&request| is_live(request)));
    }
}
