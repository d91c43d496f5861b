//! The register BAR. A driver only writes it: a read is a request, which the card answers by DMA.

use az::{Az, WrappingAs};
use zerocopy::IntoBytes;

use super::events::Producer;
use super::{Bus, PciDevice};
use crate::abi::EqNumber;
use crate::abi::admin::MmioReadResp;
use crate::abi::regs::{self, Register};
use crate::error::Violation;
use crate::platform::{Address, Observer, ResourceAllocator, publish};

pub(super) const DMA_ADDRESS_BITS: u8 = 48;
/// The controller is version 0.0.1, the least that `efa_com_validate_version` accepts.
const CONTROLLER_SUBMINOR_VERSION: u8 = 1;
/// A reset may take one second.
const RESET_TIMEOUT: u8 = 10;
const WORDS: usize = Register::EqDb as usize / 4 + 1;

#[derive(Default)]
pub(super) struct Registers {
    written: [u32; WORDS],
    /// This has a bit for each vector whose interrupt waits for the mask to clear.
    pending: u64,
}

impl Registers {
    fn get(&self, register: Register) -> u32 {
        self.written[register as usize / 4]
    }

    fn address(&self, low: Register, high: Register) -> u64 {
        u64::from(self.get(high)) << 32 | u64::from(self.get(low))
    }

    /// Raises an interrupt of the ACQ or the AENQ, both of which `INTR_MASK` masks.
    pub fn interrupt(&mut self, bus: &impl Bus, vector: u8) {
        self.pending |= 1 << vector;
        self.release_interrupts(bus);
    }

    fn release_interrupts(&mut self, bus: &impl Bus) {
        while self.get(Register::IntrMask) & regs::INTR_MASK_EN == 0 && self.pending != 0 {
            let vector: u8 = self.pending.trailing_zeros().az();
            self.pending &= !(1 << vector);
            tracing::debug!("interrupt {vector}, for the admin queues");
            bus.signal(vector);
        }
    }
}

fn register_at(offset: u64) -> Option<Register> {
    offset.try_into().ok().and_then(Register::from_repr)
}

impl PciDevice {
    pub fn read_register(&self, bus: &impl Bus, offset: u64) -> u32 {
        let Some(register) = register_at(offset) else { return 0 };
        let value = match register {
            Register::Version => regs::VERSION_MINOR_VERSION.with(self.api as u8),
            Register::ControllerVersion => {
                regs::CONTROLLER_VERSION_SUBMINOR_VERSION.with(CONTROLLER_SUBMINOR_VERSION)
            }
            // Without a time-out for admin commands, the driver uses its own.
            Register::Caps => {
                regs::CAPS_CONTIGUOUS_QUEUE_REQUIRED
                    | regs::CAPS_ADMIN_CMD_TO
                        .with(bus.admin_timeout().map_or(0, |it| it.as_millis().div_ceil(100).az::<u8>()))
                    | regs::CAPS_RESET_TIMEOUT.with(RESET_TIMEOUT)
                    | regs::CAPS_DMA_ADDR_WIDTH.with(DMA_ADDRESS_BITS)
            }
            // The driver waits to see the reset begin, and then ends it.
            Register::DevSts if self.registers.get(Register::DevCtl) & regs::DEV_CTL_DEV_RESET != 0 => {
                regs::DEV_STS_READY | regs::DEV_STS_RESET_IN_PROGRESS
            }
            Register::DevSts => regs::DEV_STS_READY,
            register => self.registers.get(register),
        };
        tracing::debug!("read {register}: {value:#x}");
        value
    }

    /// Handles a write to a register. The caller must call [`PciDevice::run_command`] afterwards.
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
        if register == DevCtl && value & regs::DEV_CTL_DEV_RESET != 0 {
            // At a shutdown the driver does not wait for programs to end.
            if regs::DEV_CTL_RESET_REASON.get::<u8>(value) != regs::RESET_SHUTDOWN
                && self.card.checker.is_some()
            {
                self.audit.close(bus);
            }
            self.reset(allocator);
        }
        self.registers.written[register as usize / 4] = value;

        let is_silent = self.is_silent(bus);
        let base = |low, high| self.registers.address(low, high);
        let shape =
            |valid: bool| if valid { Ok(()) } else { Err(Violation::QueueShape { register, caps: value }) };
        let done = match register {
            AqCaps => shape(self.admin.set_commands(base(AqBaseLo, AqBaseHi), value, self.api)),
            AcqCaps => {
                shape(self.admin.set_completions(Producer::from_caps(base(AcqBaseLo, AcqBaseHi), value)))
            }
            AenqCaps => shape(self.aenq.set_ring(Producer::from_caps(base(AenqBaseLo, AenqBaseHi), value))),
            AqProdDb => self.admin.write_doorbell(value.wrapping_as()),
            AenqConsDb => {
                self.aenq.consumed = value.wrapping_as();
                Ok(())
            }
            IntrMask => {
                self.registers.release_interrupts(bus);
                Ok(())
            }
            EqDb if value & regs::EQ_DB_ARM != 0 => {
                self.events.get_mut().arm(bus, EqNumber(regs::EQ_DB_EQN.get(value)))
            }
            MmioRegRead if is_silent => Ok(()),
            MmioRegRead => self.respond_to_read(bus, value),
            _ => Ok(()),
        };
        if let Err(violation) = done
            && !self.audit.is_excused
        {
            bus.observer().warn(violation);
        }
    }

    fn respond_to_read(&self, bus: &impl Bus, request: u32) -> Result<(), Violation> {
        let address = self.registers.address(Register::MmioRespLo, Register::MmioRespHi);
        let reg_off: u16 = regs::MMIO_REG_READ_REG_OFF.get(request);
        let mut response = MmioReadResp {
            req_id: regs::MMIO_REG_READ_REQ_ID.get(request),
            reg_off,
            reg_val: self.read_register(bus, reg_off.into()),
        };
        // A reset clears the address, and page zero is somebody's memory.
        if address == 0 || publish(bus.memory(), Address::host(address), response.as_mut_bytes(), 0).is_err()
        {
            return Err(Violation::Unmapped { what: "the answer to a register read", address });
        }
        Ok(())
    }
}
