//! The rings through which the card interrupts its driver.

use std::time::Duration;

use az::WrappingAs;
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::{Bus, VECTORS};
use crate::abi::admin::{AenqEntry, AenqGroup, Eqe};
use crate::abi::{CqNumber, EqNumber, admin, regs};
use crate::error::{AdminError, Violation, require, require_object};
use crate::platform::{Address, Observer, publish};
use crate::profile::Profile;

/// An EQ may be deeper than there are CQs, because its doorbell has no consumer index.
pub(super) const MAX_EQ_DEPTH: u32 = 2048;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// The card's side of a ring that it fills.
pub(super) struct Producer {
    base: u64,
    depth: u16,
    produced: u16,
    pub vector: u8,
}

impl Producer {
    fn new(base: u64, depth: u16, vector: u8) -> Option<Self> {
        (depth.is_power_of_two() && u16::from(vector) < VECTORS).then_some(Self {
            base,
            depth,
            produced: 0,
            vector,
        })
    }

    /// Decodes `ACQ_CAPS` or `AENQ_CAPS`, whose queues have entries of the same size.
    pub fn from_caps(base: u64, caps: u32) -> Option<Self> {
        let entry_size: usize = regs::ACQ_CAPS_ACQ_ENTRY_SIZE.get(caps);
        if entry_size != size_of::<admin::AcqEntry>() {
            return None;
        }
        Self::new(base, regs::ACQ_CAPS_ACQ_DEPTH.get(caps), regs::ACQ_CAPS_ACQ_MSIX_VECTOR.get(caps))
    }

    /// Returns the phase bit of the next entry.
    pub fn phase(&self) -> bool {
        self.produced & self.depth == 0
    }

    pub fn push(&mut self, bus: &impl Bus, what: &'static str, entry: &mut [u8], phase_at: usize) {
        let slot = Address::host(self.base).plus(u64::from(self.produced % self.depth) * entry.len() as u64);
        self.produced = self.produced.wrapping_add(1);
        if publish(bus.memory(), slot, entry, phase_at).is_err() {
            bus.observer().warn(Violation::Unmapped { what, address: self.base });
        }
    }
}

/// The asynchronous event notification queue.
#[derive(Default)]
pub(super) struct Aenq {
    ring: Option<Producer>,
    pub consumed: u16,
    pub enabled_groups: u32,
    last_keep_alive: Option<Duration>,
}

impl Aenq {
    pub fn set_ring(&mut self, ring: Option<Producer>) -> bool {
        self.ring = ring;
        self.consumed = 0;
        self.ring.is_some()
    }

    /// Writes a keep-alive if one is due, and returns the vector to interrupt on.
    pub fn keep_alive(&mut self, bus: &impl Bus) -> Option<u8> {
        let now = bus.now();
        if !self.has_room_for(AenqGroup::KeepAlive)
            || self.last_keep_alive.is_some_and(|last| now < last + KEEP_ALIVE_INTERVAL)
        {
            return None;
        }
        self.last_keep_alive = Some(now);
        if bus.drops_keep_alive() { None } else { self.push(bus, AenqGroup::KeepAlive) }
    }

    fn has_room_for(&self, group: AenqGroup) -> bool {
        self.enabled_groups & group.bit() != 0
            && self.ring.as_ref().is_some_and(|ring| ring.produced.wrapping_sub(self.consumed) < ring.depth)
    }

    /// Returns the vector to interrupt on.
    pub fn push(&mut self, bus: &impl Bus, group: AenqGroup) -> Option<u8> {
        let has_room = self.has_room_for(group);
        let ring = self.ring.as_mut().filter(|_| has_room)?;
        let mut entry = AenqEntry {
            group: group as u16,
            flags: ring.phase().into(),
            timestamp: bus.now().as_micros().wrapping_as(),
            ..Default::default()
        };
        tracing::debug!("notification {group:?}");
        ring.push(
            bus,
            "the notification queue",
            entry.as_mut_bytes(),
            std::mem::offset_of!(AenqEntry, flags),
        );
        Some(ring.vector)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum EqState {
    /// The driver's handler is running, or has yet to arm the queue at all.
    Busy,
    /// The queue is busy, and has an entry that the handler may have missed.
    BusyWithPending,
    Armed,
}

struct EventQueue {
    ring: Producer,
    state: EqState,
}

impl EventQueue {
    fn interrupt(&mut self, bus: &impl Bus, number: EqNumber) {
        self.state = EqState::Busy;
        tracing::debug!("interrupt {}, for {number}", self.ring.vector);
        bus.signal(self.ring.vector);
    }
}

#[derive(Default)]
pub(super) struct EventQueues {
    queues: FxHashMap<EqNumber, EventQueue>,
    pub routes: FxHashMap<CqNumber, EqNumber>,
}

impl EventQueues {
    pub fn create(&mut self, command: admin::CreateEqCmd) -> Result<EqNumber, AdminError> {
        let admin::CreateEqCmd { depth, msix_vec: vector, caps: entry_words, ba, event_bitmask, .. } =
            command;
        require(
            usize::from(entry_words) * usize::from(admin::WORD_SIZE) == size_of::<Eqe>(),
            "EQ entry size in words",
            entry_words.into(),
        )?;
        require(event_bitmask == admin::CreateEqCmd::COMPLETION_EVENTS, "mask of events", event_bitmask)?;
        require(u16::from(vector) < VECTORS, "MSI-X vector", vector.into())?;
        let ring = Producer::new(ba, depth, vector).filter(|_| u32::from(depth) <= MAX_EQ_DEPTH);
        let ring = ring.ok_or(AdminError::OutOfRange { what: "EQ depth", value: depth.into() })?;
        let free = (0..Profile::MAX_EQ).map(EqNumber).find(|number| !self.queues.contains_key(number));
        let number = free.ok_or(AdminError::Conflict("all event queues are in use"))?;
        self.queues.insert(number, EventQueue { ring, state: EqState::Busy });
        Ok(number)
    }

    pub fn require(&self, eq: EqNumber) -> Result<(), AdminError> {
        require_object(self.queues.contains_key(&eq), eq)
    }

    /// Destroys an EQ even if CQs use it, because at shutdown the driver does not wait for programs to end.
    pub fn destroy(&mut self, eq: EqNumber) -> Result<(), AdminError> {
        self.routes.retain(|_, route| *route != eq);
        require_object(self.queues.remove(&eq).is_some(), eq)
    }

    pub fn arm(&mut self, bus: &impl Bus, eq: EqNumber) -> Result<(), Violation> {
        let queue = self.queues.get_mut(&eq).ok_or_else(|| Violation::ArmedNothing(eq.to_string()))?;
        if std::mem::replace(&mut queue.state, EqState::Armed) == EqState::BusyWithPending {
            queue.interrupt(bus, eq);
        }
        Ok(())
    }

    pub fn raise(&mut self, bus: &impl Bus, cq: CqNumber) {
        let Some((&eq, queue)) = self.routes.get(&cq).and_then(|eq| Some((eq, self.queues.get_mut(eq)?)))
        else {
            return;
        };
        let mut entry = Eqe { common: queue.ring.phase().into(), cqn: cq, ..Default::default() };
        tracing::debug!("event of {cq} in {eq}");
        queue.ring.push(bus, "an event queue", entry.as_mut_bytes(), 0);
        if std::mem::replace(&mut queue.state, EqState::BusyWithPending) == EqState::Armed {
            queue.interrupt(bus, eq);
        }
    }
}
