//! Starts QEMU, and a file server for each directory that the guest sees.

use std::fs::{self, File};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, getegid, geteuid, set_parent_process_death_signal};

use super::ethernet::Ethernet;
use super::{Accelerator, Spec, debugger, initramfs};
use crate::channel;
use crate::image::{Arch, Kernel, Qemu, Root};
use crate::server::qemu_options;

const CHILDREN_LOG: &str = "helpers.log";
/// The console shows warnings and worse. After a panic the kernel halts, for the launcher to see.
const KERNEL_OPTIONS: &str = "loglevel=5 panic=0 mitigations=off no_timer_check printk.devkmsg=on";
/// The clocksource watchdog of Linux 7 waits for the other CPU with interrupts off. Early in a boot its time-out counts
/// jiffies, and so never ends if that CPU is in `stop_machine`.
pub const X86_OPTIONS: &str = "tsc=nowatchdog";
/// `--check` turns on what a stock kernel has for finding bugs. Drivers use the general caches, and watching the
/// others too would make a guest much slower.
const CHECK_OPTIONS: &str = "slab_debug=FZPU,kmalloc-* page_poison=1 kfence.sample_interval=10";
/// KASAN does all that better. Without this it would report only once.
const DEBUG_OPTIONS: &str = "kasan_multi_shot";

/// A process that ends with the launcher, and that the terminal's signals do not reach.
pub struct ChildProcess(Child);

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        Self::spawn_with(command, &[])
    }

    /// The child inherits `descriptors` under their own numbers.
    fn spawn_with(command: &mut Command, descriptors: &[OwnedFd]) -> io::Result<Self> {
        for fd in descriptors {
            fcntl_setfd(fd, FdFlags::empty())?;
        }
        let before_exec = || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        #[allow(unsafe_code, reason = "runs between fork and exec")]
        unsafe { command.process_group(0).pre_exec(before_exec) }.spawn().map(Self)
    }

    /// Runs a program that has the terminal, and that must get the chance to restore it.
    pub fn run_in_foreground(command: &mut Command) -> io::Result<ExitStatus> {
        // SAFETY: the closure only makes a system call, which is safe after a fork.
        #[allow(unsafe_code, reason = "runs between fork and exec")]
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) }.status()
    }

    /// Returns `None` while the process runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok()?
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What a guest has, however it boots.
pub struct Machine<'a> {
    pub spec: &'a Spec,
    pub qemu: &'a Qemu,
    pub accelerator: Accelerator,
    pub ethernet: &'a Ethernet,
    pub cards: &'a [PathBuf],
}

/// A guest that boots into softefa's init.
pub struct VmConfig<'a> {
    pub machine: Machine<'a>,
    pub kernel: &'a Kernel,
    pub tools: &'a Root,
    pub root: &'a Path,
}

/// A directory that the guest mounts through virtiofs.
struct Share<'a> {
    tag: String,
    directory: &'a Path,
    writable: bool,
}

pub struct RunningVm {
    /// QEMU comes first, and so ends first.
    pub children: Vec<ChildProcess>,
    /// The pipe reaches its end when QEMU ends.
    pub console: PipeReader,
    pub channel: UnixStream,
    /// This socket carries the QEMU Machine Protocol.
    pub qmp: UnixStream,
}

/// Returns the first errors that QEMU and the file servers have printed.
pub fn children_errors() -> String {
    let log = String::from_utf8_lossy(&fs::read(CHILDREN_LOG).unwrap_or_default()).into_owned();
    log.lines().filter(|line| !line.contains("warning:")).take(5).collect::<Vec<_>>().join("; ")
}

impl Machine<'_> {
    pub fn command(&self) -> Command {
        let spec = self.spec;
        let mut qemu = self.qemu.command();
        qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]);
        // Graviton2 has these cores. Newer ones sign their pointers, which is slow to emulate.
        let arm64_cpu = if matches!(self.accelerator, Accelerator::Tcg) { "neoverse-n1" } else { "max" };
        qemu.args(["-machine", spec.arch.choose("sata=off,smbus=off", "virt"), "-serial", "stdio"]);
        qemu.args(["-cpu", spec.arch.choose("max", arm64_cpu)]);
        qemu.args(["-accel", &self.accelerator.to_string(), "-smp", &spec.cpus.to_string()]);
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
            qemu.args(["-S", "-gdb", &format!("unix:{},server=on,wait=off", debugger::SOCKET)]);
        }
        qemu.args(["-netdev", &format!("{},id=link", self.ethernet.qemu_backend())]);
        qemu.args(["-device", &format!("virtio-net-pci,netdev=link,romfile=,mac={}", self.ethernet.mac())]);
        if spec.outside_network {
            qemu.args(["-netdev", "user,id=outside", "-device", "virtio-net-pci,netdev=outside,romfile="]);
        }
        qemu
    }

    pub fn card_options(&self) -> Vec<String> {
        qemu_options(self.spec.arch, &format!("{}M", self.spec.memory_mib), self.cards)
    }
}

