//! Runs the user's command in the guest, with its streams and signals tied to the launcher's.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use rustix::process::{self, WaitOptions};
use rustix::system::RebootCommand;
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes};
use softefa_os::process_tree::{descendants, listening_address, shell_status};

use super::{Launcher, audit, calls, cards, shut_down};
use crate::channel::{CHUNK, FromGuest, Job, Reply, Stream, Terminal, ToGuest};

/// The processes that the command leaves have this long between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// This is Ctrl-D.
const END_OF_TERMINAL_INPUT: u8 = 4;

/// This says, for each [`Stream`], whether it has lost its reader on the host.
static CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// Returns once the launcher knows how the command ended.
pub fn run(
    job: &Job,
    mut messages: impl Iterator<Item = ToGuest> + Send + 'static,
    launcher: &Launcher,
) -> Result<()> {
    // These are how `reboot`, `halt` and `poweroff` ask init.
    let awaited = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2]);
    awaited.thread_block()?;
    let replies = calls::serve(launcher.clone())?;
    launcher.send(&FromGuest::Ready);
    messages.find(|message| matches!(message, ToGuest::Start));

    let (streams, [stdin, stdout, stderr]) = Streams::open(job, launcher)?;
    let child = spawn(job, stdin, stdout, stderr);
    let pid = child.as_ref().ok().copied();
    let its_launcher = launcher.clone();
    thread::spawn(move || {
        handle_messages(messages, pid, &streams.input, &replies, streams.terminal, &its_launcher)
    });
    let pid = match child {
        Ok(pid) => pid,
        Err(error) => {
            launcher.send(&FromGuest::CannotRun { errno: error.raw_os_error().unwrap_or(libc::EINVAL) });
            return Ok(());
        }
    };
    if job.reports_listening {
        let launcher = launcher.clone();
        thread::spawn(move || {
            while listening_address(&descendants(process::getpid())).is_none() {
                thread::sleep(Duration::from_millis(100));
            }
            launcher.send(&FromGuest::Listening);
        });
    }

    let ending = await_ending(pid, &awaited)?;
    if end_all_processes() {
        for pump in streams.pumps {
            pump.join().expect("copying the output does not panic");
        }
        if job.audits && matches!(ending, Ending::Exited(_)) {
            audit::run(launcher);
        }
    } else if job.audits {
        launcher.send(&FromGuest::Report(
            "audit: a process outlasted SIGKILL, so the driver was not audited".into(),
        ));
    }
    if job.sends_coverage {
        audit::send_coverage(launcher);
    }
    rustix::fs::sync();
    match ending {
        Ending::Exited(status) => launcher.send(&FromGuest::Exited(status)),
        Ending::ShutDown(how) => shut_down(how),
    }
    Ok(())
}

fn spawn(job: &Job, stdin: Stdio, stdout: Stdio, stderr: Stdio) -> io::Result<Pid> {
    let mut command = Command::new(&job.command[0]);
    command.args(&job.command[1..]).env_clear().envs(job.environment.iter().cloned());
    let has_terminal = job.terminal.is_stdin;
    let start_session = move || {
        process::setsid()?;
        if has_terminal {
            process::ioctl_tiocsctty(io::stdin())?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls, which is safe after a fork.
    #[allow(unsafe_code, reason = "runs between fork and exec")]
    let child =
        unsafe { command.stdin(stdin).stdout(stdout).stderr(stderr).pre_exec(start_session) }.spawn()?;
    Ok(Pid::from_raw(child.id() as i32))
}

enum Ending {
    Exited(u8),
    ShutDown(RebootCommand),
}

fn await_ending(command: Pid, awaited: &SigSet) -> Result<Ending> {
    loop {
        match awaited.wait()? {
            Signal::SIGTERM => return Ok(Ending::ShutDown(RebootCommand::Restart)),
            Signal::SIGUSR1 | Signal::SIGUSR2 => return Ok(Ending::ShutDown(RebootCommand::PowerOff)),
            _ => {}
        }
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid.as_raw_nonzero().get() == command.as_raw() {
                return Ok(Ending::Exited(shell_status(status)));
            }
        }
    }
}

/// Says whether all the processes have gone. One may be stuck in a driver.
fn end_all_processes() -> bool {
    [Signal::SIGTERM, Signal::SIGKILL].into_iter().any(|signal| {
        let _ = kill(Pid::from_raw(-1), signal);
        let asked = Instant::now();
        while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
            if asked.elapsed() > GRACE_PERIOD {
                return false;
            }
            if reaped.is_none() {
                thread::sleep(Duration::from_millis(5));
            }
        }
        true
    })
}

