//! What all inputs share: a private hub, and the only memory and files that a call may name.

use std::fs::File;
use std::os::fd::OwnedFd;

use az::Az;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::MemfdFlags;
use softefa_device_model::abi::Gid;
use softefa_fabric::control::Client;
use softefa_fabric::environment;
use softefa_fabric::telemetry::ResRow;
use softefa_fabric::topology::FabricDir;
use softefa_hub::{Hub, HubConfig, NoFiles};
use softefa_verbs::node::Node;
use softefa_verbs::process;

const PAGE: u64 = 4096;
/// No attribute is longer.
const LONGEST: u64 = 1 << 16;
/// The arena starts with the ioctl and the inputs that it points to.
pub const REQUEST_BYTES: usize = 8192;
/// Outputs and registered memory follow, and then pages that fault because the file has ended.
const SCRATCH: u64 = REQUEST_BYTES as u64;
const END: u64 = SCRATCH + LONGEST;

pub struct Process {
    node: &'static Node,
    hub: Client,
    pub arena_file: File,
    arena: MmapRaw,
    pub dmabuf: File,
    /// It keeps the process attached once the fabric's directory is gone.
    _device: OwnedFd,
    _hub: Hub,
}

fn memfd(length: u64) -> File {
    let file = File::from(rustix::fs::memfd_create("softefa-fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(length).unwrap();
    file
}

#[allow(unsafe_code, reason = "only a variable can put a process on a fabric")]
fn join(fabric: &FabricDir) -> &'static Node {
    // SAFETY: the other threads of a fuzzer or a test read variables only through `std`, which locks.
    unsafe { std::env::set_var(environment::FABRIC, fabric.path()) };
    Node::current().filter(|node| node.root.starts_with(fabric.path())).expect("it is on our own fabric")
}

impl Process {
    /// Leaves no file behind, however the process ends.
    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let fabric = FabricDir::new(directory.path());
        let _hub = Hub::start(&fabric, NoFiles, &HubConfig::default()).unwrap();
        let node = join(&fabric);
        let arena_file = memfd(END);
        Self {
            node,
            hub: Client::connect(&fabric).unwrap(),
            arena: MmapOptions::new().len((END + LONGEST + PAGE).az()).map_raw(&arena_file).unwrap(),
            arena_file,
            dmabuf: memfd(LONGEST),
            _device: process::open(node, 0, true).unwrap(),
            _hub,
        }
    }

    pub fn open(&self) -> OwnedFd {
        process::open(self.node, 0, true).unwrap()
    }

    pub fn gid(&self) -> Gid {
        self.node.cards[0].gid
    }

    pub fn restrack(&mut self) -> Vec<ResRow> {
        self.hub.restrack(&self.node.cards[0].node).unwrap()
    }

    pub fn request_address(&self) -> u64 {
        self.arena.as_ptr() as u64
    }

    pub fn scratch_address(&self) -> u64 {
        self.request_address() + SCRATCH
    }

    /// Returns addresses where a write can do no harm: unaligned, cut short, or not there at all.
    pub fn awkward_addresses(&self) -> [u64; 8] {
        let scratch = self.scratch_address();
        let end = self.request_address() + END;
        [scratch + 1, scratch + PAGE - 8, end - 8, end - 1, end, 0, 1 << 63, u64::MAX - 7]
    }
}
