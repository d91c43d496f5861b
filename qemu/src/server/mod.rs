//! Serves a node's cards to QEMU over vfio-user.
//!
//! Each card has a socket, and a thread that answers trapped accesses. One more thread samples the
//! doorbells and moves packets for all of them.

mod cards;
mod config_space;
mod connection;
mod interrupts;
mod memory;
mod slot;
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
use softefa_fabric::environment::Settings;
use softefa_fabric::port::Port;
use softefa_fabric::topology::{FabricDir, NodeName, NodeUse};

use self::cards::GuestCards;

/// Dropping it removes the sockets.
pub struct Server {
    node: Arc<Mutex<GuestCards>>,
    poller: Option<JoinHandle<()>>,
    sockets: Vec<(PathBuf, UnixListener)>,
}

impl Server {
    /// Takes the node for itself. `sockets` has a path for each of its cards.
    pub fn start(fabric: &FabricDir, node: &NodeName, api: AdminApi, sockets: &[PathBuf]) -> Result<Self> {
        let port = Port::attach(fabric, node, NodeUse::Exclusive, Settings::from_environment()?.ring_slots)?;
        let cards = port.cards().len();
        ensure!(cards == sockets.len(), "{node} has {cards} cards, so give --socket once for each");
        let node = Arc::new(Mutex::new(GuestCards::new(port, api).context("cannot make the cards' BARs")?));
        let mut server = Self { node: node.clone(), poller: None, sockets: Vec::new() };
        for (card, path) in sockets.iter().enumerate() {
            let listener = listen(path).with_context(|| format!("cannot listen on {}", path.display()))?;
            let (node, its_listener) = (node.clone(), listener.try_clone()?);
            server.sockets.push((path.clone(), listener));
            let thread = thread::Builder::new().name(format!("softefa-card{card}"));
            thread.spawn(move || connection::serve(its_listener, &node, card))?;
        }
        server.poller =
            Some(thread::Builder::new().name("softefa-poll".into()).spawn(move || cards::poll(&node))?);
        Ok(server)
    }

    /// Call it before QEMU connects.
    pub fn expect_gpus(&self) {
        let GuestCards { port, slots, .. } = &mut *self.node.lock();
        slots
            .iter_mut()
            .enumerate()
            .for_each(|(card, slot)| slot.bus.memory.gpu_account = Some((port.telemetry(), card)));
    }

    /// How often a driver has broken the card's protocol.
    pub fn mistakes(&self) -> u64 {
        self.node.lock().slots.iter().map(|slot| slot.bus.warnings.total()).sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.node.lock().stop();
        self.poller.take().map(JoinHandle::join);
        self.node.lock().port.telemetry().finish_capture();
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

/// What QEMU needs for the cards at `sockets`, in a q35 machine with `memory` such as `2G`.
pub fn qemu_options(memory: &str, sockets: &[PathBuf]) -> Vec<String> {
    const FIRST_PORT_SLOT: usize = 0x18;
    // The cards reach only memory that QEMU can pass on as a descriptor.
    let ram = format!("memory-backend-memfd,id=ram,size={memory},share=on");
    let mut options =
        ["-m", memory, "-object", &ram, "-machine", "q35,memory-backend=ram"].map(String::from).to_vec();
    for (card, socket) in sockets.iter().enumerate() {
        // As on EC2, each card has a bus to itself. Eight ports share a slot.
        let (bus, slot, device) = (format!("efa{card}"), FIRST_PORT_SLOT + card / 8, card % 8);
        let port = format!(
            "pcie-root-port,id={bus},chassis=239,slot={card},addr={slot:x}.{device},multifunction=on,hotplug=off"
        );
        // A reply after the time limit breaks the connection for good, and CI machines do stall.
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
