//! The BARs and registers, from `efa_regs_defs.h`. A constant `X` here is `EFA_REGS_X_MASK` there.

use az::{Az, Cast};

/// This BAR holds the registers. It is `EFA_REG_BAR` in `efa_main.c`.
pub const REGISTER_BAR: u32 = 0;
/// This BAR holds the send rings. It is `EFA_MEM_BAR` in `efa_main.c`.
pub const RING_BAR: u32 = 2;
/// This BAR holds the doorbells. A driver learns its number from the device attributes.
pub const DOORBELL_BAR: u32 = 4;

/// A register's value is its offset in [`REGISTER_BAR`], which is `EFA_REGS_*_OFF`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr, strum::VariantArray)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u16)]
pub enum Register {
    Version = 0x00,
    ControllerVersion = 0x04,
    Caps = 0x08,
    AqBaseLo = 0x10,
    AqBaseHi = 0x14,
    AqCaps = 0x18,
    AcqBaseLo = 0x20,
    AcqBaseHi = 0x24,
    AcqCaps = 0x28,
    AqProdDb = 0x2c,
    AenqCaps = 0x34,
    AenqBaseLo = 0x38,
    AenqBaseHi = 0x3c,
    AenqConsDb = 0x40,
    IntrMask = 0x4c,
    DevCtl = 0x54,
    DevSts = 0x58,
    MmioRegRead = 0x5c,
    MmioRespLo = 0x60,
    MmioRespHi = 0x64,
    EqDb = 0x68,
}

/// A field of several bits in a register, given by its mask.
#[derive(Clone, Copy, Debug)]
pub struct Field(pub u32);

impl Field {
    /// Extracts the field from a register's value. `T` must be as wide as the field.
    pub fn get<T>(self, register: u32) -> T
    where
        u32: Cast<T>,
    {
        ((register & self.0) >> self.0.trailing_zeros()).az()
    }

    /// Returns a register's value that has `value` in this field, and zero elsewhere.
    pub fn with(self, value: impl Into<u32>) -> u32 {
        (value.into() << self.0.trailing_zeros()) & self.0
    }
}

pub const VERSION_MINOR_VERSION: Field = Field(0xff);
pub const CONTROLLER_VERSION_SUBMINOR_VERSION: Field = Field(0xff);

pub const CAPS_CONTIGUOUS_QUEUE_REQUIRED: u32 = 1;
/// The unit of this timeout is 100 ms.
pub const CAPS_RESET_TIMEOUT: Field = Field(0x3e);
pub const CAPS_DMA_ADDR_WIDTH: Field = Field(0xff00);
/// The unit of this timeout is 100 ms too.
pub const CAPS_ADMIN_CMD_TO: Field = Field(0xf_0000);

pub const AQ_CAPS_AQ_DEPTH: Field = Field(0xffff);
pub const AQ_CAPS_AQ_ENTRY_SIZE: Field = Field(0xffff_0000);

// `AENQ_CAPS` has the same three fields.
pub const ACQ_CAPS_ACQ_DEPTH: Field = Field(0xffff);
pub const ACQ_CAPS_ACQ_ENTRY_SIZE: Field = Field(0xff_0000);
pub const ACQ_CAPS_ACQ_MSIX_VECTOR: Field = Field(0xff00_0000);

pub const INTR_MASK_EN: u32 = 1;
pub const DEV_CTL_DEV_RESET: u32 = 1;
pub const DEV_CTL_RESET_REASON: Field = Field(0xf000_0000);
/// This is one of `enum efa_regs_reset_reason_types`.
pub const RESET_SHUTDOWN: u8 = 6;
pub const DEV_STS_READY: u32 = 1;
pub const DEV_STS_RESET_IN_PROGRESS: u32 = 1 << 3;

pub const MMIO_REG_READ_REQ_ID: Field = Field(0xffff);
pub const MMIO_REG_READ_REG_OFF: Field = Field(0xffff_0000);

pub const EQ_DB_EQN: Field = Field(0xffff);
pub const EQ_DB_ARM: u32 = 1 << 31;
