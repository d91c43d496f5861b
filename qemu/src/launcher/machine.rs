//! Starts QEMU, and a file server for each directory that the guest sees.

use std::fs::{self, File};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, getegid, geteuid, set_parent_process_death_signal};

use super::ethernet::Ethernet;
use super::{Accelerator, Spec, initramfs};
use crate::channel;
use crate::image::{Kernel, Qemu, Root};
use crate::server::qemu_options;

pub const GDB: &str = "gdb";
const HELPERS_LOG: &str = "helpers.log";
/// The console shows warnings and worse. After a panic the kernel halts, for the monitor to see.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 loglevel=5 panic=0 mitigations=off no_timer_check printk.devkmsg=on";

/// A process that ends with the monitor, and is deaf to the terminal's signals.
pub struct Helper(Child);

impl Helper {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        Self::spawn_with(command, &[])
    }

    /// It inherits `descriptors` under their own numbers.
    fn spawn_with(command: &mut Command, descriptors: &[OwnedFd]) -> io::Result<Self> {
        descriptors.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?;
        let tie = || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        #[allow(unsafe_code, reason = "runs between fork and exec")]
        unsafe { command.process_group(0).pre_exec(tie) }.spawn().map(Self)
    }

    pub fn end(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.end();
    }
}

pub struct Machine<'a> {
    pub spec: &'a Spec,
    pub qemu: &'a Qemu,
    pub kernel: &'a Kernel,
    pub tools: &'a Root,
    pub root: &'a Path,
    pub accelerator: Accelerator,
    pub link: &'a Ethernet,
    pub cards: &'a [PathBuf],
}

pub struct Running {
    /// QEMU comes first, and so ends first.
    pub helpers: Vec<Helper>,
    /// Ends when QEMU does.
    pub console: PipeReader,
    pub channel: UnixStream,
    /// QEMU's machine protocol.
    pub control: UnixStream,
}

pub fn helpers_last_words() -> String {
    let log = String::from_utf8_lossy(&fs::read(HELPERS_LOG).unwrap_or_default()).into_owned();
    log.lines().filter(|line| !line.contains("warning:")).take(5).collect::<Vec<_>>().join("; ")
}

impl Machine<'_> {
    pub fn start(&self) -> Result<Running> {
        let (spec, log) = (self.spec, File::options().append(true).create(true).open(HELPERS_LOG)?);
        let mut qemu = self.qemu.command();
        qemu.args("-nodefaults -no-user-config -display none -machine q35,sata=off,smbus=off -cpu max -serial stdio".split(' '));
        qemu.args(["-accel", &self.accelerator.to_string(), "-smp", &spec.cpus.to_string()]);
        qemu.arg("-kernel").arg(&self.kernel.image).args([
            "-initrd",
            initramfs::FILE,
            "-append",
            &self.kernel_options(),
        ]);
        if spec.iommu {
            // It translates only for the devices that come after it.
            qemu.args([
                "-machine",
                "kernel-irqchip=split",
                "-device",
                "intel-iommu,intremap=on,caching-mode=on",
            ]);
        }
        if spec.gdb {
            qemu.args(["-S", "-gdb", &format!("unix:{GDB},server=on,wait=off")]);
        }

        let mut helpers = Vec::new();
        for (tag, directory, writable) in self.shares() {
            helpers
                .push(self.serve_files(&tag, directory, writable, &log).context("cannot start virtiofsd")?);
            qemu.args(["-chardev", &format!("socket,id={tag},path={tag}")]);
            qemu.args(["-device", &format!("vhost-user-fs-pci,chardev={tag},tag={tag}")]);
        }
        qemu.args(["-netdev", &format!("{},id=link", self.link.qemu_backend())]);
        qemu.args(["-device", &format!("virtio-net-pci,netdev=link,romfile=,mac={}", self.link.mac())]);
        if spec.outside_network {
            qemu.args(["-netdev", "user,id=outside", "-device", "virtio-net-pci,netdev=outside,romfile="]);
        }
        let ((channel, its_channel), (control, its_control)) = (UnixStream::pair()?, UnixStream::pair()?);
        qemu.args(["-chardev", &format!("socket,id=channel,fd={}", its_channel.as_raw_fd())]);
        qemu.args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=channel"]);
        qemu.args([
            "-chardev",
            &format!("socket,id=control,fd={}", its_control.as_raw_fd()),
            "-qmp",
            "chardev:control",
        ]);
        qemu.args(qemu_options(&format!("{}M", spec.memory_mib), self.cards));

        let mut inherited = vec![its_channel.into(), its_control.into()];
        for (options, memory) in (0..spec.gpus).map(super::gpus::device).collect::<Result<Vec<_>, _>>()? {
            qemu.args(options);
            inherited.push(memory);
        }
        let (console, its_console) = io::pipe()?;
        qemu.stdin(Stdio::null()).stdout(its_console).stderr(log);
        tracing::debug!("{qemu:?}");
        helpers.insert(0, Helper::spawn_with(&mut qemu, &inherited).context("cannot start QEMU")?);
        Ok(Running { helpers, console, channel, control })
    }

    fn kernel_options(&self) -> String {
        let init = format!("rdinit={} LD_LIBRARY_PATH={}", channel::INIT, initramfs::LIBRARIES);
        let optional = [(self.spec.iommu, "intel_iommu=on"), (self.spec.gdb, "nokaslr")];
        let options = [KERNEL_OPTIONS, &init]
            .into_iter()
            .chain(optional.into_iter().filter_map(|(on, option)| on.then_some(option)));
        options.chain(self.spec.append.iter().map(String::as_str)).collect::<Vec<_>>().join(" ")
    }

    fn shares(&self) -> impl Iterator<Item = (String, &Path, bool)> {
        let system =
            [(channel::ROOT_TAG, Some(self.root)), (channel::MODULES_TAG, self.kernel.modules.as_deref())];
        let users = self
            .spec
            .shares
            .iter()
            .enumerate()
            .map(|(index, path)| (channel::share_tag(index), Path::new(path), true));
        system.into_iter().filter_map(|(tag, directory)| Some((tag.into(), directory?, false))).chain(users)
    }

    /// The guest's root user is the host's user, who needs no privilege.
    fn serve_files(&self, socket: &str, directory: &Path, writable: bool, log: &File) -> io::Result<Helper> {
        let listener = OwnedFd::from(UnixListener::bind(socket)?);
        let mut server = self.tools.command("usr/libexec/virtiofsd");
        server.args(["--fd", &listener.as_raw_fd().to_string(), "--shared-dir"]).arg(directory);
        server.args(["--sandbox=none", "--seccomp=none", "--log-level=error", "--inode-file-handles=never"]);
        server.args([
            format!("--translate-uid=map:0:{}:1", geteuid().as_raw()),
            format!("--translate-gid=map:0:{}:1", getegid().as_raw()),
        ]);
        server.args(if writable {
            ["--cache=auto", "--allow-direct-io"]
        } else {
            ["--cache=always", "--readonly"]
        });
        Helper::spawn_with(
            server.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?),
            &[listener],
        )
    }
}
