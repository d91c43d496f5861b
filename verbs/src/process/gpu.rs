//! What the CUDA stand-in asks of the process's state.

use softefa_device_model::error::FindingKind;
use softefa_fabric::telemetry::{CardOwner, FindingDetail, FindingKey, GpuCounter};

use super::{cpu_access, with_any_engine};
use crate::Error;
use crate::memory::gpu::{ARENA, Arena};
use crate::node::Node;

/// From now on the process stays attached, so that it can count and report without an open device.
pub fn set_arena(node: &Node, arena: Arena) -> Result<(), Error> {
    cpu_access::prepare_unwinder();
    let _ = ARENA.set(arena);
    super::stay_attached(node)
}

pub fn report_unsupported(what: &str) {
    let describe = || FindingDetail {
        message: format!("{what}, and the answer was \"not supported\""),
        ..FindingDetail::default()
    };
    with_any_engine(|engine| {
        engine.platform.diagnostics.record(FindingKey::of(FindingKind::UnsupportedCuda), true, describe);
    });
}

pub fn count_nvlink(bytes: u64) {
    with_any_engine(|engine| engine.stats(0).count_gpu(GpuCounter::Nvlink, bytes));
}
