//! The guest's first process: sets the machine up, runs the command, and stands in for it.

mod command;
mod network;
mod system;

use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rustix::system::{RebootCommand, reboot};

use crate::channel;
use crate::channel::{FromGuest, Job};

pub fn is_this_process() -> bool {
    std::process::id() == 1 && std::env::args_os().next().is_some_and(|name| name == channel::INIT)
}

/// A failure before the channel is open goes to the console, and the kernel then panics.
pub fn run() -> Result<()> {
    let job: Job = postcard::from_bytes(&fs::read(channel::JOB)?)?;
    system::mount_kernel_filesystems()?;
    let loaded = job.modules.iter().try_for_each(|module| system::load_module(&module.name));
    let port = match open_port() {
        Ok(port) => port,
        Err(error) => return loaded.and(Err(error)),
    };
    let launcher = Launcher(Arc::new(Mutex::new(port.try_clone()?)));
    let prepared = loaded.and_then(|()| system::enter_root(&job)).and_then(|()| network::configure(&job));
    if let Err(error) = prepared.and_then(|()| command::run(&job, port, &launcher)) {
        launcher.send(&FromGuest::Failed(format!("{error:#}")));
    }
    loop {
        std::thread::park();
    }
}

fn open_port() -> Result<File> {
    let is_port = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"vport");
    let open = || {
        File::options()
            .read(true)
            .write(true)
            .open(fs::read_dir("/dev").ok()?.flatten().find(is_port)?.path())
            .ok()
    };
    // The driver adds its ports in the background.
    for _ in 0..3000 {
        if let Some(port) = open() {
            return Ok(port);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("the kernel needs CONFIG_VIRTIO_PCI and CONFIG_VIRTIO_CONSOLE")
}

/// The sending side of the channel to the launcher.
#[derive(Clone)]
struct Launcher(Arc<Mutex<File>>);

impl Launcher {
    fn send(&self, message: &FromGuest) {
        let _ = channel::send(&*self.0.lock(), message);
    }
}

fn shut_down(how: RebootCommand) {
    rustix::fs::sync();
    let _ = reboot(how);
}
