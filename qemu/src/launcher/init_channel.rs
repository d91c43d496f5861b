//! The launcher's end of the channel to the guest's init, and of the command's streams.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};

use crate::channel::{self, CHUNK, FromGuest, Stream, ToGuest};

/// A stream that is not ready is tried again after this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The command's streams have threads of their own, so that a slow reader or a hung guest never delays a signal.
#[derive(Clone)]
pub struct InitChannel(Sender<ToGuest>);

impl InitChannel {
    /// Also returns the messages that are not about the streams. The output flows only while they are read.
    pub fn connect(port: UnixStream) -> io::Result<(Self, impl Iterator<Item = FromGuest> + Send)> {
        let (sender, outgoing) = mpsc::channel();
        let init = Self(sender);
        let writer = port.try_clone()?;
        thread::spawn(move || outgoing.iter().try_for_each(|message| channel::send(&writer, &message)));

        let duplicate = |fd: BorrowedFd| fd.try_clone_to_owned().map(File::from);
        let stdin = duplicate(io::stdin().as_fd())?;
        let mut stdout = Some(duplicate(io::stdout().as_fd())?);
        let mut stderr = Some(duplicate(io::stderr().as_fd())?);
        let (request_input, input_requests) = mpsc::sync_channel(1);
        let for_input = init.clone();
        thread::spawn(move || {
            for () in input_requests {
                for_input.send(ToGuest::Input(read_input(&stdin)));
            }
        });
        let for_output = init.clone();
        let others = channel::messages(port).filter_map(move |message| {
            match message {
                FromGuest::WantsInput => _ = request_input.try_send(()),
                FromGuest::Output(stream, bytes) => {
                    let file = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
                    for_output.write_output(file, stream, &bytes);
                }
                message => return Some(message),
            }
            None
        });
        Ok((init, others))
    }

    pub fn send(&self, message: ToGuest) {
        let _ = self.0.send(message);
    }

    fn write_output(&self, to: &mut Option<File>, stream: Stream, bytes: &[u8]) {
        if to.as_ref().is_some_and(|file| write_blocking(file, bytes).is_err()) {
            *to = None;
            self.send(ToGuest::Close(stream));
        }
    }
}

/// Writes all the bytes, even if another process has made the file non-blocking.
fn write_blocking(mut to: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(RETRY_INTERVAL),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// Returns no bytes at the end of the input. In a background job it waits for the terminal, where a plain
/// read would stop the process.
fn read_input(mut stdin: &File) -> Vec<u8> {
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let mut buffer = vec![0; CHUNK];
    loop {
        match stdin.read(&mut buffer) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EIO | libc::EAGAIN)) => {
                thread::sleep(5 * RETRY_INTERVAL)
            }
            length => return buffer[..length.unwrap_or(0)].to_vec(),
        }
    }
}
