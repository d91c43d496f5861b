//! The launcher's event loop, which follows a running guest and decides how it ended.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::sys::signal::{SigSet, Signal};
use softefa_os::stderr::say;

use super::console::{Console, Report};
use super::coverage::CountFiles;
use super::init_channel::InitChannel;
use super::vm::{RunningVm, children_errors};
use super::{Accelerator, Ending, LISTENING, Role, Spec, calls, debugger, is_listening};
use crate::channel::{FromGuest, ToGuest};
use crate::server::{Server, SlotChange};

const TERMINATING_SIGNALS: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
/// A guest has this long to confirm a signal, or to finish printing its panic.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(30);
/// A boot that has taken this long when it is interrupted may have been stuck.
const SLOW_BOOT: Duration = Duration::from_secs(20);
/// After this long the user is told at once. The boot goes on, since the host may only be busy.
const VERY_SLOW_BOOT: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(20);
const MAX_RESETS: u8 = 4;
const LONGEST_LINE: u64 = 4096;
const MAX_COVERAGE_BYTES: usize = 256 << 20;

enum Event {
    Message(FromGuest),
    Console(Vec<u8>),
    Reset,
    /// A debugger has the guest.
    Stopped,
    Signal(Signal),
    QemuEnded,
}

enum Phase {
    Booting {
        resets: u8,
    },
    /// A client stays in this phase until its server listens.
    Ready,
    Running,
    /// The command has ended, but the kernel may still report something on the console.
    PoweringOff(Result<Ending>),
}

/// What there is of a guest once it has ended.
pub struct Remains {
    pub ending: Result<Ending>,
    pub reports: Vec<Report>,
    pub coverage: CountFiles,
}

pub struct EventLoop<'a> {
    spec: &'a Spec,
    sender: SyncSender<Event>,
    events: Receiver<Event>,
    console: Console,
    phase: Phase,
    /// This is the last signal that asked for the end.
    interrupted_by: Option<Signal>,
    deadline: Option<Instant>,
    is_emulated: bool,
    may_boot_again: bool,
    /// A boot that has met a stale breakpoint is given up then, unless the kernel halts first.
    boot_again_at: Option<Instant>,
    /// This is `None` under a debugger, and once the user has been told that the boot is slow.
    boot_began: Option<Instant>,
    /// The driver may probe once the guest has stopped for the debugger.
    is_stopping: bool,
    coverage: CountFiles,
    coverage_bytes: usize,
    resets: usize,
}

impl<'a> EventLoop<'a> {
    /// Call it before any thread starts, so that all have the signals blocked.
    pub fn new(spec: &'a Spec, accelerator: Accelerator) -> Result<Self> {
        let forwarded =
            SigSet::from_iter(TERMINATING_SIGNALS.into_iter().chain([Signal::SIGUSR1, Signal::SIGUSR2]));
        forwarded.thread_block()?;
        let (sender, events) = mpsc::sync_channel(64);
        let event_loop = Self {
            spec,
            sender,
            events,
            console: Console::default(),
            phase: Phase::Booting { resets: 0 },
            interrupted_by: None,
            deadline: None,
            is_stopping: false,
            coverage: CountFiles::new(),
            coverage_bytes: 0,
            resets: 0,
            is_emulated: matches!(accelerator, Accelerator::Tcg),
            may_boot_again: true,
            boot_again_at: None,
            boot_began: (!spec.gdb).then(Instant::now),
        };
        event_loop.relay(std::iter::from_fn(move || forwarded.wait().ok().map(Event::Signal)));
        Ok(event_loop)
    }

    /// Starts a thread that feeds `events` into the loop.
    fn relay(&self, mut events: impl Iterator<Item = Event> + Send + 'static) {
        let sender = self.sender.clone();
        thread::spawn(move || events.try_for_each(|event| sender.send(event)).is_ok());
    }

    pub fn run(mut self, vm: RunningVm, server: &Server) -> Remains {
        let ending = self.run_to_end(vm, server).map_err(|error| error.context(self.spec.node.clone()));
        Remains { ending, reports: self.console.reports, coverage: self.coverage }
    }

