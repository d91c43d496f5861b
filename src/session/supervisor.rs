//! Starts the commands, passes signals on, and sees to it that no process outlives the run.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};
use softefa_os::process_tree::{descendants, shell_status};
use softefa_os::stderr::say;

/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS_FORWARDED: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// A command that was started here has ended, with this status as a shell would give it.
    Exited(Pid, u8),
    /// A signal that asks for the end has been passed on.
    Interrupted,
    TimedOut,
    /// The time that the caller was willing to wait is over.
    Nothing,
}

pub struct Supervisor {
    signals: SignalFd,
    /// What the commands inherit.
    original: (SigSet, Rlimit),
    deadline: Option<Instant>,
    running: Vec<Pid>,
    /// The children of a shell that has replaced itself with softefa.
    bystanders: Vec<Pid>,
}

impl Supervisor {
    /// Call it before any thread starts, so that all have the signals blocked.
    pub fn new(timeout: Option<Duration>) -> Result<Self> {
        let handled = SigSet::from_iter(ENDING.into_iter().chain(OTHERS_FORWARDED).chain([Signal::SIGCHLD]));
        let mask = handled.thread_swap_mask(SigmaskHow::SIG_BLOCK).context("cannot block signals")?;
        // If SIGCHLD was inherited as ignored, the kernel would discard the commands' statuses.
        // SAFETY: the default action runs no code of ours.
        #[allow(unsafe_code, reason = "resets one signal")]
        unsafe { nix::sys::signal::signal(Signal::SIGCHLD, nix::sys::signal::SigHandler::SigDfl) }?;
        let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        // Orphans come to us, and so stay among our descendants.
        process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")?;
        // The hub has a descriptor for each process, and for each ring that it is passing on.
        let files = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let bystanders = if has_children() { descendants(process::getpid()) } else { Vec::new() };
        Ok(Self { signals, original: (mask, files), deadline, running: Vec::new(), bystanders })
    }

    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Pid> {
        let (mask, files) = self.original;
        let restore = move || {
            process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
            process::setrlimit(Resource::Nofile, files)?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        #[allow(unsafe_code, reason = "runs between fork and exec")]
        let pid = Pid::from_child(&unsafe { command.pre_exec(restore) }.spawn()?);
        self.running.push(pid);
        Ok(pid)
    }

    /// Waits for the next event, or as long as `patience`.
    pub fn wait(&mut self, patience: Option<Duration>) -> Event {
        let give_up = patience.map(|patience| Instant::now() + patience);
        loop {
            // Signals first: the terminal's reaches the command too, which may be dead of it by now.
            if let Some(event) = self.forward_signals().or_else(|| self.reap()) {
                return event;
            }
            let now = Instant::now();
            if self.deadline.is_some_and(|deadline| deadline <= now) {
                return Event::TimedOut;
            }
            if give_up.is_some_and(|give_up| give_up <= now) {
                return Event::Nothing;
            }
            self.sleep(give_up.into_iter().chain(self.deadline).min().map(|until| until - now));
        }
    }

    /// Until a signal is pending, at the most.
    fn sleep(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = rustix::event::poll(&mut [PollFd::new(&self.signals.as_fd(), PollFlags::IN)], limit.as_ref());
    }

    fn reap(&mut self) -> Option<Event> {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.bystanders.retain(|&it| it != pid);
            if self.running.contains(&pid) {
                self.running.retain(|&running| running != pid);
                return Some(Event::Exited(pid, shell_status(status)));
            }
        }
        None
    }

    fn forward_signals(&mut self) -> Option<Event> {
        const SENT_BY_KERNEL: i32 = 0x80;
        let mut event = None;
        while let Ok(Some(info)) = self.signals.read_signal() {
            let signal = Signal::try_from(info.ssi_signo as i32).unwrap_or(Signal::SIGCHLD);
            // The terminal sends these two to the whole process group, and twice means "at once" to many.
            let from_keyboard =
                info.ssi_code == SENT_BY_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
            if signal != Signal::SIGCHLD && !from_keyboard {
                send(&self.running, signal);
            }
            if ENDING.contains(&signal) {
                event = Some(Event::Interrupted);
            }
        }
        event
    }

    fn own_processes(&self) -> Vec<Pid> {
        let others: Vec<_> =
            self.bystanders.iter().flat_map(|&it| descendants(it).into_iter().chain([it])).collect();
        descendants(process::getpid()).into_iter().filter(|it| !others.contains(it)).collect()
    }

    /// Ends every descendant, and returns when all are gone.
    pub fn end_all(&mut self) {
        let kill_at = Instant::now() + GRACE;
        let mut asked = false;
        // `wait` fails once there is no child, and as subreaper we then have no descendant at all.
        while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
            if reaped.is_some() {
                continue;
            }
            if !self.bystanders.is_empty() && self.own_processes().is_empty() {
                break;
            }
            let overdue = Instant::now().saturating_duration_since(kill_at);
            if overdue > GRACE {
                // Stuck in the kernel, or no longer ours to signal.
                return say("some processes could not be ended");
            } else if !overdue.is_zero() {
                send(&self.own_processes(), Signal::SIGKILL);
            } else if !std::mem::replace(&mut asked, true) {
                let all = self.own_processes();
                send(&all, Signal::SIGTERM);
                send(&all, Signal::SIGCONT);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        self.running.clear();
    }
}

fn has_children() -> bool {
    process::wait(WaitOptions::NOHANG).is_ok()
}

fn send(processes: &[Pid], signal: Signal) {
    for pid in processes {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.as_raw_nonzero().get()), signal);
    }
}
