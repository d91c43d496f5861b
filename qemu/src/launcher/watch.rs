//! The monitor's loop: follows a running guest, and decides how it ended.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::sys::signal::{SigSet, Signal};
use softefa_os::stderr::say;

use super::console::Console;
use super::machine::{Running, helpers_last_words};
use super::{Accelerator, Ending, LISTENING, Role, Spec, is_listening};
use crate::channel;
use crate::channel::{CHUNK, FromGuest, Stream, ToGuest};

const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
/// How long a guest has to confirm a signal, or to finish printing its panic.
const TO_ANSWER: Duration = Duration::from_secs(3);
const TO_POWER_OFF: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(20);
const LONGEST_LINE: u64 = 4096;

enum Event {
    Message(FromGuest),
    Console(Vec<u8>),
    Reset,
    Signal(Signal),
    QemuEnded,
}

enum Phase {
    Booting {
        resets: u8,
    },
    /// For a client, until its server listens.
    Ready,
    Running,
    /// The console may yet have something to say.
    PoweringOff(Result<Ending>),
}

pub struct Watch<'a> {
    spec: &'a Spec,
    events: (SyncSender<Event>, Receiver<Event>),
    console: Console,
    phase: Phase,
    /// The last signal that asked for the end.
    interrupted_by: Option<Signal>,
    give_up_at: Option<Instant>,
    may_boot_again: bool,
}

impl<'a> Watch<'a> {
    /// Call it before any thread starts, so that all have the signals blocked.
    pub fn new(spec: &'a Spec, accelerator: Accelerator) -> Result<Self> {
        let forwarded = SigSet::from_iter(ENDING.into_iter().chain([Signal::SIGUSR1, Signal::SIGUSR2]));
        forwarded.thread_block()?;
        let watch = Self {
            spec,
            events: mpsc::sync_channel(64),
            console: Console::default(),
            phase: Phase::Booting { resets: 0 },
            interrupted_by: None,
            give_up_at: None,
            may_boot_again: matches!(accelerator, Accelerator::Tcg),
        };
        watch.relay(std::iter::from_fn(move || forwarded.wait().ok().map(Event::Signal)));
        Ok(watch)
    }

    fn relay(&self, mut events: impl Iterator<Item = Event> + Send + 'static) {
        let sender = self.events.0.clone();
        thread::spawn(move || events.try_for_each(|event| sender.send(event)).is_ok());
    }

