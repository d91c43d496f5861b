//! The guest's first process: sets the machine up, runs the command, and stands in for it.

mod audit;
pub mod calls;
mod cards;
mod command;
mod network;
mod system;

use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::system::{RebootCommand, reboot};

use crate::channel;
use crate::channel::{DRIVER, FromGuest, Job, ToGuest};

pub fn is_this_process() -> bool {
    std::process::id() == 1 && std::env::args_os().next().is_some_and(|name| name == channel::INIT)
}

/// A failure before the channel is open goes to the console, and the kernel then panics.
pub fn run() -> Result<()> {
    let job: Job = postcard::from_bytes(&fs::read(channel::JOB)?)
        .context("the guest's softefa is of another version than the host's")?;
    system::mount_kernel_filesystems()?;
    let loaded = job.modules.iter().try_for_each(|module| {
        cards::set_autoprobe(!(job.has_debugger && module.name == DRIVER))?;
        system::load_module(&module.name)
    });
    cards::set_autoprobe(true)?;
    let port = match open_port() {
        Ok(port) => port,
        Err(error) => return loaded.and(Err(error)),
    };
    let launcher = Launcher(Arc::new(Mutex::new(port.try_clone()?)));
    let mut messages = channel::messages(port);
    if job.has_debugger {
        for module in &job.modules {
            launcher.send(&FromGuest::Sections {
                module: module.name.clone(),
                sections: system::sections_of(&module.name),
            });
        }
        launcher.send(&FromGuest::Loaded);
        messages.find(|message| matches!(message, ToGuest::Probe));
        cards::probe_all();
    }
    let prepared = loaded.and_then(|()| system::enter_root(&job)).and_then(|()| network::configure(&job));
    if let Err(error) = prepared.and_then(|()| command::run(&job, messages, &launcher)) {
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
