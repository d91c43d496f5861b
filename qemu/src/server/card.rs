//! One card of a guest. This routes the guest's accesses to the device, and gives the device its bus.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use az::WrappingAs;
use softefa_device_model::abi::admin::{AdminApi, AenqGroup, DOORBELL_BAR, REGISTER_BAR, RING_BAR};
use softefa_device_model::abi::{Counter, QpNumber};
use softefa_device_model::card::Device;
use softefa_device_model::error::{FindingKind, Violation};
use softefa_device_model::pci::{Bus, PciDevice, SEND_RINGS};
use softefa_device_model::platform::{
    Ack, Address, Condition, Header, Memory, Observer, PacketId, SharedBytes, TxContext, shared_bytes,
};
use softefa_device_model::profile::PcieLink;
use softefa_fabric::fault::{CardRules, Incident};
use softefa_fabric::port::{HubAllocator, Port};
use softefa_fabric::telemetry::waits::Sampler;
use softefa_fabric::telemetry::{
    CardObserver, CardOwner, CardStats, FindingDetail, FindingKey, QpMaker, Telemetry,
};
use tracing::Span;
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX as CONFIG;

use super::config_space::{ConfigSpace, MSIX_PBA, MSIX_TABLE};
use super::interrupts::Interrupts;
use super::memory::CardMemory;
use super::warnings::Warnings;

/// What the server knows of a guest that softefa has started itself.
#[derive(Clone, Copy, Default)]
pub struct Surroundings {
    pub has_gpus: bool,
    /// The driver maps and unmaps the card's memory piece by piece.
    pub has_iommu: bool,
    /// softefa's init can tell the kernel of a removal.
    pub has_init: bool,
}

/// How far a surprise removal has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Filled,
    /// The guest's kernel has yet to be told.
    Emptied,
    /// It is waiting for programs to close the card.
    KernelTold,
    /// The card returns when its rule ends.
    Empty,
    /// The kernel has yet to be told of the return.
    Refilled,
}

pub struct GuestCard {
    pub slot: Slot,
    pub surroundings: Surroundings,
    pub device: PciDevice,
    pub bus: PciBus,
    /// The span names the card in the log.
    pub span: Span,
    config: ConfigSpace,
    config_at_reset: ConfigSpace,
}

impl GuestCard {
    pub fn new(port: &mut Port, card: usize, link: PcieLink, api: AdminApi) -> io::Result<Self> {
        let rules = port.card_rules(card);
        let info = &port.cards()[card];
        let mut device = PciDevice::new(info.gid, info.guid(), info.profile.clone(), api);
        if port.is_checked() {
            device.enable_checks();
        }
        let name = if port.cards().len() == 1 {
            info.node.to_string()
        } else {
            format!("{} card {card}", info.node)
        };
        let span = tracing::info_span!("card", name);
        let bus = PciBus {
            memory: CardMemory::new(device.bars())?,
            interrupts: Interrupts::default(),
            warnings: Warnings::new(name),
            telemetry: port.telemetry(),
            rules,
            card,
            started: Instant::now(),
        };
        let config = ConfigSpace::new(&info.profile, link, device.bars());
        Ok(Self {
            slot: Slot::Filled,
            surroundings: Surroundings::default(),
            config_at_reset: config.clone(),
            config,
            device,
            bus,
            span,
        })
    }

    pub fn add_to_sample(&self, sampler: &mut Sampler) {
        sampler.add_card(self.bus.stats(), self.bus.card, self.device.card(), &self.bus.memory);
    }

    /// Resets the card, whether for a reset of the machine or for a function-level reset.
    pub fn reset(&mut self, allocator: &mut HubAllocator) {
        tracing::debug!("reset");
        self.device.reset(allocator);
        self.config = self.config_at_reset.clone();
        self.bus.memory.is_bus_master = false;
        self.bus.memory.clear_bars();
        self.bus.interrupts.clear_pending();
    }

    /// Does to the card what the fault rules say of it now.
    pub fn follow_rules(&mut self, allocator: &mut HubAllocator) {
        let Self { device, bus, .. } = self;
        bus.interrupts.signal_late_ones();
        if bus.interrupts.was_disturbed.take() {
            device.excuse_driver();
        }
        bus.rules.offer_incidents(|incident| match incident {
            Incident::FatalError => device.notify(bus, AenqGroup::FatalError),
            Incident::Warning => device.notify(bus, AenqGroup::Warning),
            Incident::Reset => {
                device.reset(allocator);
                device.excuse_driver();
                true
            }
        });
        match self.slot {
            Slot::Filled | Slot::Refilled if bus.rules.condition() == Condition::Removed => {
                self.slot = if self.surroundings.has_init { Slot::Emptied } else { Slot::Empty };
            }
            Slot::Empty if bus.rules.plug_in() => {
                self.reset(allocator);
                self.device.excuse_driver();
                self.slot = Slot::Refilled;
            }
            _ => {}
        }
    }