    pub fn until_the_end(
        mut self,
        Running { helpers, console, channel, mut control }: Running,
    ) -> Result<Ending> {
        let _ = control.write_all(br#"{"execute": "qmp_capabilities"}"#);
        self.relay(
            lines(control.try_clone()?)
                .filter(|line| String::from_utf8_lossy(line).contains(r#""RESET""#))
                .map(|_| Event::Reset),
        );
        self.relay(lines(console).map(Event::Console).chain([Event::QemuEnded]));
        let guest = Guest::connect(channel, &self)?;
        let followed = self.follow(&guest, &control);
        drop(helpers);
        followed.and_then(|()| self.verdict()).map_err(|error| error.context(self.spec.node.clone()))
    }

    fn follow(&mut self, guest: &Guest, control: &UnixStream) -> Result<()> {
        while !self.console.has_halted && self.give_up_at.is_none_or(|at| Instant::now() < at) {
            match self.events.1.recv_timeout(TICK) {
                Ok(Event::Message(message)) => self.hear(message, guest)?,
                Ok(Event::Console(line)) => self.console.record(&line),
                Ok(Event::Reset) => self.note_reset()?,
                Ok(Event::Signal(signal)) => self.pass_on(signal, guest),
                Ok(Event::QemuEnded) if matches!(self.phase, Phase::PoweringOff(_)) => break,
                // Whoever ended QEMU may be ending us too.
                Ok(Event::QemuEnded) => self.give_up_at = Some(Instant::now() + 10 * TICK),
                Err(_) => {}
            }
            if self.console.has_halted && self.has_met_stale_code() {
                self.boot_again(control)?;
            } else if self.console.panic.is_some() {
                let patience = if self.has_met_stale_code() { TO_POWER_OFF } else { TO_ANSWER };
                self.give_up_at.get_or_insert(Instant::now() + patience);
            }
            let awaits_server =
                matches!(&self.spec.role, Role::ClientOf(server) if !is_listening(server.as_ref()));
            if matches!(self.phase, Phase::Ready) && !awaits_server {
                guest.tell(ToGuest::Start);
                self.phase = Phase::Running;
            }
        }
        Ok(())
    }

    /// Linux patches its own code through a breakpoint. Under TCG a CPU can still meet that once it has gone.
    fn has_met_stale_code(&self) -> bool {
        self.may_boot_again
            && matches!(self.phase, Phase::Booting { .. })
            && self.console.first_report().is_some_and(|report| report.starts_with("Oops: int3"))
    }

    fn boot_again(&mut self, mut control: &UnixStream) -> io::Result<()> {
        say(format_args!(
            "{}: booting again, since the kernel met a stray breakpoint under TCG",
            self.spec.node
        ));
        (self.console, self.phase) = (Console::default(), Phase::Booting { resets: 0 });
        (self.may_boot_again, self.give_up_at) = (false, None);
        control.write_all(br#"{"execute": "system_reset"}"#)
    }

    fn note_reset(&mut self) -> Result<()> {
        // A reboot takes two, since the firmware makes one of its own.
        self.phase = match self.phase {
            Phase::Booting { resets: 4 } => {
                self.console.show();
                bail!("the guest keeps resetting itself while it boots");
            }
            Phase::Booting { resets } => Phase::Booting { resets: resets + 1 },
            _ => Phase::Booting { resets: 1 },
        };
        Ok(())
    }

    fn hear(&mut self, message: FromGuest, guest: &Guest) -> Result<()> {
        let mut end = |ending| {
            guest.tell(ToGuest::PowerOff);
            self.give_up_at = Some(Instant::now() + TO_POWER_OFF);
            self.phase = Phase::PoweringOff(ending);
        };
        match message {
            FromGuest::Exited(status) => end(Ok(Ending::Exited(status))),
            FromGuest::CannotRun { errno } => end(Ok(Ending::CannotRun(io::Error::from_raw_os_error(errno)))),
            FromGuest::Failed(reason) => {
                self.phase = Phase::PoweringOff(Err(anyhow!(reason)));
                self.give_up_at = Some(Instant::now() + 10 * TICK);
            }
            FromGuest::Ready => self.phase = Phase::Ready,
            FromGuest::Listening => drop(File::create(LISTENING)?),
            FromGuest::Signalled if matches!(self.phase, Phase::Running) => self.give_up_at = None,
            _ => {}
        }
        Ok(())
    }

    fn pass_on(&mut self, signal: Signal, guest: &Guest) {
        let is_running = matches!(self.phase, Phase::Running);
        if is_running {
            guest.tell(ToGuest::Signal(signal as i32));
        }
        if ENDING.contains(&signal) {
            self.interrupted_by = Some(signal);
            let limit = Instant::now() + if is_running { TO_ANSWER } else { Duration::ZERO };
            self.give_up_at = Some(self.give_up_at.map_or(limit, |earlier| earlier.min(limit)));
        }
    }

    fn verdict(&mut self) -> Result<Ending> {
        if let Some(reason) = &self.console.panic {
            self.console.show();
            bail!("the guest's kernel panicked: {reason}");
        }
        let ending = match (std::mem::replace(&mut self.phase, Phase::Ready), self.interrupted_by) {
            (Phase::PoweringOff(ending), _) => ending,
            (_, Some(signal)) => Ok(Ending::Exited(128 + signal as u8)),
            (_, None) => match helpers_last_words() {
                words if words.is_empty() => {
                    Err(anyhow!("the guest was switched off before the command ended"))
                }
                words => Err(anyhow!("QEMU ended: {words}")),
            },
        };
        let ending = ending.inspect_err(|_| self.console.show())?;
        match self.console.first_report() {
            Some(report) if self.spec.check => {
                self.console.show_report();
                let finding = format!("--check fails the run, since the kernel reported {report}");
                if matches!(ending, Ending::Exited(0)) { bail!(finding) } else { say(finding) }
            }
            Some(report) => {
                say(format_args!("{}: the kernel reported {report}; --check shows it all", self.spec.node))
            }
            None => {}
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

/// The channel to the guest's init. The command's streams have threads of their own, so that a
/// slow reader or a hung guest never delays a signal.
#[derive(Clone)]
struct Guest(Sender<ToGuest>);

impl Guest {
    fn connect(port: UnixStream, watch: &Watch) -> io::Result<Self> {
        let ((sender, orders), writer) = (mpsc::channel(), port.try_clone()?);
        thread::spawn(move || orders.iter().try_for_each(|order| channel::send(&writer, &order)));
        let ((wanted, wishes), guest) = (mpsc::sync_channel(1), Self(sender));
        let (feeder, closer) = (guest.clone(), guest.clone());
        let [stdin, stdout, stderr] = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|fd| fd.try_clone_to_owned());
        let (stdin, mut outputs) =
            (File::from(stdin?), [Some(File::from(stdout?)), Some(File::from(stderr?))]);
        thread::spawn(move || wishes.iter().for_each(|()| feeder.tell(ToGuest::Input(read_input(&stdin)))));
        watch.relay(channel::messages(port).filter_map(move |message| match message {
            FromGuest::WantsInput => wanted.try_send(()).ok().and(None),
            FromGuest::Output(stream, bytes) => {
                closer.write_output(&mut outputs[stream as usize], stream, &bytes);
                None
            }
            message => Some(Event::Message(message)),
        }));
        Ok(guest)
    }

    fn tell(&self, order: ToGuest) {
        let _ = self.0.send(order);
    }

    fn write_output(&self, to: &mut Option<File>, stream: Stream, bytes: &[u8]) {
        if to.take_if(|file| write_patiently(file, bytes).is_err()).is_some() {
            self.tell(ToGuest::Close(stream));
        }
    }
}

/// Another process may have made the file non-blocking.
fn write_patiently(mut to: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(TICK),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// Empty at the end. In a background job it waits for the terminal, where a plain read would stop us.
fn read_input(mut stdin: &File) -> Vec<u8> {
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let mut buffer = vec![0; CHUNK];
    loop {
        match stdin.read(&mut buffer) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EIO | libc::EAGAIN)) => {
                thread::sleep(5 * TICK)
            }
            length => return buffer[..length.unwrap_or(0)].to_vec(),
        }
    }
}
