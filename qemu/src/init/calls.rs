//! Lets a program in the guest run `softefa fault` and `softefa status`, which the launcher does on the host.

use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::{Context, Result, bail};

use super::Launcher;
use crate::channel::{self, FromGuest, Reply, Stream};

const SOCKET: &str = "/run/softefa-launcher";

/// Passes one call at a time to the launcher, whose replies must go to the sender that this returns.
pub(super) fn serve(launcher: Launcher) -> io::Result<Sender<Reply>> {
    let listener = UnixListener::bind(SOCKET)?;
    let (sender, replies) = mpsc::channel();
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let Some(arguments) = channel::messages(&caller).next() else { continue };
            launcher.send(&FromGuest::Call(arguments));
            for reply in &replies {
                let _ = channel::send(&caller, &reply);
                if matches!(reply, Reply::Exited(_)) {
                    break;
                }
            }
        }
    });
    Ok(sender)
}

pub fn are_served() -> bool {
    Path::new(SOCKET).exists()
}

/// Returns the exit status.
pub fn call(arguments: &[String]) -> Result<u8> {
    let init = UnixStream::connect(SOCKET).context("cannot reach the guest's init")?;
    channel::send(&init, &arguments)?;
    for reply in channel::messages(&init) {
        match reply {
            Reply::Output(Stream::Stdout, bytes) => io::stdout().write_all(&bytes)?,
            Reply::Output(Stream::Stderr, bytes) => io::stderr().write_all(&bytes)?,
            Reply::Exited(status) => return Ok(status),
        }
    }
    bail!("the guest's init gave no answer")
}
