//! Tells the cards what each poll takes from a CQ, so that `--check` can find an overflow.

pub use softefa_device_model::objects::Polled;

use super::with_engine;

pub fn are_counted() -> bool {
    with_engine(|engine| engine.port.is_checked()) == Some(true)
}

/// Reports that the caller is about to poll the CQ that the library knows as `cookie`.
pub fn begin(cookie: u64) {
    with_engine(|engine| engine.checked_cq(cookie).map(|(card, cq)| card.begin_poll(cq)));
}

pub fn end(cookie: u64, polled: Polled) {
    with_engine(|engine| engine.checked_cq(cookie).map(|(card, cq)| card.end_poll(cq, polled)));
}
