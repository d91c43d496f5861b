//! Tells the run that this process belongs to of a panic in the shim, or of a way around the shim.

use std::path::Path;
use std::sync::OnceLock;

use softefa_os::fifo::Topic;
use softefa_os::{loader, panic};

/// The run's directory is the one that holds this library. It is looked up in advance, because `dladdr`
/// takes the loader's lock, which another thread may hold while it waits for the one that panics.
static RUN_DIRECTORY: OnceLock<Option<&Path>> = OnceLock::new();

on_load!(install_panic_hook());

/// Runs in every program, so it neither allocates nor makes a system call. Only the first call counts.
#[inline]
pub fn install_panic_hook() {
    RUN_DIRECTORY.get_or_init(|| {
        panic::install_hook();
        panic::set_cleanup(|| post(Topic::Panics, [b"!"]));
        loader::own_path()?.parent()
    });
}

pub fn post<const N: usize>(topic: Topic, parts: [&[u8]; N]) {
    if let Some(Some(directory)) = RUN_DIRECTORY.get() {
        topic.post(directory, parts);
    }
}
