//! Starts the commands, passes signals on, and sees to it that no process outlives the run.
//!
//! A run is two processes. The *front* is the one that the user has started, and only passes on signals and the
//! exit status. Its child, the *worker*, does all else. If either is killed, the other ends the run's processes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::libc::SI_KERNEL;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::io::FdFlags;
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};
use softefa_os::fifo::RunFifo;
use softefa_os::panic;
use softefa_os::process_tree::{descendants, shell_status};
use softefa_os::stderr::say;

/// A process has this long between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS_FORWARDED: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

/// The panic hook cannot reach the supervisor, so this is a copy of its first list.
static INHERITED: OnceLock<InheritedProcesses> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// A command that was started here has ended, with this status as a shell would give it.
    Exited(Pid, u8),
    /// A signal that asks for the end has been passed on.
    Interrupted,
    /// A process of the run has reported a panic.
    Panicked,
    /// The run's other process has gone, or the worker has gone to the background.
    Parted,
    /// The time limit of the whole run is over.
    TimedOut,
    /// The time that the caller was willing to wait is over.
    Nothing,
}

pub struct Supervisor {
    signals: SignalFd,
    /// The commands inherit this mask and this limit, and not ours.
    original_mask: SigSet,
    original_file_limit: Rlimit,
    deadline: Option<Instant>,
    running: Vec<Pid>,
    inherited: InheritedProcesses,
    panics: Option<RunFifo>,
    /// This socket joins the front and the worker.
    partner: Option<UnixStream>,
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
        let inherited = InheritedProcesses::now();
        let _ = INHERITED.set(inherited.clone());
        Ok(Self {
            signals,
            original_mask: mask,
            original_file_limit: files,
            deadline,
            running: Vec::new(),
            inherited,
            panics: None,
            partner: None,
        })
    }

    /// Returns in the worker alone. Call it before any thread starts.
    pub fn split(&mut self) -> Result<()> {
        let (fronts, workers) = UnixStream::pair().context("cannot make a socket")?;
        // SAFETY: the process has one thread.
        #[allow(unsafe_code, reason = "forks")]
        match unsafe { nix::libc::fork() } {
            -1 => Err(io::Error::last_os_error()).context("cannot fork"),
            0 => {
                (self.partner, self.inherited) = (Some(workers), InheritedProcesses(Vec::new()));
                process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")
            }
            worker => {
                drop(workers);
                (self.partner, self.deadline) = (Some(fronts), None);
                self.running.extend(Pid::from_raw(worker));
                std::process::exit(self.await_worker().into())
            }
        }
    }

    fn await_worker(&mut self) -> u8 {
        loop {
            match self.wait(None) {
                Event::Interrupted => self.resume_commands(),
                Event::Parted => {
                    let mut status = [0];
                    if self.partner.take().is_some_and(|mut worker| worker.read_exact(&mut status).is_ok()) {
                        return status[0];
                    }
                }
                Event::Exited(_, status) => {
                    // A worker that went to the background and then ended has sent the same status.
                    self.inherited.end_all_others(Duration::ZERO);
                    return status;
                }
                _ => {}
            }
        }
    }

    /// Lets the front exit with `status`, and gives up all that would keep the user waiting for the worker.
    pub fn go_to_background(&mut self, status: u8) {
        let _ = process::setsid();
        let _ = std::env::set_current_dir("/");
        let listed = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let numbers: Vec<RawFd> = listed.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
        if let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
            #[allow(unsafe_code, reason = "replaces the descriptors that were inherited")]
            for number in numbers {
                // SAFETY: all of softefa's own are closed on exec, so nothing here owns any other.
                unsafe {
                    if rustix::io::fcntl_getfd(BorrowedFd::borrow_raw(number)) == Ok(FdFlags::empty()) {
                        nix::libc::dup2(nothing.as_raw_fd(), number);
                    }
                }
            }
        }
        if let Some(mut front) = self.partner.take() {
            let _ = front.write_all(&[status]);
        }
        (self.deadline, self.panics) = (None, None);
    }

    /// In the worker, this says that the front has been killed.
    pub fn has_parted(&self) -> bool {
        self.partner.as_ref().is_some_and(|partner| {
            rustix::event::poll(&mut [PollFd::new(partner, PollFlags::IN)], Some(&Default::default()))
                == Ok(1)
        })
    }

    pub fn watch_for_panics(&mut self, fifo: RunFifo) {
        self.panics = Some(fifo);
    }

    pub fn stop_watching_for_panics(&mut self) {
        self.panics = None;
    }

    pub fn has_seen_panic(&self) -> bool {
        self.panics.as_ref().is_some_and(RunFifo::has_posts)
    }

    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Pid> {
        let Self { original_mask: mask, original_file_limit: files, .. } = *self;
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

    /// Starts a process that is no part of the run, so it gets no signal and outlasts [`Self::end_all`].
    pub fn spawn_apart(&mut self, command: &mut Command) -> io::Result<Pid> {
        self.spawn(command).inspect(|_| self.inherited.0.extend(self.running.pop()))
    }

    /// Waits for a process from [`Self::spawn_apart`].
    pub fn await_end_of(&mut self, process: Pid, limit: Duration) {
        let give_up = Instant::now() + limit;
        while process::test_kill_process(process).is_ok() && Instant::now() < give_up {
            std::thread::sleep(Duration::from_millis(5));
            self.reap();
        }
    }

    /// Waits for the next event, but no longer than `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Event {
        let give_up = timeout.map(|timeout| Instant::now() + timeout);
        loop {
            // Signals first: the terminal's reaches the command too, which may be dead of it by now.
            let event = self.forward_signals().or_else(|| self.reap());
            // These come after the reaping, since a panic is known before the exits that it causes.
            panic::halt_if_ending();
            if self.has_seen_panic() {
                return Event::Panicked;
            }
            if let Some(event) = event {
                return event;
            }
            if self.has_parted() {
                return Event::Parted;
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

    /// Sleeps until a signal is pending, a panic is reported, the partner has gone, or `limit` has passed.
    fn sleep(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let mut fds = vec![PollFd::new(&self.signals, PollFlags::IN)];
        fds.extend(self.panics.iter().map(|panics| PollFd::new(panics, PollFlags::IN)));
        fds.extend(self.partner.iter().map(|partner| PollFd::new(partner, PollFlags::IN)));
        let _ = rustix::event::poll(&mut fds, limit.as_ref());
    }

    fn reap(&mut self) -> Option<Event> {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.inherited.0.retain(|&it| it != pid);
            if self.running.contains(&pid) {
                self.running.retain(|&running| running != pid);
                return Some(Event::Exited(pid, shell_status(status)));
            }
        }
        None
    }

    fn forward_signals(&mut self) -> Option<Event> {
        let mut event = None;
        while let Ok(Some(info)) = self.signals.read_signal() {
            let signal = Signal::try_from(info.ssi_signo as i32).unwrap_or(Signal::SIGCHLD);
            // The terminal sends these two to the whole process group, and twice means "at once" to many.
            let from_keyboard =
                info.ssi_code == SI_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
            if signal != Signal::SIGCHLD && !from_keyboard {
                send(&self.running, signal);
            }
            if ENDING.contains(&signal) {
                event = Some(Event::Interrupted);
            }
        }
        event
    }

    /// Lets a command that is stopped act on the signal that it has been sent, as `timeout` does.
    pub fn resume_commands(&self) {
        send(&self.running, Signal::SIGCONT);
    }

    /// Ends every process of the run, and returns when all are gone.
    pub fn end_all(&mut self) {
        self.inherited.end_all_others(if self.has_parted() { Duration::ZERO } else { GRACE });
        self.running.clear();
    }
}

/// Does what [`Supervisor::end_all`] does, from any thread, if this process has had a supervisor.
pub fn end_all_after_panic() {
    if let Some(inherited) = INHERITED.get() {
        inherited.end_all_others(GRACE);
    }
}

/// Lists the descendants of a shell that has replaced itself with softefa. They are no part of the run.
#[derive(Clone)]
struct InheritedProcesses(Vec<Pid>);

impl InheritedProcesses {
    fn now() -> Self {
        let has_children = process::wait(WaitOptions::NOHANG).is_ok();
        Self(if has_children { descendants(process::getpid()) } else { Vec::new() })
    }

    /// Returns our descendants, without the inherited ones and theirs.
    fn others(&self) -> Vec<Pid> {
        let spared: Vec<_> = self.0.iter().flat_map(|&it| descendants(it).into_iter().chain([it])).collect();
        descendants(process::getpid()).into_iter().filter(|it| !spared.contains(it)).collect()
    }

    fn end_all_others(&self, grace: Duration) {
        let kill_at = Instant::now() + grace;
        let mut has_sent_sigterm = false;
        // `wait` fails once there is no child, and as subreaper we then have no descendant at all.
        while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
            if reaped.is_some() {
                continue;
            }
            if !self.0.is_empty() && self.others().is_empty() {
                break;
            }
            let overdue = Instant::now().saturating_duration_since(kill_at);
            if overdue > GRACE {
                // They are stuck in the kernel, or no longer ours to signal.
                return say("some processes could not be ended");
            } else if !overdue.is_zero() {
                send(&self.others(), Signal::SIGKILL);
            } else if !has_sent_sigterm {
                has_sent_sigterm = true;
                let all = self.others();
                send(&all, Signal::SIGTERM);
                send(&all, Signal::SIGCONT);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn send(processes: &[Pid], signal: Signal) {
    for pid in processes {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.as_raw_nonzero().get()), signal);
    }
}
