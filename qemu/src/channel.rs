//! What the launcher and the guest's init tell each other, over a virtio serial port.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// This is the guest's first process. By this name softefa knows that it is that process.
pub const INIT: &str = "/softefa-guest-init";
/// The initramfs has the [`Job`] in this file.
pub const JOB: &str = "/job";
/// This folder of the initramfs has init's libraries, and is its `LD_LIBRARY_PATH`.
pub const LIBRARIES: &str = "/libraries";
/// That folder has the dynamic loader under this name.
pub const LOADER: &str = "loader";
pub const DRIVER: &str = "efa";
pub const ROOT_TAG: &str = "root";
pub const MODULES_TAG: &str = "modules";
pub const CHUNK: usize = 32 << 10;
/// A guest cannot make the launcher hold more than this.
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
    /// The first share is the working directory.
    pub shares: Vec<OsString>,
    pub has_modules_directory: bool,
    /// The modules are in the order of loading.
    pub modules: Vec<JobModule>,
    pub hostname: String,
    pub address: Ipv4Addr,
    pub hosts: Vec<(Ipv4Addr, String)>,
    pub has_outside_network: bool,
    pub terminal: Terminal,
    pub reports_listening: bool,
    /// The driver probes only after [`FromGuest::Loaded`] and [`ToGuest::Probe`].
    pub has_debugger: bool,
    /// After the command, init unbinds the driver and looks for what it has left.
    pub audits: bool,
    pub sends_coverage: bool,
}

/// The size of the host's terminal, and which of the standard streams are connected to it.
#[derive(Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    pub is_stdin: bool,
    pub is_stdout: bool,
    pub is_stderr: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobModule {
    pub name: String,
    /// The module replaces this file of the modules directory, so that `modprobe` loads it again.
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
    /// The launcher sends one for each [`FromGuest::WantsInput`]. An empty one is the end of the input.
    Input(Vec<u8>),
    Signal(i32),
    /// The stream has lost its reader on the host.
    Close(Stream),
    PowerOff,
    Probe,
    /// The card behind the root port with this address has gone.
    Remove(String),
    Rescan,
    Reply(Reply),
}

/// Part of the outcome of a [`FromGuest::Call`].
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Output(Stream, Vec<u8>),
    Exited(u8),
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    Ready,
    WantsInput,
    Output(Stream, Vec<u8>),
    Signalled,
    Listening,
    Exited(u8),
    CannotRun {
        errno: i32,
    },
    Failed(String),
    /// This has the name and the address of each section of a module.
    Sections {
        module: String,
        sections: Vec<(String, String)>,
    },
    Loaded,
    /// The kernel has let go of the card behind this root port.
    Removed(String),
    /// A program in the guest has run `softefa` with these arguments.
    Call(Vec<String>),
    /// This is a line of a report that the kernel does not print on its console.
    Report(String),
    /// This is the next part of the counts that gcov would have written to this path.
    Coverage(String, Vec<u8>),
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