    /// Reads from a VFIO region. Where the region has nothing, `into` stays as it is.
    pub fn read(&self, region: u32, offset: u64, into: &mut [u8]) {
        match region {
            _ if self.bus.rules.condition() >= Condition::AllOnes => into.fill(0xff),
            CONFIG => {
                self.config.read(offset, into);
                tracing::trace!("read config {offset:#x}: {into:02x?}");
            }
            REGISTER_BAR => {
                for (at, word) in (offset..u64::MAX).step_by(4).zip(into.chunks_mut(4)) {
                    let value = match at.checked_sub(MSIX_PBA.into()) {
                        Some(byte @ ..8) => (self.bus.interrupts.pending() >> (8 * byte)).wrapping_as(),
                        _ => self.device.read_register(&self.bus, at),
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

    pub fn write(&mut self, allocator: &mut HubAllocator, region: u32, offset: u64, data: &[u8]) {
        let (words, rest) = data.as_chunks::<4>();
        let words = (offset..u64::MAX).step_by(4).zip(words.iter().copied().map(u32::from_le_bytes));
        match region {
            CONFIG => {
                tracing::trace!("write config {offset:#x}: {data:02x?}");
                if self.config.write(offset, data) {
                    self.reset(allocator);
                }
                self.bus.memory.is_bus_master = self.config.is_bus_master();
            }
            RING_BAR => {
                let to = Address { backing: SEND_RINGS, offset };
                let _ = self.bus.memory.write(to, shared_bytes(&mut data.to_vec()));
            }
            REGISTER_BAR if offset >= MSIX_TABLE.into() => {}
            _ if !rest.is_empty() || !offset.is_multiple_of(4) => {
                self.bus.observer().warn(Violation::PartialWord { bar: region, offset, length: data.len() })
            }
            REGISTER_BAR => {
                for (at, value) in words {
                    self.device.write_register(&self.bus, allocator, at, value);
                }
            }
            DOORBELL_BAR => {
                for (at, value) in words {
                    self.device.write_doorbell(&self.bus, at, value);
                }
            }
            _ => {}
        }
    }
}

/// A guest's card has its own bus, so it needs no platform from its caller.
impl Device<()> for GuestCard {
    fn respond(
        &mut self,
        (): &(),
        header: &Header,
        packet_id: Option<PacketId>,
        payload: &SharedBytes,
        ack: impl FnOnce(Ack),
    ) {
        let _span = self.span.enter();
        self.device.respond(&self.bus, header, packet_id, payload, ack);
    }

    fn on_ack(&mut self, (): &(), context: TxContext, ack: Ack, payload: &SharedBytes) {
        let _span = self.span.enter();
        self.device.on_ack(&self.bus, context, ack, payload);
    }
}

pub struct PciBus {
    pub memory: CardMemory,
    pub interrupts: Interrupts,
    pub warnings: Warnings,
    telemetry: Arc<Telemetry>,
    rules: CardRules,
    card: usize,
    started: Instant,
}

impl PciBus {
    fn stats(&self) -> &CardStats {
        self.telemetry.card(self.card)
    }
}

impl Bus for PciBus {
    fn memory(&self) -> &impl Memory {
        &self.memory
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn observer(&self) -> impl Observer {
        CardObserver::new(self, self.card)
    }

    fn signal(&self, vector: u8) {
        self.interrupts.signal_with(self.rules.interrupt(), vector);
    }

    fn admin_timeout(&self) -> Option<Duration> {
        self.rules.admin_timeout()
    }

    fn drops_keep_alive(&self) -> bool {
        self.rules.drops_keep_alive()
    }

    fn total(&self, counter: Counter) -> u64 {
        self.stats().total(counter)
    }
}

impl CardOwner for PciBus {
    fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    /// The server cannot tell which library made a guest's QP.
    fn qp_maker(&self, _: QpNumber) -> QpMaker {
        QpMaker::Unknown
    }

    fn record(&self, key: FindingKey<&'static str>, _: bool, describe: impl FnOnce() -> FindingDetail) {
        self.telemetry.record(key, describe);
    }

    /// A driver that breaks the protocol tends to hang, so this cannot wait for the summary.
    fn on_violation(&self, violation: &Violation) {
        let remark = match violation {
            Violation::Unmapped { .. } if !self.memory.is_bus_master => "; bus mastering is off",
            Violation::Unmapped { .. } if self.memory.is_empty() => {
                "; QEMU has shared none: see its memory backend and IOMMU"
            }
            _ => "",
        };
        if matches!(violation.kind(), FindingKind::DriverMistake | FindingKind::DoorbellOverrun) {
            self.warnings.warn(violation, remark);
        }
    }
}
