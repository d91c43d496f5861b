//! One card in its PCI slot: routes the guest's accesses, and is the bus that the card sees.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use softefa_device_model::function::wire::{AdminApi, DOORBELL_BAR, REGISTER_BAR, RING_BAR};
use softefa_device_model::function::{Bus, Function, SEND_RINGS};
use softefa_device_model::{
    Address, Counter, CqNumber, Departure, Failure, FindingKind, Gid, Host, Memory, Mistake, Operation,
    Profile, shared_bytes,
};
use softefa_fabric::{CardAccount, Group, Lease, Ledger, Note, Port};
use tracing::Span;
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX as CONFIG;

use super::config_space::{ConfigSpace, MSIX_PENDING, MSIX_TABLE};
use super::interrupts::Interrupts;
use super::memory::CardMemory;
use super::warnings::Warnings;

pub struct Slot {
    pub function: Function,
    pub bus: PciBus,
    /// Names the card in the log.
    pub span: Span,
    config: ConfigSpace,
    profile: Profile,
}

impl Slot {
    pub fn new(port: &Port, card: usize, api: AdminApi) -> io::Result<Self> {
        let info = &port.cards()[card];
        let mut function = Function::new(info.gid, info.node_guid(), info.profile.clone(), api);
        if port.is_checked() {
            function.scrutinize();
        }
        let name = if port.cards().len() == 1 {
            info.node.to_string()
        } else {
            format!("{} card {card}", info.node)
        };
        let span = tracing::info_span!("card", name);
        let bus = PciBus {
            memory: CardMemory::new(function.bars())?,
            interrupts: Interrupts::default(),
            warnings: Warnings::new(name),
            ledger: port.ledger(),
            gid: info.gid,
            card,
            started: Instant::now(),
        };
        Ok(Self {
            config: ConfigSpace::new(&info.profile, function.bars()),
            profile: info.profile.clone(),
            function,
            bus,
            span,
        })
    }

    pub fn publish_depths(&self) {
        self.bus.account().set_depths(self.function.card().depths(&self.bus.memory));
    }

    /// A machine's reset and a function-level one are alike.
    pub fn reset(&mut self, lease: &mut Lease) {
        tracing::debug!("reset");
        self.function.reset(lease);
        self.config = ConfigSpace::new(&self.profile, self.function.bars());
        self.bus.memory.is_bus_master = false;
        self.bus.memory.clear_bars();
        self.bus.interrupts.forget_pending();
    }

    /// Where there is nothing, `into` stays as it is.
    pub fn read(&self, region: u32, offset: u64, into: &mut [u8]) {
        match region {
            CONFIG => {
                self.config.read(offset, into);
                tracing::trace!("read config {offset:#x}: {into:02x?}");
            }
            REGISTER_BAR => {
                for (at, word) in (offset..u64::MAX).step_by(4).zip(into.chunks_mut(4)) {
                    let value = match at.checked_sub(MSIX_PENDING.into()) {
                        Some(byte @ ..8) => (self.bus.interrupts.pending() >> (8 * byte)) as u32,
                        _ => self.function.read_register(at),
                    };
                    word.copy_from_slice(&value.to_le_bytes()[..word.len()]);
                }
            }
            RING_BAR => {
                let _ = self.bus.memory.read(Address { backing: SEND_RINGS, offset }, shared_bytes(into));
            }
            _ => {}
        }
    }

    pub fn write(&mut self, lease: &mut Lease, region: u32, offset: u64, data: &[u8]) {
        let (words, rest) = data.as_chunks::<4>();
        let words = (offset..u64::MAX).step_by(4).zip(words.iter().copied().map(u32::from_le_bytes));
        match region {
            CONFIG => {
                tracing::trace!("write config {offset:#x}: {data:02x?}");
                if self.config.write(offset, data) {
                    self.reset(lease);
                }
                self.bus.memory.is_bus_master = self.config.is_bus_master();
            }
            RING_BAR => drop(
                self.bus
                    .memory
                    .write(Address { backing: SEND_RINGS, offset }, shared_bytes(&mut data.to_vec())),
            ),
            REGISTER_BAR if offset >= MSIX_TABLE.into() => {}
            _ if !rest.is_empty() || !offset.is_multiple_of(4) => {
                self.bus.warn(Mistake::PartialWord { bar: region, offset, length: data.len() })
            }
            REGISTER_BAR => {
                words.for_each(|(at, value)| self.function.write_register(&self.bus, lease, at, value))
            }
            DOORBELL_BAR => words.for_each(|(at, value)| self.function.write_doorbell(&self.bus, at, value)),
            _ => {}
        }
    }
}

pub struct PciBus {
    pub memory: CardMemory,
    pub interrupts: Interrupts,
    pub warnings: Warnings,
    ledger: Arc<Ledger>,
    gid: Gid,
    card: usize,
    started: Instant,
}

impl PciBus {
    fn account(&self) -> &CardAccount {
        self.ledger.card(self.card)
    }
}

impl Bus for PciBus {
    fn signal(&self, vector: u8) {
        self.interrupts.signal(vector);
    }

    fn total(&self, counter: Counter) -> u64 {
        self.account().total(counter)
    }
}

impl Host for PciBus {
    fn interrupt(&self, _: CqNumber) {
        unreachable!("a function has event queues for that");
    }

    fn warn(&self, mistake: Mistake) {
        let remark = match mistake {
            Mistake::Unmapped { .. } if !self.memory.is_bus_master => "; bus mastering is off",
            Mistake::Unmapped { .. } if self.memory.is_empty() => {
                "; QEMU has shared none: see its memory backend and IOMMU"
            }
            _ => "",
        };
        tracing::info!("{mistake}");
        self.ledger.record(Group::of(mistake.kind()), || Note::of_mistake(self.card, &mistake));
        // A driver that breaks the protocol tends to hang, so this cannot wait for the summary.
        if matches!(mistake.kind(), FindingKind::DriverMistake | FindingKind::DoorbellOverrun) {
            self.warnings.warn(&mistake, remark);
        }
    }

    fn memory(&self) -> &impl Memory {
        &self.memory
    }

    fn failed(&self, failure: Failure) {
        self.account().count_failure(&failure);
        // Nothing tells who made a guest's queue pair.
        self.ledger.record(Group::of_failure(&failure, true), || Note::of_failure(self.card, &failure));
    }

    fn sent(&self, packet: &Departure) {
        self.ledger.capture(self.gid, packet);
    }

    fn served(&self, requester: Gid, operation: Operation, bytes: u32) {
        self.ledger.count_served(self.card, requester, operation, bytes);
    }

    fn count(&self, counter: Counter, amount: u64) {
        self.account().count(counter, amount);
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }
}
