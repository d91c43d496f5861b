//! Runs the user's command in the guest, with its streams and signals tied to the monitor's.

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

use super::{Launcher, shut_down};
use crate::channel;
use crate::channel::{CHUNK, FromGuest, Job, Stream, ToGuest};

/// How long the processes that the command leaves have between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const END_OF_TERMINAL_INPUT: u8 = 4;

/// By [`Stream`].
static CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// Returns once the monitor knows how the command ended.
pub fn run(job: &Job, port: File, launcher: &Launcher) -> Result<()> {
    // These are how `reboot`, `halt` and `poweroff` ask init.
    let awaited = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2]);
    awaited.thread_block()?;
    let mut orders = channel::messages(port);
    launcher.tell(&FromGuest::Ready);
    orders.find(|order| matches!(order, ToGuest::Start));

    let (streams, [stdin, stdout, stderr]) = Streams::open(job, launcher)?;
    let child = spawn(job, stdin, stdout, stderr);
    let (pid, its_monitor) = (child.as_ref().ok().copied(), launcher.clone());
    thread::spawn(move || obey(orders, pid, &streams.input, streams.terminal, &its_monitor));
    let pid = match child {
        Ok(pid) => pid,
        Err(error) => {
            launcher.tell(&FromGuest::CannotRun { errno: error.raw_os_error().unwrap_or(libc::EINVAL) });
            return Ok(());
        }
    };
    if job.reports_listening {
        let launcher = launcher.clone();
        thread::spawn(move || {
            while listening_address(&descendants(process::getpid())).is_none() {
                thread::sleep(Duration::from_millis(100));
            }
            launcher.tell(&FromGuest::Listening);
        });
    }

    let ending = await_ending(pid, &awaited)?;
    if end_all_processes() {
        streams.pumps.into_iter().for_each(|pump| drop(pump.join()));
    }
    rustix::fs::sync();
    match ending {
        Ending::Exited(status) => launcher.tell(&FromGuest::Exited(status)),
        Ending::ShutDown(how) => shut_down(how),
    }
    Ok(())
}

fn spawn(job: &Job, stdin: Stdio, stdout: Stdio, stderr: Stdio) -> io::Result<Pid> {
    let mut command = Command::new(&job.command[0]);
    command.args(&job.command[1..]).env_clear().envs(job.environment.iter().cloned());
    let has_terminal = job.terminals[0];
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

/// Says whether all are gone. One may be stuck in a driver.
fn end_all_processes() -> bool {
    [Signal::SIGTERM, Signal::SIGKILL].into_iter().any(|signal| {
        let (_, asked) = (kill(Pid::from_raw(-1), signal), Instant::now());
        while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
            if asked.elapsed() > GRACE {
                return false;
            }
            reaped.is_none().then(|| thread::sleep(Duration::from_millis(5)));
        }
        true
    })
}

fn obey(
    orders: impl Iterator<Item = ToGuest>,
    command: Option<Pid>,
    input: &mpsc::Sender<Vec<u8>>,
    terminal: Option<OwnedFd>,
    launcher: &Launcher,
) {
    for order in orders {
        match order {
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
                launcher.tell(&FromGuest::Signalled);
            }
            ToGuest::Start => {}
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
        let terminal = job.terminals.contains(&true).then(|| open_terminal(job)).transpose()?;
        let mut pumps = Vec::new();
        let mut pump = |from: OwnedFd, stream| {
            let launcher = launcher.clone();
            pumps.push(thread::spawn(move || pump_output(from.into(), stream, &launcher)));
        };
        if let Some((ours, _)) = &terminal {
            pump(ours.try_clone()?, if job.terminals[1] { Stream::Stdout } else { Stream::Stderr });
        }
        let mut output = |stream, is_terminal| match terminal.as_ref().filter(|_| is_terminal) {
            Some((_, theirs)) => theirs.try_clone().map(Stdio::from),
            None => io::pipe().map(|(ours, theirs)| (pump(ours.into(), stream), theirs.into()).1),
        };
        let (stdout, stderr) =
            (output(Stream::Stdout, job.terminals[1])?, output(Stream::Stderr, job.terminals[2])?);
        let (stdin, feed): (OwnedFd, OwnedFd) = match terminal.as_ref().filter(|_| job.terminals[0]) {
            Some((ours, theirs)) => (theirs.try_clone()?, ours.try_clone()?),
            None => io::pipe().map(|(theirs, ours)| (theirs.into(), ours.into()))?,
        };
        let ((input, chunks), launcher) = (mpsc::channel(), launcher.clone());
        thread::spawn(move || pump_input(&chunks, feed.into(), &launcher));
        Ok((Self { input, terminal: terminal.map(|(ours, _)| ours), pumps }, [stdin.into(), stdout, stderr]))
    }
}

/// Our end, and the command's. The host's own terminal echoes, edits lines and ends them.
fn open_terminal(job: &Job) -> Result<(OwnedFd, OwnedFd)> {
    let (ws_row, ws_col) = job.rows_and_columns;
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
        launcher.tell(&FromGuest::Output(stream, buffer[..length].to_vec()));
    }
}

fn pump_input(chunks: &mpsc::Receiver<Vec<u8>>, mut to: File, launcher: &Launcher) -> io::Result<()> {
    loop {
        launcher.tell(&FromGuest::WantsInput);
        match chunks.recv() {
            Ok(bytes) if !bytes.is_empty() => to.write_all(&bytes)?,
            Ok(_) if termios::isatty(&to) => to.write_all(&[END_OF_TERMINAL_INPUT])?,
            _ => return Ok(()),
        }
    }
}
