//! Tells the cards what each poll takes from a CQ, so that `--check` can find an overflow. ThreadSanitizer
//! hears of completions here too.

pub use softefa_device_model::objects::Polled;
use softefa_os::tsan;

use crate::engine::{EngineId, table};

pub fn are_counted(engine: EngineId) -> bool {
    tsan::is_present() || table::with(engine, |engine| engine.port.is_checked()) == Some(true)
}

/// Reports that the caller is about to poll the CQ that the library knows as `cookie`.
pub fn begin(engine: EngineId, cookie: u64) {
    table::with(engine, |engine| engine.find_cq(cookie).map(|(card, _, cq)| card.begin_poll(cq)));
}

pub fn end(engine: EngineId, cookie: u64, polled: Polled) {
    if !matches!(polled, Polled::Exactly(0)) {
        tsan::after_completion();
    }
    table::with(engine, |engine| engine.find_cq(cookie).map(|(card, _, cq)| card.end_poll(cq, polled)));
}
