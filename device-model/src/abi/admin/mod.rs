//! The admin ABI. This file has the entries of the admin and event queues, from `efa_admin_defs.h`.
//!
//! A structure `FooBar` is `struct efa_admin_foo_bar` unless its comment says otherwise, and its constant
//! `X` is `EFA_ADMIN_FOO_BAR_X_MASK`. Nested structures are flattened, and the two halves of an address
//! are one `u64`.

/// Declares packed structures with public fields, which convert to and from bytes.
macro_rules! layouts {
    ($(
        $(#[$meta:meta])*
        struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C, packed)]
        pub struct $name { $($(#[$doc])* pub $field: $type),* }
    )*};
}

mod commands;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::commands::*;
use super::id::CqNumber;
pub use super::regs::{DOORBELL_BAR, REGISTER_BAR, RING_BAR};

const _: () = assert!(cfg!(target_endian = "little"), "these layouts use the machine's own integers");

/// The version of the admin API that the card announces, whose value is `EFA_ADMIN_API_VERSION_MINOR`.
/// Each version accepts the commands of the earlier ones.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum AdminApi {
    #[strum(to_string = "0.1")]
    Plain = 1,
    #[strum(to_string = "0.2")]
    CheckedCompletions = 2,
    #[default]
    #[strum(to_string = "0.3")]
    LongCommands = 3,
}

/// The size of `efa_admin_aq_entry`.
pub const AQ_ENTRY_SIZE: usize = 64;
/// The size of `efa_admin_aq_entry_v2`, which has a checksum.
pub const AQ_ENTRY_V2_SIZE: usize = 128;
/// The offset of `checksum`, both in `efa_admin_aq_common_desc_v2` and in an [`AcqEntry`].
pub const CHECKSUM_OFFSET: usize = 4;
/// Commands give the size of a CQE or an EQE in words of this many bytes.
pub const WORD_SIZE: u8 = 4;

/// Returns the offset of `request_payload` in an admin queue entry of the given size.
pub fn payload_offset(entry_size: usize) -> usize {
    const COMMON_DESC_V2_SIZE: usize = 12;
    if entry_size == AQ_ENTRY_V2_SIZE { COMMON_DESC_V2_SIZE } else { size_of::<AqCommonDesc>() }
}

/// Computes `efa_com_calc_crc16_checksum` of a whole entry, whose own checksum field counts as zero.
pub fn checksum(entry: &[u8]) -> u16 {
    const CRC: crc::Crc<u16> = crc::Crc::<u16>::new(&crc::CRC_16_USB);
    let mut digest = CRC.digest();
    digest.update(&entry[..CHECKSUM_OFFSET]);
    digest.update(0u16.as_bytes());
    digest.update(&entry[CHECKSUM_OFFSET + size_of::<u16>()..]);
    digest.finalize()
}

/// The status of an admin command, `enum efa_admin_aq_completion_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum AdminStatus {
    Success,
    ResourceAllocationFailure,
    BadOpcode,
    UnsupportedOpcode,
    MalformedRequest,
    IllegalParameter,
    UnknownError,
    ResourceBusy,
}

/// The part of an [`AcqEntry`] that holds a command's response.
pub type ResponseData = [u64; 7];

layouts! {
    /// The header of every command in the admin queue (AQ).
    struct AqCommonDesc { command_id: u16, opcode: u8, flags: u8 }

    /// A buffer in the driver's memory that belongs to a command.
    struct CtrlBuffInfo { length: u32, address: u64 }

    /// An entry of the admin completion queue (ACQ). Its `flags` hold only the phase bit.
    struct AcqEntry {
        command: u16,
        status: u8,
        flags: u8,
        checksum: u16,
        reserved: u16,
        response_specific_data: ResponseData,
    }

    /// An entry of the asynchronous event notification queue (AENQ). Its `flags` hold only the phase bit.
    struct AenqEntry {
        group: u16,
        syndrome: u16,
        flags: u8,
        reserved1: [u8; 3],
        timestamp: u64,
        inline_data_w4: [u32; 12],
    }

    /// An entry of an event queue (EQ). For a completion event, `common` holds only the phase bit.
    struct Eqe { common: u32, reserved: u32, cqn: CqNumber, reserved2: [u16; 3] }
}

impl AqCommonDesc {
    pub const COMMAND_ID: u16 = 0xfff;

    pub const PHASE: u8 = 1;
    /// The command has a [`CtrlBuffInfo`].
    pub const CTRL_DATA: u8 = 1 << 1;
    /// That buffer is the first [`Chunk`] of a chain.
    pub const CTRL_DATA_INDIRECT: u8 = 1 << 2;
}

impl AcqEntry {
    /// This is `EFA_ADMIN_ACQ_COMMON_DESC_PHASE_MASK`.
    pub const PHASE: u8 = 1;
}

impl AenqEntry {
    /// This is `EFA_ADMIN_AENQ_COMMON_DESC_PHASE_MASK`.
    pub const PHASE: u8 = 1;
}

impl Eqe {
    pub const PHASE: u32 = 1;
}

/// The number of addresses in one page of a page list, which is `EFA_CHUNK_PAYLOAD_SIZE` bytes long.
pub const PAGES_PER_LIST_PAGE: usize = 512;

/// A link of an indirect page list, as `pbl_chunk_list_create` in `efa_verbs.c` builds it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Chunk {
    /// Each of these points to a page of [`PAGES_PER_LIST_PAGE`] addresses.
    pub list_pages: [u64; Self::POINTERS],
    pub next: CtrlBuffInfo,
}

impl Chunk {
    /// This is `EFA_PTRS_PER_CHUNK`.
    pub const POINTERS: usize = 510;
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_crc_16_usb_with_its_own_field_as_zero() {
        // From a bitwise CRC with polynomial 0xa001, and 0xffff at both ends, of "1234\0\0789".
        assert_eq!(super::checksum(b"123456789"), 0x384b);
    }
}
