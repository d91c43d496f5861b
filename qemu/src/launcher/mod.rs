//! The process that stands in for a guest on the host.
//!
//! It serves the cards, runs QEMU, and has the command's streams, signals and exit status. To the
//! rest of softefa it is an ordinary child.

mod accelerator;
mod console;
mod ethernet;
mod event_loop;
mod gpus;
mod initramfs;
mod job;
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
use softefa_os::stderr::say;

pub use self::accelerator::Accelerator;
use self::event_loop::EventLoop;
use self::vm::VmConfig;
use crate::image::{Cache, Kernel, Qemu, Root};
use crate::server::{AdminApi, Server};
use crate::{KernelChoice, image};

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
    pub kernel: KernelChoice,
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
    let cache = Cache::locate()?;
    env::set_current_dir(directory)?;
    let tools = Root::for_guests(&cache)?;
    let root = spec.root.as_ref().map_or(tools.path(), Path::new);
    let kernel = Kernel::find(&spec.kernel, &cache, &tools, root)?;
    let qemu = Qemu::find(&cache)?;
    let accelerator = spec.accelerator.unwrap_or_else(|| Accelerator::best(&cache, &qemu, &kernel));
    let mut own_modules: Vec<_> = spec.modules.iter().map(PathBuf::from).collect();
    let gpu_module = if spec.gpus > 0 { Some(OsString::from(gpus::module_source()?)) } else { None };
    for source in spec.module_sources.iter().chain(&gpu_module) {
        let built = image::build_modules(&kernel, &tools, source.as_ref());
        own_modules.extend(built.with_context(|| format!("cannot build {}", source.display()))?);
    }
    let modules = image::modules::in_order_of_loading(&kernel, &tools, &own_modules)?;

    let fabric = FabricDir::new(&spec.fabric);
    let everyone: Vec<_> = Client::connect(&fabric)?
        .snapshot()?
        .into_iter()
        .map(|it| it.card)
        .filter(|it| !it.is_removed)
        .collect();
    let cards: Vec<_> = everyone.iter().filter(|card| card.node == spec.node).collect();
    initramfs::write(&job::describe(spec, &everyone, cards[0], &kernel, &modules), &modules)
        .context("cannot make the initramfs")?;
    drop(modules);

    let event_loop = EventLoop::new(spec, accelerator)?;
    let sockets: Vec<_> = (0..cards.len()).map(|card| PathBuf::from(format!("card{card}"))).collect();
    let server = Server::start(&fabric, &spec.node, spec.admin_api, &sockets)?;
    if spec.gpus > 0 {
        server.expect_gpus();
    }
    let ethernet =
        ethernet::Ethernet::join(&fabric, cards[0]).context("cannot join the link between guests")?;
    let config = VmConfig {
        spec,
        qemu: &qemu,
        kernel: &kernel,
        tools: &tools,
        root,
        accelerator,
        ethernet: &ethernet,
        cards: &sockets,
    };
    let running = config.start()?;
    if spec.gdb {
        let socket = directory.join(vm::GDB);
        let image = kernel.image.display();
        say(format_args!("{} waits for: gdb {image} -ex 'target remote {}'", spec.node, socket.display()));
    }
    event_loop.run(running)
}
