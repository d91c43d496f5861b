//! A completion channel: a pipe, so that `read`, `poll` and `epoll` need no wrapper.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use az::Az;
use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags};
use rustix::pipe::PipeFlags;
use softefa_os::file_id::FileId;
use softefa_os::private_fd::PrivateFd;

use crate::Error;
use crate::error::Step;

/// An event is the eight bytes that the library gave when it made the CQ.
pub(crate) struct Channel {
    /// The pipe is reopened for both directions, so it never blocks or raises SIGPIPE, and the program's own
    /// O_NONBLOCK stays the program's.
    pipe: PrivateFd,
}

impl Channel {
    /// Returns the channel and the program's end of the pipe.
    pub fn create() -> Result<(Self, OwnedFd), Error> {
        let (reader, _) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).step("make a completion channel")?;
        let path = format!("/proc/thread-self/fd/{}", reader.as_raw_fd());
        let pipe = rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let pipe = pipe.map_err(Into::into).and_then(PrivateFd::new).step("reopen a completion channel")?;
        Ok((Self { pipe }, reader))
    }

    /// Says whether there was room. If not, the program has thousands of events left to wake it.
    pub fn post(&self, cookie: u64) -> bool {
        self.pipe.get().is_ok_and(|pipe| rustix::io::write(pipe, &cookie.to_ne_bytes()).is_ok())
    }

    /// Removes the unread events of a CQ that is being destroyed, and says how many there were.
    pub fn withdraw(&self, cookie: u64) -> u32 {
        let mut unread = Vec::new();
        let mut event = [0; 8];
        while self.pipe.get().is_ok_and(|pipe| rustix::io::read(pipe, &mut event) == Ok(event.len())) {
            unread.push(u64::from_ne_bytes(event));
        }
        let withdrawn = unread.extract_if(.., |event| *event == cookie).count();
        for other in unread {
            self.post(other);
        }
        withdrawn.az()
    }
}

pub(crate) type Channels = FxHashMap<FileId, Arc<Channel>>;

/// The program has made a completion channel.
pub(crate) static USES_EVENTS: AtomicBool = AtomicBool::new(false);
