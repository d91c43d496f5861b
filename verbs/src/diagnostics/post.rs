//! The `wr_id`s that a post hook has seen. A WQE has room for a whole one only with 64-bit request ids.

use std::cell::Cell;

use softefa_device_model::abi::QpNumber;
use softefa_device_model::platform::Fetch;

/// The call that has just rung a send doorbell, while its thread steps the engine.
#[derive(Default)]
pub(crate) struct Post {
    qp: Option<QpNumber>,
    ids: Ids,
    /// Keeps its capacity from one list to the next.
    list: Vec<u64>,
    /// This is the ordinal of the call's first request, once the card has fetched it.
    first: Cell<Option<u64>>,
}

#[derive(Default)]
enum Ids {
    /// `ibv_post_send` shows all of its ids, which are in [`Post::list`].
    #[default]
    List,
    /// `ibv_wr_complete` shows only the id of the last request.
    Last(u64),
}

impl Post {
    pub fn begin_list(&mut self, qp: QpNumber, wr_ids: impl Iterator<Item = u64>) {
        self.list.clear();
        self.list.extend(wr_ids);
        (self.qp, self.ids) = (Some(qp), Ids::List);
        self.first.set(None);
    }

    #[inline]
    pub fn begin_batch(&mut self, qp: QpNumber, last_wr_id: u64) {
        (self.qp, self.ids) = (Some(qp), Ids::Last(last_wr_id));
        self.first.set(None);
    }

    #[inline]
    pub fn end(&mut self) {
        self.qp = None;
    }

    #[inline]
    pub fn wr_id(&self, Fetch { qp, ordinal, position, posted }: Fetch) -> Option<u64> {
        // Another thread may have posted to the same QP, and then there is no telling whose request this is.
        let is_mixed = matches!(self.ids, Ids::List) && self.list.len() != posted as usize;
        if self.qp != Some(qp) || is_mixed {
            return None;
        }
        let first = self.first.get().unwrap_or(ordinal);
        self.first.set(Some(first));
        // The same goes for a doorbell that is rung while this thread steps.
        if first + u64::from(position) != ordinal {
            return None;
        }
        match self.ids {
            Ids::List => Some(self.list[position as usize]),
            Ids::Last(id) => (position + 1 == posted).then_some(id),
        }
    }

    pub fn has(&self, qp: QpNumber, ordinal: u64) -> bool {
        self.qp == Some(qp) && self.first.get().is_some_and(|first| first <= ordinal)
    }
}
