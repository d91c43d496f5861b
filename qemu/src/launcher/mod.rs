//! The process that stands in for a guest on the host.
//!
//! It serves the cards, runs QEMU, and has the command's streams, signals and exit status. To the
//! rest of softefa it is an ordinary child.

mod accelerator;
mod calls;
mod console;
mod coverage;
mod debugger;
mod disk;
mod ethernet;
mod event_loop;
mod gpus;
mod init_channel;
mod initramfs;
mod job;
mod kernel_findings;
mod vm;

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use softefa_fabric::control::Client;
use softefa_fabric::environment;
use softefa_fabric::topology::{CardInfo, FabricDir, NodeName};

pub use self::accelerator::Accelerator;
use self::event_loop::{EventLoop, Remains};
use self::kernel_findings::Describer;
use self::vm::{Machine, VmConfig};
use crate::image::modules::Module;
use crate::image::{Cache, Kernel, Qemu, Root};
use crate::server::{AdminApi, Server, Surroundings};
use crate::{Arch, KernelChoice, image};

const SPEC: &str = "spec";
/// The launcher makes this file once the command listens on a TCP port.
const LISTENING: &str = "listening";

/// A guest, as its user asked for it. Paths are absolute.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub fabric: OsString,
    pub node: NodeName,
    pub command: Vec<OsString>,
    pub role: Role,
    pub arch: Arch,
    pub kernel: KernelChoice,
    /// The guest boots this image, and not `kernel` and `root`.
    pub disk: Option<OsString>,
    pub coverage: Option<OsString>,
    pub root: Option<OsString>,
    pub append: Vec<String>,
    pub modules: Vec<OsString>,
    pub module_sources: Vec<OsString>,
    /// The first share is the working directory.
    pub shares: Vec<OsString>,
    pub accelerator: Option<Accelerator>,
    pub cpus: u16,
    pub memory_mib: u32,
    pub admin_api: AdminApi,
    pub iommu: bool,
    pub outside_network: bool,
    pub gdb: bool,
    pub check: bool,
    pub gpus: usize,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Alone,
    Server,
    /// The guest boots at once, and starts the command when the guest in that directory listens.
    ClientOf(OsString),
}

pub enum Ending {
    Exited(u8),
    CannotRun(io::Error),
}

impl Spec {
    /// Makes the directory that a launcher works in.
    pub fn store(&self, directory: &Path) -> Result<()> {
        fs::create_dir(directory)?;
        Ok(fs::write(directory.join(SPEC), postcard::to_stdvec(self)?)?)
    }

    pub fn load(directory: &Path) -> Result<Self> {
        Ok(postcard::from_bytes(&fs::read(directory.join(SPEC))?)?)
    }
}

pub fn is_listening(directory: &Path) -> bool {
    directory.join(LISTENING).exists()
}

/// Returns the address, on the Ethernet between guests, of the node whose first card this is.
pub fn address_of(card: &CardInfo) -> Ipv4Addr {
    ethernet::NicAddress::of(card).address()
}

/// Becomes the launcher. It works inside `directory`, where sockets have short names.
pub fn run(spec: &Spec, directory: &Path) -> Result<Ending> {
    environment::start_logging()?;
    let (cache, arch) = (Cache::locate()?, spec.arch);
    let foreign_init =
        (arch.is_foreign() && spec.disk.is_none()).then(initramfs::arm64_program).transpose()?;
    env::set_current_dir(directory)?;
    let (tools, debian) = (Root::for_guests(&cache, Arch::HOST)?, Root::for_guests(&cache, arch)?);
    let root = spec.root.as_ref().map_or(debian.path(), Path::new);
    let kernel = Kernel::find(&spec.kernel, arch, &cache, &tools, root)?;
    let qemu = Qemu::find(&cache, arch)?;
    let is_stock = !matches!(spec.kernel, KernelChoice::File(_) | KernelChoice::Debug(_));
    let accelerator =
        spec.accelerator.unwrap_or_else(|| Accelerator::best(&cache, arch, &qemu, &kernel, is_stock));
    let fabric = FabricDir::new(&spec.fabric);
    let mut modules = if spec.disk.is_some() { Vec::new() } else { modules(spec, &kernel, &cache, &tools)? };
    let everyone: Vec<_> = Client::connect(&fabric)?
        .snapshot()?
        .into_iter()
        .map(|it| it.card)
        .filter(|it| !it.is_removed)
        .collect();
    let cards: Vec<_> = everyone.iter().filter(|card| card.node == spec.node).collect();
    let event_loop = match spec.disk {
        Some(_) => None,
        None => {
            let job = job::describe(spec, &everyone, cards[0], &kernel, &modules);
            initramfs::write(&job, &modules, foreign_init.as_deref(), &debian)
                .context("cannot make the initramfs")?;
            Some(EventLoop::new(spec, accelerator)?)
        }
    };
    modules.retain(|it| it.is_under_test);

    let sockets: Vec<_> = (0..cards.len()).map(|card| PathBuf::from(format!("card{card}"))).collect();
    let server = Server::start(&fabric, &spec.node, spec.admin_api, &sockets)?;
    server.expect(Surroundings {
        has_gpus: spec.gpus > 0,
        has_iommu: spec.iommu,
        has_init: event_loop.is_some(),
    });
    let ethernet =
        ethernet::Ethernet::join(&fabric, cards[0]).context("cannot join the link between guests")?;
    let machine = Machine { spec, qemu: &qemu, accelerator, ethernet: &ethernet, cards: &sockets };
    let Some(event_loop) = event_loop else {
        return disk::boot(&machine, spec.disk.as_deref().unwrap_or_default().as_ref());
    };
    let running = VmConfig { machine, kernel: &kernel, tools: &tools, root }.start()?;
    if spec.gdb {
        debugger::invite(&spec.node, &kernel, &modules)?;
    }
    let Remains { ending, reports, coverage } = event_loop.run(running, &server);

    let binutils = image::compiler_root(&cache, arch)?;
    let describer = Describer { kernel: &kernel, arch, binutils: &binutils, modules: &modules };
    reports.iter().for_each(|report| server.record_kernel_report(describer.describe(report)));
    let ending = ending?;
    // A guest that was interrupted has sent no counts.
    if let Some(directory) =
        spec.coverage.as_ref().filter(|_| !coverage.is_empty() || matches!(ending, Ending::Exited(0)))
    {
        coverage::add(&coverage, &kernel, &modules, directory.as_ref())
            .context("cannot write the coverage")?;
    }
    Ok(ending)
}

/// Builds those that come as source, and returns all in the order of loading.
fn modules(spec: &Spec, kernel: &Kernel, cache: &Cache, tools: &Root) -> Result<Vec<Module>> {
    let mut own: Vec<_> = spec.modules.iter().map(PathBuf::from).collect();
    let gpu_module = if spec.gpus > 0 { Some(OsString::from(gpus::module_source()?)) } else { None };
    for source in spec.module_sources.iter().chain(&gpu_module) {
        let built =
            kernel.headers().and_then(|headers| image::build_modules(headers, cache, source.as_ref()));
        own.extend(built.with_context(|| format!("cannot build {}", source.display()))?);
    }
    image::modules::in_order_of_loading(kernel, tools, &own)
}
