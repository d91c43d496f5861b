//! Whether a process runs, and how it has ended.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use az::{Az, WrappingAs};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Resource};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Killed {
        signal: u8,
    },
    /// Before Linux 6.15, only its parent can learn how a process has ended.
    Unknown,
}

impl Ending {
    fn of(wait_status: i32) -> Self {
        if libc::WIFEXITED(wait_status) {
            Self::Exited(libc::WEXITSTATUS(wait_status).wrapping_as())
        } else {
            Self::Killed { signal: libc::WTERMSIG(wait_status).wrapping_as() }
        }
    }
}

/// The state of a process's main thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskState {
    Runnable,
    Asleep,
    Stopped,
    Zombie,
}

/// The fields of `/proc/PID/stat` that follow the name. Each constant is a field's number in `proc(5)`.
pub(crate) struct Stat(String);

impl Stat {
    const STATE: usize = 3;
    pub const PARENT: usize = 4;
    const NUM_THREADS: usize = 20;
    const EXIT_CODE: usize = 52;

    pub fn of(pid: Pid) -> Option<Self> {
        Self::read(&format!("/proc/{}/stat", pid.as_raw_nonzero()))
    }

    fn read(path: &str) -> Option<Self> {
        let stat = fs::read(path).ok()?;
        // The name may hold any bytes, parentheses too.
        Some(Self(String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next()?).into_owned()))
    }

    pub fn field<T: std::str::FromStr>(&self, number: usize) -> Option<T> {
        self.0.split_whitespace().nth(number - Self::STATE)?.parse().ok()
    }

    fn state(&self) -> Option<TaskState> {
        Some(match self.field(Self::STATE)? {
            'R' => TaskState::Runnable,
            'T' | 't' => TaskState::Stopped,
            'Z' | 'X' => TaskState::Zombie,
            _ => TaskState::Asleep,
        })
    }
}

/// Returns how many other threads this process has, if its main thread has ended.
pub(crate) fn threads_after_main() -> Option<usize> {
    let stat = Stat::read("/proc/self/stat").filter(|stat| stat.state() == Some(TaskState::Zombie))?;
    stat.field::<usize>(Stat::NUM_THREADS)?.checked_sub(1)
}

pub struct WatchedProcess {
    pid: Pid,
    pidfd: Option<OwnedFd>,
}

impl WatchedProcess {
    pub fn new(pid: Pid) -> Self {
        // The descriptor only improves a message, so it is given up long before descriptors run short.
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
        Self { pid, pidfd: pidfd.filter(|fd| fd.as_raw_fd().az::<u64>() < limit / 4) }
    }

    pub fn state(&self) -> Option<TaskState> {
        Stat::of(self.pid)?.state()
    }

    /// Returns `None` while the process lives.
    pub fn ending(&self) -> Option<Ending> {
        // This is read first, because a pidfd has the status only once the process has been reaped.
        let stat = Stat::of(self.pid);
        let zombie = stat.as_ref().filter(|stat| stat.state() == Some(TaskState::Zombie));
        let has_ended = self.pidfd.as_ref().map_or(stat.is_none() || zombie.is_some(), is_readable);
        if !has_ended {
            return None;
        }
        let status = self.pidfd.as_ref().and_then(wait_status).or_else(|| zombie?.field(Stat::EXIT_CODE));
        // A process that was still dying at the first look may not have been reaped yet.
        if status.is_none() && stat.is_some() && zombie.is_none() && self.state() == Some(TaskState::Zombie) {
            return None;
        }
        Some(status.map_or(Ending::Unknown, Ending::of))
    }
}

fn is_readable(pidfd: &OwnedFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Default::default())) == Ok(1)
}

#[allow(unsafe_code, reason = "rustix has no wrapper for this ioctl")]
fn wait_status(pidfd: &OwnedFd) -> Option<i32> {
    // SAFETY: the structure holds only integers.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: the request names the structure's size, and the kernel writes no more than that.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) };
    (result == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0).then_some(info.exit_code)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

    use super::*;

    #[test]
    fn a_process_is_seen_to_stop_and_to_be_killed() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pid = Pid::from_child(&child);
        let watched = WatchedProcess::new(pid);
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        assert_eq!((watched.state(), watched.ending()), (Some(TaskState::Stopped), None));
        child.kill().unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert_eq!(watched.ending(), Some(Ending::Killed { signal: 9 }));
        child.wait().unwrap();
        assert!(watched.ending().is_some());
    }
}
