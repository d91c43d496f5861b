//! What the monitor and the guest's init tell each other, over a virtio serial port.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The first process. The name tells softefa that it is one.
pub const INIT: &str = "/softefa-guest-init";
/// In the initramfs, as are the modules.
pub const JOB: &str = "/job";
pub const ROOT_TAG: &str = "root";
pub const MODULES_TAG: &str = "modules";
pub const CHUNK: usize = 32 << 10;
/// A guest cannot make the monitor hold more than this.
const LONGEST_FRAME: u64 = 2 * CHUNK as u64;

pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

pub fn module_path(name: &str) -> PathBuf {
    format!("/{name}.ko").into()
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// The first is the working directory.
    pub shares: Vec<OsString>,
    pub has_modules_directory: bool,
    /// In the order of loading.
    pub modules: Vec<JobModule>,
    pub hostname: String,
    pub address: Ipv4Addr,
    pub hosts: Vec<(Ipv4Addr, String)>,
    pub has_outside_network: bool,
    /// Which of stdin, stdout and stderr are a terminal.
    pub terminals: [bool; 3],
    pub rows_and_columns: (u16, u16),
    pub reports_listening: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobModule {
    pub name: String,
    /// The file in the modules directory that it stands in for, so that `modprobe` loads it again.
    pub replaces: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    Start,
    /// One for each [`FromGuest::WantsInput`]. An empty one is the end.
    Input(Vec<u8>),
    Signal(i32),
    /// Nobody reads it any more.
    Close(Stream),
    PowerOff,
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    Ready,
    WantsInput,
    Output(Stream, Vec<u8>),
    Signalled,
    Listening,
    Exited(u8),
    CannotRun { errno: i32 },
    Failed(String),
}

/// Frames start and end with a zero, so the half that a rebooting guest leaves spoils no other.
pub fn send(mut port: impl Write, message: &impl Serialize) -> io::Result<()> {
    let frame = postcard::to_stdvec_cobs(message).map_err(io::Error::other)?;
    port.write_all(&[&[0], &frame[..]].concat())
}

pub fn messages<T: DeserializeOwned>(port: impl Read) -> impl Iterator<Item = T> {
    let mut port = BufReader::with_capacity(CHUNK, port);
    let frames = std::iter::from_fn(move || {
        let mut frame = Vec::new();
        (port.by_ref().take(LONGEST_FRAME).read_until(0, &mut frame).ok()? > 0).then_some(frame)
    });
    frames.filter_map(|mut frame| postcard::from_bytes_cobs(&mut frame).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_frame_spoils_no_other() {
        let mut bytes = Vec::new();
        send(&mut bytes, &FromGuest::Output(Stream::Stdout, vec![1; 100])).unwrap();
        bytes.truncate(50);
        send(&mut bytes, &FromGuest::Exited(3)).unwrap();
        assert!(matches!(messages(&bytes[..]).collect::<Vec<_>>()[..], [FromGuest::Exited(3)]));
    }
}
