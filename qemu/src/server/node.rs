//! A guest's cards on the fabric, and the thread that keeps them moving.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use softefa_device_model::function::wire::AdminApi;
use softefa_device_model::{Answer, SharedBytes, Ticket};
use softefa_fabric::{Arrival, Endpoint, Port, Sleep, ask_for_quick_wakeups};

use super::slot::Slot;

const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Only keep-alives are due then.
const NAP_WITHOUT_QUEUES: Duration = Duration::from_millis(100);
/// A nap is this part of the time for which nothing has happened.
const IDLE_SHARE: u32 = 8;

pub struct Node {
    pub port: Port,
    pub slots: Vec<Slot>,
    pub stopping: bool,
}

impl Node {
    pub fn new(port: Port, api: AdminApi) -> io::Result<Self> {
        let slots =
            (0..port.cards().len()).map(|card| Slot::new(&port, card, api)).collect::<Result<_, _>>()?;
        Ok(Self { port, slots, stopping: false })
    }

    pub fn stop(&mut self) {
        self.stopping = true;
        self.port.bell().wake();
    }

    /// Does what there is to do now, and says whether there was anything. Doorbells come before
    /// commands, as they do on a bus: a request that was posted before its QP was changed is seen.
    pub fn step(&mut self) -> bool {
        let mut progressed = false;
        for (card, slot) in self.slots.iter_mut().enumerate() {
            let _card = slot.span.enter();
            if slot.bus.memory.is_bus_master {
                progressed |= slot.function.step(&slot.bus, &mut self.port.wire(card));
            }
            progressed |= slot.function.run_command(&slot.bus, &mut self.port.lease(card));
        }
        self.port.announce();
        self.port.receive(&mut Cards(&mut self.slots)) || progressed
    }
}

/// The guest rings doorbells without a trap, so they must be sampled. This thread naps and never
/// spins: with the vCPUs spinning too, it would wait milliseconds for a core.
pub fn poll(node: &Mutex<Node>) {
    ask_for_quick_wakeups();
    let mut node = node.lock();
    let (bell, mut last_progress) = (node.port.bell().clone(), Instant::now());
    let mut depths_published = Instant::now();
    while !node.stopping {
        bell.announce(Sleep::Light);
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
        let nap = if node.slots.iter().any(|slot| slot.function.has_queue_pairs()) {
            (last_progress.elapsed() / IDLE_SHARE).clamp(SHORTEST_NAP, LONGEST_NAP)
        } else {
            NAP_WITHOUT_QUEUES
        };
        if nap == LONGEST_NAP {
            node.port.rouse_debtors();
        }
        MutexGuard::unlocked(&mut node, || bell.wait(Sleep::Light, nap));
    }
}

struct Cards<'a>(&'a mut [Slot]);

impl Endpoint for Cards<'_> {
    fn answered(&mut self, card: usize, ticket: Ticket, answer: Answer, payload: &SharedBytes) {
        let Slot { function, bus, span, .. } = &mut self.0[card];
        span.in_scope(|| function.answered(bus, ticket, answer, payload));
    }

    fn respond(&mut self, card: usize, packet: &Arrival) {
        let Slot { function, bus, span, .. } = &mut self.0[card];
        span.in_scope(|| {
            function
                .respond(bus, &packet.header, packet.stamp, packet.payload(), |answer| packet.answer(answer))
        });
    }
}
