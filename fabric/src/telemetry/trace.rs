//! The events of a traced run, in memory that all its processes share.
//!
//! An event is there as soon as it has happened, so those before a crash or a `kill -9` are not lost. Each is
//! framed with COBS, so the gap that a dying process may leave spoils no other.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use az::SaturatingAs;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Gid;
use softefa_device_model::platform::CardEvent;
use softefa_os::clock;
use softefa_os::shm::{Others, Shared, copy_in, copy_out};
use zerocopy::FromBytes;

use super::findings::CallSite;
use crate::topology::{NodeName, ProcessId};

/// Each level includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u8)]
pub enum Detail {
    Crashes,
    Events,
    Sites,
}

#[derive(Serialize, Deserialize)]
pub struct Event<'a> {
    /// This is a time of [`clock`].
    pub time: u64,
    pub process: ProcessId,
    pub what: What<'a>,
}

/// A `card` is a position on the process's node. A `site` is a fingerprint, or zero if it is not known.
#[derive(Serialize, Deserialize)]
pub enum What<'a> {
    /// This is the first event of each process.
    Attached {
        node: NodeName,
        program: String,
        pid: u32,
        cards: Vec<Gid>,
    },
    OnCard {
        card: usize,
        event: CardEvent,
        site: u64,
    },
    PostingReceives {
        card: usize,
        site: u64,
    },
    Site(u64, CallSite),
    /// A rule with this text has come into force for the process.
    Rule(Cow<'a, str>),
    /// The process has got a signal that is usually fatal. The frames of its stack follow.
    Signal(i32),
    Frame {
        module: Cow<'a, str>,
        inode: u64,
        address: u64,
    },
    /// The process has dealt with the signal.
    Survived,
}

/// Keeps the first events that fit in so many bytes, and counts the rest.
#[derive(FromBytes)]
#[repr(C)]
struct Log<const BYTES: usize> {
    used: AtomicU64,
    dropped: AtomicU64,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> Log<BYTES> {
    fn append(&self, frame: &[u8]) {
        // The byte before each frame stays zero.
        let start: usize = self.used.fetch_add(frame.len() as u64 + 1, Relaxed).saturating_as();
        match self.bytes.get(start..).and_then(|rest| rest.get(1..=frame.len())) {
            Some(room) => copy_in(frame, room),
            None => _ = self.dropped.fetch_add(1, Relaxed),
        }
    }

    fn read(&self) -> Vec<Event<'static>> {
        let used = &self.bytes[..BYTES.min(self.used.load(Relaxed).saturating_as())];
        let mut bytes = vec![0; used.len()];
        copy_out(used, &mut bytes);
        bytes.split_mut(|&byte| byte == 0).filter_map(|frame| postcard::from_bytes_cobs(frame).ok()).collect()
    }
}

/// Traffic has a log of its own, so that it cannot crowd out the commands, nor those a crash.
#[derive(FromBytes)]
#[repr(C)]
struct Logs {
    detail: AtomicU8,
    processes: Log<{ 4 << 20 }>,
    commands: Log<{ 4 << 20 }>,
    traffic: Log<{ 16 << 20 }>,
}

/// The command's end of a trace.
pub struct Trace(Shared<Logs>);

impl Trace {
    /// Returns the descriptor for [`Tracer::open`] too.
    pub fn create(detail: Detail) -> io::Result<(Self, OwnedFd)> {
        let (logs, fd) = Shared::<Logs>::create("softefa-trace", Others::Write)?;
        logs.detail.store(detail as u8, Relaxed);
        Ok((Self(logs), fd))
    }

    /// Returns the events so far, in the order of time.
    pub fn events(&self) -> Vec<Event<'static>> {
        let Logs { processes, commands, traffic, .. } = &*self.0;
        let mut events: Vec<_> =
            [processes.read(), commands.read(), traffic.read()].into_iter().flatten().collect();
        events.sort_by_key(|it| it.time);
        events
    }

    pub fn dropped(&self) -> u64 {
        let Logs { processes, commands, traffic, .. } = &*self.0;
        [&processes.dropped, &commands.dropped, &traffic.dropped]
            .iter()
            .map(|it| it.load(Relaxed))
            .fold(0, u64::saturating_add)
    }
}

/// A process's end of a trace.
pub struct Tracer {
    logs: Shared<Logs>,
    process: ProcessId,
    pub detail: Detail,
}

impl Tracer {
    pub(crate) fn open(fd: impl AsFd, process: ProcessId) -> io::Result<Self> {
        let logs = Shared::<Logs>::map(fd, Others::Write)?;
        let detail = Detail::from_repr(logs.detail.load(Relaxed)).unwrap_or(Detail::Crashes);
        Ok(Self { logs, process, detail })
    }

    /// Takes no lock, and allocates only for a long event, so a signal handler may call it.
    pub fn record(&self, what: What) {
        let event = Event { time: clock::now(), process: self.process, what };
        let append = |frame: &[u8]| match event.what {
            What::OnCard { event: CardEvent::Command { .. }, .. } | What::Site(..) | What::Rule(_) => {
                self.logs.commands.append(frame)
            }
            What::OnCard { .. } | What::PostingReceives { .. } => self.logs.traffic.append(frame),
            _ => self.logs.processes.append(frame),
        };
        if let Ok(frame) = postcard::to_slice_cobs(&event, &mut [0; 512]) {
            append(frame);
        } else if let Ok(frame) = postcard::to_stdvec_cobs(&event) {
            append(&frame);
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn half_an_event_spoils_no_other_and_a_full_log_counts_what_it_drops() {
        let frame = |time| {
            postcard::to_stdvec_cobs(&Event { time, process: ProcessId(1), what: What::Signal(6) }).unwrap()
        };
        let log = Log::<20>::new_zeroed();
        log.append(&frame(1)[..3]);
        (2..=5).for_each(|time| log.append(&frame(time)));
        assert_eq!(log.read().iter().map(|it| it.time).collect::<Vec<_>>(), [2, 3]);
        assert_eq!(log.dropped.load(Relaxed), 2);
    }
}
