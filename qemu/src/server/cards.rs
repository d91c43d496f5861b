//! A guest's cards on the fabric, and the thread that keeps them moving.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use softefa_device_model::abi::admin::AdminApi;
use softefa_fabric::port::Port;
use softefa_fabric::ring::WakeOn;
use softefa_os::scheduling::ask_for_quick_wakeups;

use super::slot::Slot;

const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Only keep-alives are due then.
const NAP_WITHOUT_QUEUES: Duration = Duration::from_millis(100);
/// A nap is this part of the time for which nothing has happened.
const IDLE_SHARE: u32 = 8;

pub struct GuestCards {
    pub port: Port,
    pub slots: Vec<Slot>,
    pub stopping: bool,
}

impl GuestCards {
    pub fn new(port: Port, api: AdminApi) -> io::Result<Self> {
        let slots =
            (0..port.cards().len()).map(|card| Slot::new(&port, card, api)).collect::<Result<_, _>>()?;
        Ok(Self { port, slots, stopping: false })
    }

    pub fn stop(&mut self) {
        self.stopping = true;
        self.port.waker().wake();
    }

    /// Does what there is to do now, and says whether there was anything. Doorbells come before
    /// commands, as they do on a bus: a request that was posted before its QP was changed is seen.
    pub fn step(&mut self) -> bool {
        let mut progressed = false;
        for (card, slot) in self.slots.iter_mut().enumerate() {
            let _card = slot.span.enter();
            if slot.bus.memory.is_bus_master {
                progressed |= slot.device.step(&slot.bus, &mut self.port.packet_port(card));
            }
            progressed |= slot.device.run_command(&slot.bus, &mut self.port.allocator(card));
        }
        self.port.kick();
        self.port.receive(&mut self.slots, |_| ()) || progressed
    }
}

/// The guest rings doorbells without a trap, so they must be sampled. This thread naps and never
/// spins: with the vCPUs spinning too, it would wait milliseconds for a core.
pub fn poll(node: &Mutex<GuestCards>) {
    ask_for_quick_wakeups();
    let mut node = node.lock();
    let (waker, mut last_progress) = (node.port.waker().clone(), Instant::now());
    let mut depths_published = Instant::now();
    while !node.stopping {
        waker.prepare_to_wait(WakeOn::Any);
        if depths_published.elapsed() >= NAP_WITHOUT_QUEUES {
            node.slots.iter().for_each(Slot::publish_depths);
            node.port.watch_hub();
            depths_published = Instant::now();
        }
        if node.step() {
            last_progress = Instant::now();
            MutexGuard::bump(&mut node);
            continue;
        }
        let nap = if node.slots.iter().any(|slot| slot.device.has_queue_pairs()) {
            (last_progress.elapsed() / IDLE_SHARE).clamp(SHORTEST_NAP, LONGEST_NAP)
        } else {
            NAP_WITHOUT_QUEUES
        };
        if nap == LONGEST_NAP {
            node.port.kick_unacked_peers();
        }
        MutexGuard::unlocked(&mut node, || waker.wait(WakeOn::Any, nap));
    }
}
