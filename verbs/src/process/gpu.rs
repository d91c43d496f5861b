//! What the CUDA stand-in asks of the process's state. [`softefa_fabric::gpus::shim::Shim`] has the details.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use softefa_device_model::error::FindingKind;
use softefa_device_model::platform::Direction;
use softefa_fabric::gpus::shim::{CopyRanges, ProcessGpus, Route};
use softefa_fabric::telemetry::{CallKind, CardOwner, FindingDetail, FindingKey, GpuCounter, fingerprint};
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_os::stderr::say;
use softefa_os::sync::locked;

use super::with_any_engine;
use crate::diagnostics::backtrace::{Backtrace, RawBacktrace};
use crate::memory::gpu::{GPUS, HAS_STAND_IN, HOST_MRS, revoke};
use crate::memory::queued_copies::{self, Race};
use crate::node::Node;

pub fn loaded() {
    HAS_STAND_IN.store(true, Relaxed);
}

pub fn node() -> Option<(&'static FabricDir, &'static NodeName)> {
    Node::current().map(|node| (&node.fabric, &node.settings.node))
}

/// From now on the process stays attached, so that it can count and report without an open device.
pub fn attach(gpus: ProcessGpus) -> Option<bool> {
    RawBacktrace::prepare_for_signals();
    super::stay_attached(Node::current()?).map_err(say).ok()?;
    let _ = GPUS.set(gpus);
    with_any_engine(|engine| engine.port.is_checked())
}

pub fn unmapped(range: Range<u64>) {
    revoke(&range);
}

pub fn queued(number: u64, copy: &CopyRanges) {
    let trace = Backtrace::here();
    queued_copies::add(
        number,
        copy.clone(),
        Box::new(move || (trace.site(CallKind::Queued), trace.fingerprint())),
    );
}

pub fn dequeued(number: u64) {
    queued_copies::remove(number);
}

pub fn copying(copy: &CopyRanges, route: Route) {
    let length = copy.target.end - copy.target.start;
    let has_gpudirect = GPUS.get().is_some_and(|gpus| gpus.gpudirect);
    let is_registered = |address| locked(&HOST_MRS).overlapping(address..address + length).next().is_some();
    // The list of MRs is locked only under an engine's lock, which is held across a fork.
    with_any_engine(|engine| match route {
        Route::BetweenGpus => engine.stats(0).count_gpu(GpuCounter::Nvlink, length),
        Route::Host(address) if has_gpudirect && is_registered(address) => {
            engine.stats(0).count_gpu(GpuCounter::Staged, length)
        }
        Route::Host(_) => {}
    });
}

pub fn overtaking(copy: &CopyRanges) {
    let accesses = [(&copy.source, Direction::FromMemory), (&copy.target, Direction::ToMemory)];
    if let Some(race) = accesses.into_iter().find_map(|(range, access)| Race::with(range.clone(), access)) {
        with_any_engine(|engine| {
            engine.platform.diagnostics.record(race.key(), true, || race.detail(copy.call))
        });
    }
}

pub fn unsupported(what: &str) {
    let key = FindingKey { object: fingerprint(what), ..FindingKey::of(FindingKind::UnsupportedCuda) };
    let describe = || FindingDetail {
        message: format!("{what}, and the answer was \"not supported\""),
        ..FindingDetail::default()
    };
    with_any_engine(|engine| engine.platform.diagnostics.record(key, true, describe));
}
