//! Serves a node's cards to QEMU over vfio-user.
//!
//! Each card has a socket, and a thread that handles trapped accesses. One more thread samples the
//! doorbells and moves packets for all of them.

mod card;
mod cards;
mod config_space;
mod connection;
mod interrupts;
mod memory;
mod pci_regs;
mod warnings;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
pub use softefa_device_model::abi::admin::AdminApi;
use softefa_device_model::error::FindingKind;
use softefa_fabric::control::Client;
use softefa_fabric::environment::Settings;
use softefa_fabric::port::Port;
use softefa_fabric::telemetry::{FindingDetail, FindingKey, fingerprint};
use softefa_fabric::topology::{FabricDir, NodeName, NodeUse};

use self::card::Slot;
pub use self::card::Surroundings;
use self::cards::GuestCards;
pub(crate) use self::memory::GPU_MEMORY_NAME;
use self::memory::GpuCounters;

const FIRST_PORT_SLOT: usize = 0x18;
const FUNCTIONS_PER_SLOT: usize = 8;

pub enum SlotChange {
    Emptied { root_port: String },
    Filled,
}

/// The vfio-user server of one node's cards. Dropping it removes the sockets.
pub struct Server {
    guest: Arc<Mutex<GuestCards>>,
    poller: Option<JoinHandle<()>>,
    sockets: Vec<(PathBuf, UnixListener)>,
}

impl Server {
    /// Takes exclusive use of the node. `sockets` has a path for each of its cards.
    pub fn start(fabric: &FabricDir, node: &NodeName, api: AdminApi, sockets: &[PathBuf]) -> Result<Self> {
        let port = Port::attach(fabric, node, NodeUse::Exclusive, Settings::from_environment()?.ring_slots)?;
        let cards = port.cards().len();
        ensure!(cards == sockets.len(), "{node} has {cards} cards, so give --socket once for each");
        let link = Client::connect(fabric)?.instance(node)?.card_pcie;
        let guest = GuestCards::new(port, link, api).context("cannot make the cards' BARs")?;
        let guest = Arc::new(Mutex::new(guest));
        let mut server = Self { guest: guest.clone(), poller: None, sockets: Vec::new() };
        for (card, path) in sockets.iter().enumerate() {
            let listener = listen(path).with_context(|| format!("cannot listen on {}", path.display()))?;
            let guest = guest.clone();
            let its_listener = listener.try_clone()?;
            server.sockets.push((path.clone(), listener));
            let thread = thread::Builder::new().name(format!("softefa-card{card}"));
            thread.spawn(move || connection::serve(its_listener, &guest, card))?;
        }
        server.poller =
            Some(thread::Builder::new().name("softefa-poll".into()).spawn(move || cards::poll(&guest))?);
        Ok(server)
    }

    /// Call it before QEMU connects.
    pub fn expect(&self, surroundings: Surroundings) {
        let GuestCards { port, cards, .. } = &mut *self.guest.lock();
        for (index, card) in cards.iter_mut().enumerate() {
            card.surroundings =
                Surroundings { has_iommu: surroundings.has_iommu && port.is_checked(), ..surroundings };
            card.bus.memory.gpu_counters =
                surroundings.has_gpus.then(|| GpuCounters { telemetry: port.telemetry(), card: index });
        }
    }

    /// Returns what the guest's kernel must be told next of a card that has gone or come back.
    pub fn next_slot_change(&self) -> Option<SlotChange> {
        self.guest.lock().cards.iter_mut().enumerate().find_map(|(index, card)| {
            let change;
            (card.slot, change) = match card.slot {
                Slot::Emptied => (Slot::KernelTold, SlotChange::Emptied { root_port: root_port_of(index) }),
                Slot::Refilled => (Slot::Filled, SlotChange::Filled),
                _ => return None,
            };
            Some(change)
        })
    }

    pub fn note_kernel_let_go(&self, root_port: &str) {
        self.change_slots(|index| (root_port_of(index) == root_port).then_some(Slot::Empty));
    }

    /// Call it when the guest reboots.
    pub fn forget_kernel(&self) {
        self.change_slots(|_| Some(Slot::Emptied));
    }

    fn change_slots(&self, change: impl Fn(usize) -> Option<Slot>) {
        for (index, card) in
            self.guest.lock().cards.iter_mut().enumerate().filter(|(_, it)| it.slot == Slot::KernelTold)
        {
            card.slot = change(index).unwrap_or(card.slot);
        }
    }

    pub fn record_kernel_report(&self, detail: FindingDetail) {
        let frames: Vec<_> = detail.sites.iter().map(|it| &it.source_frames).collect();
        let site = if frames.is_empty() { fingerprint(&detail.message) } else { fingerprint(frames) };
        let key = FindingKey { site, ..FindingKey::of(FindingKind::KernelReport) };
        self.guest.lock().port.telemetry().record(key, || detail);
    }

    /// Returns how many violations of the cards' protocol the guest's driver has made.
    pub fn violations(&self) -> u64 {
        self.guest.lock().cards.iter().map(|card| card.bus.warnings.total()).sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.guest.lock().stop();
        if let Some(poller) = self.poller.take() {
            poller.join().expect("the poller does not panic");
        }
        self.guest.lock().port.telemetry().finish_capture();
        for (path, listener) in &self.sockets {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
            let _ = fs::remove_file(path);
        }
    }
}

/// Replaces a socket that a killed server has left, and nothing else.
fn listen(path: &Path) -> Result<UnixListener> {
    if let Ok(found) = path.symlink_metadata() {
        ensure!(found.file_type().is_socket(), "it exists, and is not a socket");
        let is_stale =
            UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        ensure!(is_stale, "another server uses it");
        fs::remove_file(path)?;
    }
    Ok(UnixListener::bind(path)?)
}

fn slot_of(card: usize) -> String {
    format!("{:x}.{}", FIRST_PORT_SLOT + card / FUNCTIONS_PER_SLOT, card % FUNCTIONS_PER_SLOT)
}

fn root_port_of(card: usize) -> String {
    format!("0000:00:{}", slot_of(card))
}

/// Returns the options that QEMU needs for the cards at `sockets`, in a machine with `memory` such as `2G`.
pub fn qemu_options(arch: crate::Arch, memory: &str, sockets: &[PathBuf]) -> Vec<String> {
    // The cards reach only memory that QEMU can pass on as a descriptor.
    let ram = format!("memory-backend-memfd,id=ram,size={memory},share=on");
    let machine = format!("{},memory-backend=ram", arch.machine());
    let mut options = ["-m", memory, "-object", &ram, "-machine", &machine].map(String::from).to_vec();
    for (card, socket) in sockets.iter().enumerate() {
        // As on EC2, each card has a bus to itself. Its root port is one function of a slot.
        let bus = format!("efa{card}");
        let port = format!(
            "pcie-root-port,id={bus},chassis=239,slot={card},addr={},multifunction=on,hotplug=off",
            slot_of(card)
        );
        // A reply after the timeout breaks the connection for good, and CI machines do stall.
        let device = serde_json::json!({
            "driver": "vfio-user-pci",
            "socket": { "type": "unix", "path": socket.to_string_lossy() },
            "bus": bus,
            "x-msg-timeout": 600_000,
        });
        options.extend(["-device".into(), port, "-device".into(), device.to_string()]);
    }
    options
}
