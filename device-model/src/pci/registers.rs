//! The register BAR. A driver only writes it: a read is a request, which the card answers by DMA.

use zerocopy::IntoBytes;

use super::events::Producer;
use super::{Bus, PciDevice};
use crate::abi::admin::{Register, RegisterReading};
use crate::abi::{EqNumber, admin};
use crate::error::Violation;
use crate::platform::{Address, Observer, ResourceAllocator, publish};

pub(super) const DMA_ADDRESS_BITS: u8 = 48;
const CONTROLLER_VERSION: u32 = 1;
/// Contiguous queues, a second to reset, and the driver's own time limit for commands.
const CAPS: u32 = 1 | 10 << 1 | (DMA_ADDRESS_BITS as u32) << 8;
const WORDS: usize = Register::EqDb as usize / 4 + 1;

#[derive(Default)]
pub(super) struct Registers {
    written: [u32; WORDS],
    /// The vectors, as bits, whose interrupt waits for the mask to clear.
    withheld: u64,
}

impl Registers {
    fn get(&self, register: Register) -> u32 {
        self.written[register as usize / 4]
    }

    fn address(&self, low: Register, high: Register) -> u64 {
        u64::from(self.get(high)) << 32 | u64::from(self.get(low))
    }

    /// For the admin and notification queues, which one bit masks.
    pub fn interrupt(&mut self, bus: &impl Bus, vector: u8) {
        self.withheld |= 1 << vector;
        self.release_interrupts(bus);
    }

    fn release_interrupts(&mut self, bus: &impl Bus) {
        while self.get(Register::IntrMask) & 1 == 0 && self.withheld != 0 {
            let vector = self.withheld.trailing_zeros() as u8;
            self.withheld &= !(1 << vector);
            tracing::debug!("interrupt {vector}, for the admin queues");
            bus.signal(vector);
        }
    }
}

fn register_at(offset: u64) -> Option<Register> {
    offset.try_into().ok().and_then(Register::from_repr)
}

impl PciDevice {
    pub fn read_register(&self, offset: u64) -> u32 {
        let Some(register) = register_at(offset) else { return 0 };
        let value = match register {
            Register::Version => self.api as u32,
            Register::ControllerVersion => CONTROLLER_VERSION,
            Register::Caps => CAPS,
            // The driver waits to see the reset begin, and then ends it.
            Register::DevSts if self.registers.get(Register::DevCtl) & admin::DEV_CTL_RESET != 0 => {
                admin::DEV_STS_READY | admin::DEV_STS_RESET_IN_PROGRESS
            }
            Register::DevSts => admin::DEV_STS_READY,
            register => self.registers.get(register),
        };
        tracing::debug!("read {register}: {value:#x}");
        value
    }

    /// Call [`PciDevice::run_command`] afterwards.
    pub fn write_register(
        &mut self,
        bus: &impl Bus,
        allocator: &mut impl ResourceAllocator,
        offset: u64,
        value: u32,
    ) {
        use Register::*;
        let register =
            register_at(offset).filter(|it| !matches!(it, Version | ControllerVersion | Caps | DevSts));
        let Some(register) = register else {
            return bus.observer().warn(Violation::UnwritableRegister(offset));
        };
        tracing::debug!("write {register}: {value:#x}");
        if register == DevCtl && value & admin::DEV_CTL_RESET != 0 {
            self.reset(allocator);
        }
        self.registers.written[register as usize / 4] = value;

        let base = |low, high| self.registers.address(low, high);
        let shape =
            |valid: bool| if valid { Ok(()) } else { Err(Violation::QueueShape { register, caps: value }) };
        let done = match register {
            AqCaps => shape(self.admin.set_commands(base(AqBaseLo, AqBaseHi), value, self.api)),
            AcqCaps => {
                shape(self.admin.set_completions(Producer::from_caps(base(AcqBaseLo, AcqBaseHi), value)))
            }
            AenqCaps => shape(self.aenq.set_ring(Producer::from_caps(base(AenqBaseLo, AenqBaseHi), value))),
            AqProdDb => self.admin.ring(value as u16),
            AenqConsDb => {
                self.aenq.consumed = value as u16;
                Ok(())
            }
            IntrMask => {
                self.registers.release_interrupts(bus);
                Ok(())
            }
            EqDb if value & admin::EQ_DB_ARM != 0 => self.events.get_mut().arm(bus, EqNumber(value as u16)),
            MmioRegRead => self.answer_read(bus, value),
            _ => Ok(()),
        };
        done.unwrap_or_else(|violation| bus.observer().warn(violation));
    }

    fn answer_read(&self, bus: &impl Bus, request: u32) -> Result<(), Violation> {
        let (offset, address) =
            ((request >> 16) as u16, self.registers.address(Register::MmioRespLo, Register::MmioRespHi));
        let mut reading =
            RegisterReading { sequence: request as u16, offset, value: self.read_register(offset.into()) };
        // A reset clears the address, and page zero is somebody's memory.
        let written =
            (address != 0).then(|| publish(bus.memory(), Address::host(address), reading.as_mut_bytes(), 0));
        written
            .and_then(Result::ok)
            .ok_or(Violation::Unmapped { what: "the answer to a register read", address })
    }
}
