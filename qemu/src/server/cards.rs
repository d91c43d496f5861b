//! A guest's cards on the fabric, and the thread that polls them.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use softefa_device_model::abi::admin::AdminApi;
use softefa_device_model::profile::PcieLink;
use softefa_fabric::port::Port;
use softefa_fabric::ring::WakeOn;
use softefa_fabric::telemetry::waits::{Calls, Sampler};
use softefa_os::scheduling::ask_for_quick_wakeups;

use super::card::GuestCard;

const MIN_SLEEP: Duration = Duration::from_micros(10);
const MAX_SLEEP: Duration = Duration::from_millis(1);
/// Without QPs, only keep-alives are due.
const SLEEP_WITHOUT_QPS: Duration = Duration::from_millis(100);
/// A sleep lasts for the idle time so far, divided by this.
const IDLE_DIVISOR: u32 = 8;

pub struct GuestCards {
    pub port: Port,
    pub cards: Vec<GuestCard>,
    pub stopping: bool,
}

impl GuestCards {
    pub fn new(mut port: Port, link: PcieLink, api: AdminApi) -> io::Result<Self> {
        let cards = (0..port.cards().len())
            .map(|index| GuestCard::new(&mut port, index, link, api))
            .collect::<Result<_, _>>()?;
        Ok(Self { port, cards, stopping: false })
    }

    pub fn stop(&mut self) {
        self.stopping = true;
        self.port.waker().wake();
    }

    /// Does what there is to do now, and says whether there was anything. Doorbells come before
    /// commands, as they do on a bus: a request that was posted before its QP was changed is seen.
    pub fn step(&mut self) -> bool {
        let mut progressed = false;
        for (index, card) in self.cards.iter_mut().enumerate() {
            card.follow_rules(&mut self.port.allocator(index));
            let _span = card.span.enter();
            if card.bus.memory.is_bus_master {
                progressed |= card.device.step(&card.bus, &mut self.port.packet_port(index));
            }
            progressed |= card.device.run_command(&card.bus, &mut self.port.allocator(index));
        }
        self.port.kick();
        self.port.receive(&mut self.cards, |_| ()) || progressed
    }
}

/// The guest rings doorbells without a trap, so they must be sampled. This thread sleeps and never
/// spins: with the vCPUs spinning too, it would wait milliseconds for a core.
pub fn poll(guest: &Mutex<GuestCards>) {
    ask_for_quick_wakeups();
    let mut guest = guest.lock();
    let waker = guest.port.waker().clone();
    let mut last_progress = Instant::now();
    let mut sampler = Sampler::default();
    while !guest.stopping {
        waker.prepare_to_wait(WakeOn::Any);
        if sampler.is_due() {
            for card in &guest.cards {
                card.add_to_sample(&mut sampler);
            }
            sampler.publish(&guest.port.telemetry(), Calls::default());
            let has_unsent = guest.cards.iter().any(|card| card.device.card().has_unsent());
            guest.port.watch_hub(has_unsent);
        }
        if guest.step() {
            last_progress = Instant::now();
            MutexGuard::bump(&mut guest);
            continue;
        }
        let timeout = if guest.cards.iter().any(|card| card.device.has_queue_pairs()) {
            (last_progress.elapsed() / IDLE_DIVISOR).clamp(MIN_SLEEP, MAX_SLEEP)
        } else {
            SLEEP_WITHOUT_QPS
        };
        if timeout == MAX_SLEEP {
            guest.port.rouse_unacked_peers();
        }
        let timeout = guest.port.prepare_to_sleep().map_or(timeout, |until_due| until_due.min(timeout));
        MutexGuard::unlocked(&mut guest, || waker.wait(WakeOn::Any, timeout));
    }
}