impl VmConfig<'_> {
    pub fn start(&self) -> Result<RunningVm> {
        let spec = self.machine.spec;
        let log = File::options().append(true).create(true).open(CHILDREN_LOG)?;
        let mut qemu = self.machine.command();
        qemu.arg("-kernel").arg(&self.kernel.image).args([
            "-initrd",
            initramfs::FILE,
            "-append",
            &self.kernel_options(),
        ]);
        let mut children = Vec::new();
        for Share { tag, directory, writable } in self.shares() {
            children
                .push(self.serve_files(&tag, directory, writable, &log).context("cannot start virtiofsd")?);
            qemu.args(["-chardev", &format!("socket,id={tag},path={tag}")]);
            qemu.args(["-device", &format!("vhost-user-fs-pci,chardev={tag},tag={tag}")]);
        }
        let (channel, its_channel) = UnixStream::pair()?;
        let (qmp, its_qmp) = UnixStream::pair()?;
        qemu.args(["-chardev", &format!("socket,id=channel,fd={}", its_channel.as_raw_fd())]);
        qemu.args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=channel"]);
        qemu.args([
            "-chardev",
            &format!("socket,id=control,fd={}", its_qmp.as_raw_fd()),
            "-qmp",
            "chardev:control",
        ]);
        qemu.args(self.machine.card_options());

        let mut inherited = vec![its_channel.into(), its_qmp.into()];
        for (options, memory) in (0..spec.gpus).map(super::gpus::device).collect::<Result<Vec<_>, _>>()? {
            qemu.args(options);
            inherited.push(memory);
        }
        let (console, its_console) = io::pipe()?;
        qemu.stdin(Stdio::null()).stdout(its_console).stderr(log);
        tracing::debug!("{qemu:?}");
        children.insert(0, ChildProcess::spawn_with(&mut qemu, &inherited).context("cannot start QEMU")?);
        Ok(RunningVm { children, console, channel, qmp })
    }

    fn kernel_options(&self) -> String {
        let spec = self.machine.spec;
        let init = format!("rdinit={} LD_LIBRARY_PATH={}", channel::INIT, channel::LIBRARIES);
        let optional = [
            (spec.arch == Arch::X86_64, X86_OPTIONS),
            (spec.iommu, "intel_iommu=on"),
            (spec.gdb, "nokaslr"),
            (spec.check && !self.kernel.is_debug, CHECK_OPTIONS),
            (self.kernel.is_debug, DEBUG_OPTIONS),
        ];
        let mut options = vec![spec.arch.console(), KERNEL_OPTIONS, &init];
        options.extend(optional.into_iter().filter_map(|(is_wanted, option)| is_wanted.then_some(option)));
        options.extend(spec.append.iter().map(String::as_str));
        options.join(" ")
    }

    fn shares(&self) -> Vec<Share<'_>> {
        let mut shares = vec![Share { tag: channel::ROOT_TAG.into(), directory: self.root, writable: false }];
        if let Some(directory) = &self.kernel.modules {
            shares.push(Share { tag: channel::MODULES_TAG.into(), directory, writable: false });
        }
        for (index, path) in self.machine.spec.shares.iter().enumerate() {
            shares.push(Share { tag: channel::share_tag(index), directory: Path::new(path), writable: true });
        }
        shares
    }

    /// The guest's root user is the host's user, who needs no privilege.
    fn serve_files(
        &self,
        socket: &str,
        directory: &Path,
        writable: bool,
        log: &File,
    ) -> io::Result<ChildProcess> {
        let listener = OwnedFd::from(UnixListener::bind(socket)?);
        let mut server = self.tools.command("usr/libexec/virtiofsd");
        server.args(["--fd", &listener.as_raw_fd().to_string(), "--shared-dir"]).arg(directory);
        server.args(["--sandbox=none", "--seccomp=none", "--log-level=error", "--inode-file-handles=never"]);
        server.args([
            format!("--translate-uid=map:0:{}:1", geteuid().as_raw()),
            format!("--translate-gid=map:0:{}:1", getegid().as_raw()),
        ]);
        server.args(if writable { &["--cache=auto"][..] } else { &["--cache=always", "--readonly"] });
        // FUSE passes the guest's flags on as they are, and arm64's O_DIRECTORY is x86-64's O_DIRECT.
        server.args((writable && !self.machine.spec.arch.is_foreign()).then_some("--allow-direct-io"));
        ChildProcess::spawn_with(
            server.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?),
            &[listener],
        )
    }
}
