//! What the command does about a panic, beyond what [`softefa_os::panic`] does for every process.

use std::path::PathBuf;
use std::sync::OnceLock;

use softefa_os::fifo::Topic;

use super::supervisor;

static ENCLOSING_RUN: OnceLock<PathBuf> = OnceLock::new();

/// Names the scratch directory of the run that this process is part of: as a stand-in, as a guest's
/// launcher, or as a run within a run.
pub fn set_enclosing_run(scratch: PathBuf) {
    let _ = ENCLOSING_RUN.set(scratch);
}

pub fn tell_enclosing_run() {
    if let Some(scratch) = ENCLOSING_RUN.get() {
        Topic::Panics.post(scratch, [b"!"]);
    }
}

/// Runs in the panic hook, on whichever thread has panicked.
pub fn clean_up() {
    supervisor::end_all_after_panic();
    tell_enclosing_run();
}