fn handle_messages(
    messages: impl Iterator<Item = ToGuest>,
    command: Option<Pid>,
    input: &mpsc::Sender<Vec<u8>>,
    replies: &mpsc::Sender<Reply>,
    terminal: Option<OwnedFd>,
    launcher: &Launcher,
) {
    for message in messages {
        match message {
            ToGuest::Input(bytes) => drop(input.send(bytes)),
            ToGuest::Close(stream) => CLOSED[stream as usize].store(true, Relaxed),
            ToGuest::PowerOff => shut_down(RebootCommand::PowerOff),
            ToGuest::Signal(number) => {
                if let Some((command, signal)) = command.zip(Signal::try_from(number).ok()) {
                    // As from a keyboard, these two go to the whole foreground group.
                    let foreground = terminal.as_ref().and_then(|terminal| termios::tcgetpgrp(terminal).ok());
                    let group = Pid::from_raw(
                        -foreground.map_or(command.as_raw(), |group| group.as_raw_nonzero().get()),
                    );
                    let _ = kill(
                        if matches!(signal, Signal::SIGINT | Signal::SIGQUIT) { group } else { command },
                        signal,
                    );
                }
                launcher.send(&FromGuest::Signalled);
            }
            ToGuest::Reply(reply) => drop(replies.send(reply)),
            ToGuest::Remove(root_port) => {
                let launcher = launcher.clone();
                thread::spawn(move || {
                    cards::remove(&root_port);
                    launcher.send(&FromGuest::Removed(root_port));
                });
            }
            ToGuest::Rescan => drop(thread::spawn(cards::rescan)),
            ToGuest::Start | ToGuest::Probe => {}
        }
    }
}

/// Our ends of the command's streams. Those that are a terminal on the host share one here.
struct Streams {
    input: mpsc::Sender<Vec<u8>>,
    terminal: Option<OwnedFd>,
    pumps: Vec<JoinHandle<()>>,
}

impl Streams {
    fn open(job: &Job, launcher: &Launcher) -> Result<(Self, [Stdio; 3])> {
        let has_terminal = job.terminal.is_stdin || job.terminal.is_stdout || job.terminal.is_stderr;
        let terminal = if has_terminal { Some(open_terminal(job)?) } else { None };
        let mut pumps = Vec::new();
        let mut pump = |from: OwnedFd, stream| {
            let launcher = launcher.clone();
            pumps.push(thread::spawn(move || pump_output(from.into(), stream, &launcher)));
        };
        if let Some((ours, _)) = &terminal {
            pump(ours.try_clone()?, if job.terminal.is_stdout { Stream::Stdout } else { Stream::Stderr });
        }
        let mut output = |stream, is_terminal| match terminal.as_ref().filter(|_| is_terminal) {
            Some((_, theirs)) => theirs.try_clone().map(Stdio::from),
            None => {
                let (ours, theirs) = io::pipe()?;
                pump(ours.into(), stream);
                Ok(theirs.into())
            }
        };
        let stdout = output(Stream::Stdout, job.terminal.is_stdout)?;
        let stderr = output(Stream::Stderr, job.terminal.is_stderr)?;
        let (stdin, feed): (OwnedFd, OwnedFd) = match terminal.as_ref().filter(|_| job.terminal.is_stdin) {
            Some((ours, theirs)) => (theirs.try_clone()?, ours.try_clone()?),
            None => io::pipe().map(|(theirs, ours)| (theirs.into(), ours.into()))?,
        };
        let (input, chunks) = mpsc::channel();
        let launcher = launcher.clone();
        thread::spawn(move || pump_input(&chunks, feed.into(), &launcher));
        Ok((Self { input, terminal: terminal.map(|(ours, _)| ours), pumps }, [stdin.into(), stdout, stderr]))
    }
}

/// Returns our end of a new terminal, and the command's. It neither echoes nor translates line ends,
/// because the host's terminal does both.
fn open_terminal(job: &Job) -> Result<(OwnedFd, OwnedFd)> {
    let Terminal { rows: ws_row, columns: ws_col, .. } = job.terminal;
    let pair = openpty(&Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    let mut modes = termios::tcgetattr(&pair.slave)?;
    modes.local_modes -= LocalModes::ECHO;
    modes.output_modes -= OutputModes::OPOST;
    termios::tcsetattr(&pair.slave, OptionalActions::Now, &modes)?;
    // The copies close on exec.
    Ok((pair.master.try_clone()?, pair.slave.try_clone()?))
}

fn pump_output(mut from: File, stream: Stream, launcher: &Launcher) {
    let mut buffer = vec![0; CHUNK];
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && !CLOSED[stream as usize].load(Relaxed)
    {
        launcher.send(&FromGuest::Output(stream, buffer[..length].to_vec()));
    }
}

fn pump_input(chunks: &mpsc::Receiver<Vec<u8>>, mut to: File, launcher: &Launcher) -> io::Result<()> {
    loop {
        launcher.send(&FromGuest::WantsInput);
        match chunks.recv() {
            Ok(bytes) if !bytes.is_empty() => to.write_all(&bytes)?,
            Ok(_) if termios::isatty(&to) => to.write_all(&[END_OF_TERMINAL_INPUT])?,
            _ => return Ok(()),
        }
    }
}
