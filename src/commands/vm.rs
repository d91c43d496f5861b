//! `softefa vm`, and what `pair --vm` shares with it: each guest has a launcher process.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use softefa_fabric::topology::NodeName;
use softefa_os::quantity;
use softefa_qemu::launcher::{Accelerator, Ending, Role, Spec};
use softefa_qemu::{Arch, KernelChoice, Source, launcher};

use crate::options::{AdminApiOption, RunOptions, UserCommand};
use crate::session::{self, Session, cannot_run, panics};

#[derive(Args)]
pub struct Vm {
    /// The guest's node, which it has to itself
    #[arg(long, value_name = "NAME", default_value = "node0")]
    pub node: NodeName,

    #[command(flatten)]
    pub common: RunOptions,

    #[command(flatten)]
    pub command: UserCommand,

    #[command(flatten)]
    pub guest: GuestOptions,

    /// Boot this raw or qcow2 image, which stays unchanged, and show its serial console
    #[arg(long, value_name = "IMAGE", value_parser = OsStringValueParser::new().try_map(file), help_heading = HEADING)]
    #[arg(conflicts_with_all = ["words", "kernel", "kernel_src", "append", "root", "module", "module_src", "share", "gdb", "coverage", "gpus"])]
    disk: Option<OsString>,
}

pub const HEADING: &str = "Guests";

#[derive(Args)]
#[command(next_help_heading = HEADING)]
pub struct GuestOptions {
    /// The guest's architecture [default: this machine's]
    #[arg(long, value_name = "x86-64|arm64")]
    #[arg(value_parser = |text: &str| text.trim().parse::<Arch>().or(Err("give x86-64 or arm64")))]
    arch: Option<Arch>,

    /// `latest`, `latest-16k`, `6.12`, `debug` (of 6.12), `debug-latest`, or the path of a kernel image [default: latest]
    #[arg(long, value_parser = OsStringValueParser::new().try_map(kernel))]
    kernel: Option<KernelChoice>,

    /// Build a debug kernel from this tree of Linux, and boot it
    #[arg(long, value_name = "DIR", value_parser = OsStringValueParser::new().try_map(directory), conflicts_with = "kernel")]
    kernel_src: Option<OsString>,

    /// Add the lines that the driver runs to lcov.info and summary.txt in this directory
    #[arg(long, value_name = "DIR")]
    coverage: Option<PathBuf>,

    /// Add this to the kernel's command line
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true)]
    append: Vec<String>,

    /// Boot from this directory, which stays unchanged [default: Debian 13]
    #[arg(long, value_name = "DIR", value_parser = OsStringValueParser::new().try_map(directory))]
    root: Option<OsString>,

    /// Load this module; an efa.ko replaces the kernel's own
    #[arg(long, value_name = "FILE", value_parser = OsStringValueParser::new().try_map(file))]
    module: Vec<OsString>,

    /// Build the modules in this directory, and load them
    #[arg(long, value_name = "DIR", value_parser = OsStringValueParser::new().try_map(directory))]
    module_src: Vec<OsString>,

    /// Share this directory, besides the current one
    #[arg(long, value_name = "DIR", value_parser = OsStringValueParser::new().try_map(directory))]
    share: Vec<OsString>,

    /// Wait for a debugger before booting
    #[arg(long)]
    gdb: bool,

    /// Let the guest reach the outside, and the host's loopback at 10.0.2.2
    #[arg(long)]
    network: bool,

    /// Put the cards behind a virtual IOMMU
    #[arg(long)]
    iommu: bool,

    /// The number of virtual CPUs
    #[arg(long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=255))]
    cpus: u16,

    /// The guest's memory, such as 512M or 4G
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = mebibytes)]
    memory: u32,

    /// [default: kvm if a trial boot works]
    #[arg(long, value_name = "kvm|tcg")]
    #[arg(value_parser = |text: &str| text.parse::<Accelerator>().or(Err("give kvm or tcg")))]
    accel: Option<Accelerator>,

    #[command(flatten)]
    api: AdminApiOption,
}

fn kernel(text: OsString) -> Result<KernelChoice> {
    Ok(match text.to_str() {
        Some("latest") => KernelChoice::Latest,
        Some("latest-16k") => KernelChoice::Latest16k,
        Some("6.12") => KernelChoice::Stable,
        Some("debug") => KernelChoice::Debug(Source::Stable),
        Some("debug-latest") => KernelChoice::Debug(Source::Latest),
        _ => KernelChoice::File(file(text).map_err(|error| {
            anyhow::anyhow!("{error}; give latest, latest-16k, 6.12, debug, debug-latest or a kernel image")
        })?),
    })
}

fn file(path: OsString) -> Result<OsString> {
    let path = fs::canonicalize(path)?;
    if path.is_file() { Ok(path.into()) } else { bail!("it is not a file") }
}

