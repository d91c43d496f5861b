//! What the CUDA stand-in asks of the process's state.

use softefa_device_model::error::FindingKind;
use softefa_fabric::telemetry::{CardOwner, FindingDetail, FindingKey};

use super::ProcessState;
use crate::Error;
use crate::memory::gpu::{ARENA, Arena, arena_with};
use crate::node::Node;

/// From now on the process stays attached, so that it can count and report without an open device.
pub fn set_arena(node: &Node, arena: Arena) -> Result<(), Error> {
    let _ = ARENA.set(arena);
    super::stay_attached(node)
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
        engine.stats(0).count_gpu(softefa_fabric::telemetry::GpuCounter::Nvlink, bytes);
    }
}
