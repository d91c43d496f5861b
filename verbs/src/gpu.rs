//! GPU memory, as the cards see it. The CUDA stand-in allocates it in an arena that the CPU may not
//! touch, and maps it one arena's length further on, where DMA finds it.

use std::sync::OnceLock;

use softefa_device_model::FindingKind;
use softefa_fabric::{FindingDetail, FindingKey};

use crate::Error;
use crate::kernel::{self, ProcessState};
use crate::node::Node;

pub(crate) const PAGE_SIZE: u64 = 64 << 10;

pub struct Arena {
    pub start: u64,
    pub length: u64,
    /// Whether the instance type has GPUDirect.
    pub is_reachable: bool,
}

static ARENA: OnceLock<Arena> = OnceLock::new();

/// From now on the process stays attached, so that it can count and report without an open device.
pub fn set_arena(node: &Node, arena: Arena) -> Result<(), Error> {
    let _ = ARENA.set(arena);
    kernel::stay_attached(node)
}

fn arena_with(address: u64) -> Option<&'static Arena> {
    ARENA.get().filter(|arena| address.wrapping_sub(arena.start) < arena.length)
}

/// Where a card reaches `address`, if that is a GPU's.
pub(crate) fn window_of(address: u64) -> Result<Option<u64>, Error> {
    match arena_with(address) {
        Some(Arena { is_reachable: false, .. }) => {
            Err(Error::Unpinnable { address, needed: "for cards, since this instance type has no GPUDirect" })
        }
        arena => Ok(arena.map(|arena| address + arena.length)),
    }
}

#[inline]
pub(crate) fn is_window(address: u64) -> bool {
    ARENA.get().is_some_and(|arena| address.wrapping_sub(arena.start + arena.length) < arena.length)
}

fn report(kind: FindingKind, message: impl FnOnce() -> String) {
    if let Ok(mut state) = ProcessState::lock()
        && let Some(engine) = state.engine()
    {
        engine.platform.diagnostics.record(FindingKey::of(kind), true, || FindingDetail {
            message: message(),
            ..FindingDetail::default()
        });
    }
}

/// Called in the signal handler. The fault is the program's own load or store, so no lock of libc's is held.
pub(crate) fn explain_fault(address: u64) {
    if arena_with(address).is_some() {
        report(FindingKind::GpuMemoryAccess, || {
            format!("the CPU touched {address:#x}, which is a GPU's memory")
        });
    }
}

pub fn report_unsupported(what: &str) {
    report(FindingKind::UnsupportedCuda, || format!("{what}, and the answer was \"not supported\""));
}

pub fn count_nvlink(bytes: u64) {
    if let Ok(mut state) = ProcessState::lock()
        && let Some(engine) = state.engine()
    {
        engine.stats(0).count_gpu(softefa_fabric::GpuCounter::Nvlink, bytes);
    }
}