fn directory(path: OsString) -> Result<OsString> {
    let path = fs::canonicalize(path)?;
    if path.is_dir() { Ok(path.into()) } else { bail!(ErrorKind::NotADirectory) }
}

fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let size = quantity::size(text, 1 << 20).and_then(|bytes| (bytes >> 20).try_into().ok());
    size.filter(|size| (256..=1 << 20).contains(size)).ok_or("give a size from 256M to 1024G")
}

pub struct Guest {
    pub launcher: Command,
    pub directory: PathBuf,
}

impl GuestOptions {
    fn arch(&self) -> Result<Arch> {
        let arch = self.arch.unwrap_or(Arch::HOST);
        let is_arm64 = arch == Arch::Arm64;
        ensure!(is_arm64 || !arch.is_foreign(), "an arm64 machine runs only arm64 guests");
        ensure!(!(is_arm64 && self.iommu), "--iommu needs an x86-64 guest");
        ensure!(
            is_arm64 || !matches!(self.kernel, Some(KernelChoice::Latest16k)),
            "--kernel latest-16k needs --arch arm64"
        );
        ensure!(
            !(arch.is_foreign() && matches!(self.accel, Some(Accelerator::Kvm))),
            "KVM cannot run another architecture"
        );
        Ok(arch)
    }

    fn kernel(&self) -> Result<KernelChoice> {
        Ok(match (&self.kernel, &self.coverage) {
            (Some(KernelChoice::Latest | KernelChoice::Latest16k | KernelChoice::Stable), Some(_)) => {
                bail!("Debian's kernels have no gcov, so --coverage needs --kernel debug")
            }
            (Some(kernel), _) => kernel.clone(),
            (None, None) if self.kernel_src.is_none() => KernelChoice::Latest,
            (None, _) => KernelChoice::Debug(self.kernel_src.clone().map_or(Source::Stable, Source::Tree)),
        })
    }

    pub fn prepare(
        &self,
        session: &mut Session,
        node: &NodeName,
        role: Role,
        command: Vec<OsString>,
        disk: Option<OsString>,
    ) -> Result<Guest> {
        let kernel = self.kernel()?;
        let coverage = self.coverage.as_ref().map(|path| {
            let made = fs::create_dir_all(path).and_then(|()| fs::canonicalize(path));
            made.map(Into::into).with_context(|| format!("cannot make {} for --coverage", path.display()))
        });
        let here = std::env::current_dir().context("cannot share the current directory")?;
        let spec = Spec {
            fabric: session.fabric().path().into(),
            node: node.clone(),
            command,
            role,
            arch: self.arch()?,
            kernel,
            disk,
            coverage: coverage.transpose()?,
            root: self.root.clone(),
            append: self.append.clone(),
            modules: self.module.clone(),
            module_sources: self.module_src.clone(),
            shares: [here.into()].into_iter().chain(self.share.iter().cloned()).collect(),
            accelerator: self.accel,
            cpus: self.cpus,
            memory_mib: self.memory,
            admin_api: self.api.admin_api,
            iommu: self.iommu,
            outside_network: self.network,
            gdb: self.gdb,
            check: session.is_checked(),
            gpus: session.gpus_of(node)?,
        };
        let directory = session.scratch().join(format!("guest-{node}"));
        spec.store(&directory)?;
        // This path names our own program, even if its file has been replaced since.
        let mut launcher = Command::new("/proc/self/exe");
        launcher.arg("launch-guest").arg(&directory).env_remove("LD_PRELOAD");
        Ok(Guest { launcher, directory })
    }
}

pub fn run(arguments: &Vm) -> Result<u8> {
    let Vm { node, command, .. } = arguments;
    session::conduct(&arguments.common, std::slice::from_ref(node), |session| {
        let mut guest = arguments.guest.prepare(
            session,
            node,
            Role::Alone,
            command.words.clone(),
            arguments.disk.clone(),
        )?;
        Ok(session.run_to_end(&mut guest.launcher))
    })
}

/// Runs in the launcher process. `directory` is the guest's, within the run's scratch directory.
pub fn launch_guest(directory: &Path) -> Result<u8> {
    if let Some(scratch) = directory.parent() {
        panics::set_enclosing_run(scratch.into());
    }
    let spec = Spec::load(directory)?;
    Ok(match launcher::run(&spec, directory)? {
        Ending::Exited(status) => status,
        Ending::CannotRun(error) => {
            cannot_run(&spec.command[0], &error, "a guest sees only its own root and the shared directories")
        }
    })
}

/// Says whether this is a guest of ours, and the command line names no fabric within it.
pub fn is_call_from_guest() -> bool {
    softefa_qemu::init::calls::are_served()
        && std::env::var_os(softefa_fabric::environment::FABRIC).is_none()
        && std::env::args_os().all(|it| it.to_str().is_some_and(|it| !it.starts_with("--fabric")))
}
