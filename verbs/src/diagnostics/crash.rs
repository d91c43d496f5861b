//! Puts the stack of a crash in the trace. The heap may be corrupt by then, so the handler does not use it.

use std::ffi::CStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use softefa_fabric::telemetry::trace::{Tracer, What};
use softefa_os::loader::with_module;
use softefa_os::pid::own_pid;
use softefa_os::sync::locked;
use softefa_os::trycopy::signal::{self, Crash};

use super::backtrace::RawBacktrace;

/// A language's runtime may handle millions of faults.
const MAX_HANDLED_SIGNALS: u32 = 16;
const PROGRAM: &CStr = c"/proc/self/exe";

/// Holds the tracer with the id of its process. It outlasts the devices, since many crashes come at teardown.
static TRACER: Mutex<Option<(i32, Arc<Tracer>)>> = Mutex::new(None);
static HANDLED_SIGNALS: AtomicU32 = AtomicU32::new(0);

pub fn watch(tracer: Arc<Tracer>) {
    RawBacktrace::prepare_for_signals();
    let earlier = locked(&TRACER).replace((own_pid(), tracer));
    // A forked child has not inherited its parent's mapping, and must not unmap it.
    std::mem::forget(earlier.filter(|&(pid, _)| pid != own_pid()));
    signal::watch_crashes(record);
}

pub fn record(crash: Crash) {
    let Ok(guard) = TRACER.try_lock() else { return };
    let Some((_, tracer)) = guard.as_ref().filter(|&&(pid, _)| pid == own_pid()) else { return };
    match crash {
        Crash::Signal { has_handler: true, .. }
            if HANDLED_SIGNALS.fetch_add(1, Relaxed) >= MAX_HANDLED_SIGNALS => {}
        Crash::Signal { number, .. } => {
            tracer.record(What::Signal(number));
            record_stack(tracer);
        }
        Crash::Survived if (1..=MAX_HANDLED_SIGNALS).contains(&HANDLED_SIGNALS.load(Relaxed)) => {
            tracer.record(What::Survived)
        }
        Crash::Survived => {}
    }
}

fn record_stack(tracer: &Tracer) {
    let own_base = with_module(record as *const () as usize, |_, base| base);
    let mut buffer = [0; 256];
    let length = rustix::fs::readlinkat_raw(rustix::fs::CWD, PROGRAM, &mut buffer[..]).unwrap_or(0);
    for &call in RawBacktrace::here().calls() {
        with_module(call, |name, base| {
            let (path, file) =
                if name.is_empty() { (&buffer[..length], PROGRAM) } else { (name.to_bytes(), name) };
            if Some(base) != own_base {
                let inode = rustix::fs::stat(file).map_or(0, |file| file.st_ino);
                tracer.record(What::Frame {
                    module: String::from_utf8_lossy(path),
                    inode,
                    address: (call - base) as u64,
                });
            }
        });
    }
}
