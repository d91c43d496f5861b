//! Finds the crashes among the events of a trace.

use std::collections::HashMap;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use softefa_fabric::telemetry::trace::{Event, What};
use softefa_fabric::telemetry::{CallKind, CallSite, Frame};

use super::symbols::{SourceLocation, Symbols, chain};
use super::text::process_name;

pub const FRAMES_SHOWN: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct Crash {
    pub time: u64,
    pub process: String,
    pub signal: i32,
    pub frames: Vec<SourceLocation>,
}

pub fn signal_name(number: i32) -> &'static str {
    Signal::try_from(number).map_or("a signal", Signal::as_str)
}

impl Crash {
    /// Returns the crashes in the order of time. A handler may raise a second signal, and only the first counts.
    pub fn all(events: &[Event], symbols: &mut Symbols) -> Vec<Self> {
        let (mut names, mut signals) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for Event { time, process, what } in events {
            match what {
                What::Attached { node, program, pid, .. } => {
                    names.insert(process, process_name(node, program, Some(*pid), false));
                }
                What::Signal(signal) => {
                    signals.entry(process).or_default().push((*time, *signal, Vec::new()))
                }
                // The C library's frames only deliver the signal, or call `main`.
                What::Frame { module, inode, address } if !module.contains("/libc.so") => {
                    if let Some((.., frames)) = signals.get_mut(process).and_then(|it| it.last_mut()) {
                        frames.push(Frame { module: module.to_string(), inode: *inode, address: *address });
                    }
                }
                What::Survived => drop(signals.get_mut(process).and_then(Vec::pop)),
                _ => {}
            }
        }
        let crash = |(process, signals): (_, Vec<_>)| {
            let (time, signal, mut frames): (_, _, Vec<_>) = signals.into_iter().next()?;
            frames.truncate(FRAMES_SHOWN);
            let site = CallSite { call_kind: CallKind::Called, frames, source_frames: Vec::new() };
            Some(Self { time, process: names.remove(process)?, signal, frames: symbols.site(&site, true) })
        };
        let mut crashes: Vec<_> = signals.into_iter().filter_map(crash).collect();
        crashes.sort_by_key(|it| it.time);
        crashes
    }

    pub fn lines(&self) -> Vec<String> {
        let headline = format!("{} crashed with {}", self.process, signal_name(self.signal));
        [headline]
            .into_iter()
            .chain((!self.frames.is_empty()).then(|| format!("  in {}", chain(&self.frames))))
            .collect()
    }
}
