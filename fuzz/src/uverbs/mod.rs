//! The uverbs ioctl, on a device of a private hub. Every refusal is the program's own fault, and
//! closing the device leaves nothing behind.

mod ioctl;
mod program;
mod verbs;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{LazyLock, Mutex};

use softefa_verbs::{Effect, Error, process};

use self::ioctl::Ioctl;
use self::program::Process;
use self::verbs::{OTHERS, SET_UP, Verb};
use crate::input::Input;

/// Each call can make a channel, and a process has only so many descriptors.
const MAX_CALLS: usize = 48;

static PROCESS: LazyLock<Mutex<Process>> = LazyLock::new(|| Process::start().into());

struct Device {
    fd: OwnedFd,
    channels: Vec<OwnedFd>,
}

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let process = &mut PROCESS.lock().unwrap();
    let mut device = Device { fd: process.open(), channels: Vec::new() };
    for &verb in &SET_UP[..SET_UP.len() - input.below(SET_UP.len() + 1)] {
        device.call(process, verb, &mut Input::new(&[])).unwrap();
    }
    let verbs = [&SET_UP[..], &SET_UP, &OTHERS].concat();
    for _ in 0..MAX_CALLS {
        if input.is_empty() {
            break;
        }
        if let Err(error) = device.call(process, input.pick(&verbs), input) {
            let message = error.to_string();
            assert!(!error.is_ours(), "{message}");
        }
    }
    for fd in device.channels.iter().chain([&device.fd]) {
        process::release(fd.as_fd());
    }
    let left = process.restrack();
    assert!(left.is_empty(), "{left:?}");
}

impl Device {
    fn call(&mut self, process: &Process, verb: Verb, input: &mut Input) -> Result<(), Error> {
        let channels: Vec<_> = self.channels.iter().map(AsRawFd::as_raw_fd).collect();
        let mut ioctl = Ioctl::new(input, process, &channels);
        verb(&mut ioctl);
        process.arena_file.write_all_at(&ioctl.finish(), 0).unwrap();
        // SAFETY: each address in a request is unmapped, or lies in the arena that is kept for them.
        #[allow(unsafe_code, reason = "the ioctl writes to the addresses in it")]
        let effect = unsafe { process::ioctl(self.fd.as_fd(), process.request_address()) }?;
        if let Effect::Channel(fd) = effect {
            self.channels.push(fd);
        }
        Ok(())
    }
}