    fn run_to_end(
        &mut self,
        RunningVm { mut children, console, channel, mut qmp }: RunningVm,
        server: &Server,
    ) -> Result<Ending> {
        let _ = qmp.write_all(br#"{"execute": "qmp_capabilities"}"#);
        self.relay(lines(qmp.try_clone()?).filter_map(|line| {
            let has = |event| String::from_utf8_lossy(&line).contains(event);
            has(r#""RESET""#).then_some(Event::Reset).or(has(r#""STOP""#).then_some(Event::Stopped))
        }));
        self.relay(lines(console).map(Event::Console).chain([Event::QemuEnded]));
        let (init, messages) = InitChannel::connect(channel)?;
        self.relay(messages.map(Event::Message));
        let followed = self.follow(&init, &qmp, server);
        let qemu_failure = children[0].status().filter(|it| !it.success());
        drop(children);
        followed.and_then(|()| self.verdict(qemu_failure))
    }

    fn follow(&mut self, init: &InitChannel, qmp: &UnixStream, server: &Server) -> Result<()> {
        while !self.console.has_halted && self.deadline.is_none_or(|at| Instant::now() < at) {
            match self.events.recv_timeout(TICK) {
                Ok(Event::Message(message)) => self.on_message(message, init, qmp, server)?,
                Ok(Event::Console(line)) => self.console.record(&line),
                Ok(Event::Reset) => {
                    server.forget_kernel();
                    self.on_reset()?
                }
                Ok(Event::Stopped) if std::mem::take(&mut self.is_stopping) => init.send(ToGuest::Probe),
                Ok(Event::Stopped) => {}
                Ok(Event::Signal(signal)) => self.on_signal(signal, init),
                Ok(Event::QemuEnded) if matches!(self.phase, Phase::PoweringOff(_)) => break,
                // Whoever ended QEMU may be ending us too.
                Ok(Event::QemuEnded) => self.deadline = Some(Instant::now() + 10 * TICK),
                Err(_) => {}
            }
            if self.may_boot_again && !self.has_started() && self.may_have_met_stale_breakpoint() {
                self.boot_again_when_quiet(qmp)?;
                continue;
            }
            if self.console.panic.is_some() {
                self.deadline.get_or_insert(Instant::now() + REPLY_TIMEOUT);
            }
            self.report_boot_slower_than(VERY_SLOW_BOOT);
            let awaits_server =
                matches!(&self.spec.role, Role::ClientOf(server) if !is_listening(server.as_ref()));
            if matches!(self.phase, Phase::Ready) && !awaits_server {
                init.send(ToGuest::Start);
                self.phase = Phase::Running;
            }
            while matches!(self.phase, Phase::Running)
                && let Some(change) = server.next_slot_change()
            {
                init.send(match change {
                    SlotChange::Emptied { root_port } => ToGuest::Remove(root_port),
                    SlotChange::Filled => ToGuest::Rescan,
                });
            }
        }
        Ok(())
    }

    fn report_boot_slower_than(&mut self, limit: Duration) {
        if matches!(self.phase, Phase::Booting { .. })
            && let Some(began) = self.boot_began.take_if(|it| it.elapsed() > limit)
        {
            self.show_console_as(&format!(
                "the guest has not finished booting after {} s",
                began.elapsed().as_secs()
            ));
        }
    }

    fn has_started(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::PoweringOff(_))
    }

    fn show_console_as(&self, reason: &str) {
        self.console.show();
        say(format_args!("{}: {reason}", self.spec.node));
    }

    /// Linux patches its own code through a breakpoint. Under TCG a CPU can still hit one that has gone.
    fn may_have_met_stale_breakpoint(&self) -> bool {
        self.is_emulated && self.console.first_report().is_some_and(|report| report.starts_with("Oops: int3"))
    }

    /// Waits for the end of the oops, so that the next boot gets none of its lines. Not every oops ends in a panic.
    fn boot_again_when_quiet(&mut self, mut qmp: &UnixStream) -> io::Result<()> {
        let at = *self.boot_again_at.get_or_insert(Instant::now() + POWER_OFF_TIMEOUT);
        if !self.console.has_halted && Instant::now() < at {
            return Ok(());
        }
        say(format_args!(
            "{}: booting again, since the kernel met a stray breakpoint under TCG",
            self.spec.node
        ));
        self.console = Console::default();
        self.phase = Phase::Booting { resets: 0 };
        self.may_boot_again = false;
        qmp.write_all(br#"{"execute": "system_reset"}"#)
    }

    fn on_reset(&mut self) -> Result<()> {
        self.resets += 1;
        self.boot_began = (!self.spec.gdb).then(Instant::now);
        // A reboot takes two resets, since the firmware makes one of its own.
        self.phase = match self.phase {
            Phase::Booting { resets: MAX_RESETS } => {
                self.console.show();
                bail!("the guest keeps resetting itself while it boots");
            }
            Phase::Booting { resets } => Phase::Booting { resets: resets + 1 },
            _ => Phase::Booting { resets: 1 },
        };
        Ok(())
    }

    fn on_message(
        &mut self,
        message: FromGuest,
        init: &InitChannel,
        mut qmp: &UnixStream,
        server: &Server,
    ) -> Result<()> {
        let mut end = |ending| {
            init.send(ToGuest::PowerOff);
            self.deadline = Some(Instant::now() + POWER_OFF_TIMEOUT);
            self.phase = Phase::PoweringOff(ending);
        };
        match message {
            FromGuest::Exited(status) => end(Ok(Ending::Exited(status))),
            FromGuest::CannotRun { errno } => end(Ok(Ending::CannotRun(io::Error::from_raw_os_error(errno)))),
            FromGuest::Failed(reason) => {
                self.phase = Phase::PoweringOff(Err(anyhow!(reason)));
                self.deadline = Some(Instant::now() + 10 * TICK);
            }
            FromGuest::Ready => self.phase = Phase::Ready,
            FromGuest::Sections { module, sections } => debugger::add_symbols(&module, &sections)?,
            FromGuest::Loaded => {
                self.is_stopping = debugger::wants_stop();
                if self.is_stopping {
                    qmp.write_all(br#"{"execute": "stop"}"#)?;
                } else {
                    init.send(ToGuest::Probe);
                }
            }
            FromGuest::Removed(root_port) => server.note_kernel_let_go(&root_port),
            FromGuest::Call(arguments) => calls::answer(&arguments, &self.spec.fabric)
                .into_iter()
                .for_each(|it| init.send(ToGuest::Reply(it))),
            FromGuest::Report(line) => self.console.record(line.as_bytes()),
            FromGuest::Coverage(path, bytes) if self.coverage_bytes < MAX_COVERAGE_BYTES => {
                self.coverage_bytes += path.len() + bytes.len();
                self.coverage.entry((self.resets, path)).or_default().extend(bytes);
            }
            FromGuest::Listening => drop(File::create(LISTENING)?),
            FromGuest::Signalled if matches!(self.phase, Phase::Running) => self.deadline = None,
            _ => {}
        }
        Ok(())
    }

    fn on_signal(&mut self, signal: Signal, init: &InitChannel) {
        let is_running = matches!(self.phase, Phase::Running);
        if is_running {
            init.send(ToGuest::Signal(signal as i32));
        }
        if TERMINATING_SIGNALS.contains(&signal) {
            self.interrupted_by = Some(signal);
            let limit = Instant::now() + if is_running { REPLY_TIMEOUT } else { Duration::ZERO };
            self.deadline = Some(self.deadline.map_or(limit, |earlier| earlier.min(limit)));
        }
    }

    fn verdict(&mut self, qemu_failure: Option<ExitStatus>) -> Result<Ending> {
        if self.may_have_met_stale_breakpoint() {
            say(format_args!(
                "{}: under TCG an `Oops: int3` can be QEMU's fault, which --cpus 1 avoids",
                self.spec.node
            ));
        }
        if let Some(reason) = &self.console.panic {
            self.console.show();
            bail!("the guest's kernel panicked: {reason}");
        }
        self.report_boot_slower_than(SLOW_BOOT);
        let ending = match (std::mem::replace(&mut self.phase, Phase::Ready), self.interrupted_by) {
            (Phase::PoweringOff(ending), _) => ending,
            (phase, Some(signal)) => {
                if matches!(phase, Phase::Running) && self.deadline.is_some() {
                    self.show_console_as("the guest did not answer a signal, so its kernel may be hung");
                }
                Ok(Ending::Exited(128 + signal as u8))
            }
            (_, None) => Err(match (children_errors(), qemu_failure) {
                (errors, _) if !errors.is_empty() => anyhow!("QEMU ended: {errors}"),
                (_, Some(status)) => anyhow!("QEMU ended with {status}"),
                (_, None) => anyhow!("the guest was switched off before the command ended"),
            }),
        };
        let ending = ending.inspect_err(|_| self.console.show())?;
        if self.spec.check {
            self.console.show_reports();
        }
        Ok(ending)
    }
}

fn lines(from: impl Read) -> impl Iterator<Item = Vec<u8>> {
    let mut from = BufReader::new(from);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        (from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).ok()? > 0).then_some(line)
    })
}
