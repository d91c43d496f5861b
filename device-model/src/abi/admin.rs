//! The registers, and the entries of the admin, notification and event queues.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::id::{AhNumber, CqNumber, EqNumber, Gid, Key, PdNumber, QpNumber, UarNumber};

const _: () = assert!(cfg!(target_endian = "little"), "these layouts use the machine's own integers");

pub const REGISTER_BAR: u32 = 0;
/// Holds the send rings.
pub const RING_BAR: u32 = 2;
pub const DOORBELL_BAR: u32 = 4;

/// At its offset in [`REGISTER_BAR`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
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

pub const DEV_CTL_RESET: u32 = 1;
pub const DEV_STS_READY: u32 = 1;
pub const DEV_STS_RESET_IN_PROGRESS: u32 = 1 << 3;
pub const EQ_DB_ARM: u32 = 1 << 31;

/// What [`Register::Version`] announces. Each accepts the commands of the earlier ones.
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

/// Covers a whole entry, whose own checksum field counts as zero.
pub fn checksum(entry: &[u8]) -> u16 {
    const CRC: crc::Crc<u16> = crc::Crc::<u16>::new(&crc::CRC_16_USB);
    let mut digest = CRC.digest();
    [&entry[..CHECKSUM_AT], &[0, 0], &entry[CHECKSUM_AT + 2..]]
        .into_iter()
        .for_each(|part| digest.update(part));
    digest.finalize()
}

/// In a long command, and in a completion.
pub const CHECKSUM_AT: usize = 4;
pub const SHORT_COMMAND: usize = 64;
pub const LONG_COMMAND: usize = 128;

/// Where the arguments start in a command of that size.
pub fn payload_at(entry_size: usize) -> usize {
    if entry_size == LONG_COMMAND { 12 } else { 4 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum Opcode {
    CreateQp = 1,
    ModifyQp,
    QueryQp,
    DestroyQp,
    CreateAh,
    DestroyAh,
    RegMr,
    DeregMr,
    CreateCq,
    DestroyCq,
    GetFeature,
    SetFeature,
    GetStats,
    AllocPd,
    DeallocPd,
    AllocUar,
    DeallocUar,
    CreateEq,
    DestroyEq,
    AllocMr,
    Service,
    CreateEventCounter = 25,
    DestroyEventCounter,
    AttachEventCounter,
    ModifyEventCounter,
    DetachEventCounter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum Feature {
    DeviceAttributes = 1,
    Aenq,
    NetworkAttributes,
    QueueAttributes,
    Hints,
    HostInfo,
    EventQueueAttributes,
    MoreQueueAttributes = 9,
}

pub const KEEP_ALIVE_GROUP: u16 = 4;
/// Fatal errors, warnings, notifications and keep-alives.
pub const NOTIFICATION_GROUPS: u32 = 0b1_1110;
pub const PAGES_PER_LIST_PAGE: usize = 512;

macro_rules! layouts {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C, packed)]
        pub struct $name { $($(#[$doc])* pub $field: $type),* }
    )*};
}

layouts! {
    /// The answer to a write of [`Register::MmioRegRead`].
    struct RegisterReading { sequence: u16, offset: u16, value: u32 }

    struct CommandHead { id: u16, opcode: u8, flags: u8 }
    struct Completion { id: u16, status: u8, phase: u8, checksum: u16, reserved: u16, response: [u64; 7] }
    struct Notification { group: u16, syndrome: u16, phase: u32, timestamp: u64, data: [u64; 6] }
    struct Event { phase: u32, reserved: u32, cq: CqNumber, reserved2: [u16; 3] }

    struct ControlBuffer { length: u32, address: u64 }

    struct CreateQp {
        pd: PdNumber,
        transport: u8,
        flags: u8,
        send_ring: u64,
        receive_ring: u64,
        send_cq: u32,
        receive_cq: u32,
        ring_keys: [Key; 2],
        send_ring_size: u32,
        send_depth: u32,
        receive_ring_size: u32,
        receive_depth: u32,
        uar: UarNumber,
        service_level: u8,
    }
    /// The last three are offsets into their BARs.
    struct QpCreated {
        handle: u32,
        number: QpNumber,
        reserved: u16,
        sub_cqs: [u16; 2],
        send_doorbell: u32,
        receive_doorbell: u32,
        send_ring: u32,
    }
    struct ModifyQp {
        mask: u32,
        handle: u32,
        state: u32,
        current_state: u32,
        qkey: u32,
        sq_psn: u32,
        notify_when_drained: u8,
        rnr_retry: u8,
    }
    struct QpQueried { state: u32, qkey: u32, sq_psn: u32, sq_draining: u8, rnr_retry: u8 }

    struct CreateAh { destination: Gid, pd: PdNumber }
    struct DestroyAh { ah: AhNumber, pd: PdNumber }

    struct RegMr {
        pd: PdNumber,
        reserved: u16,
        /// Up to four pages, or a [`ControlBuffer`].
        pages: [u64; 4],
        length: u64,
        flags: u8,
        permissions: u8,
        reserved2: u16,
        /// Drivers leave it zero.
        page_count: u32,
        iova: u64,
    }
    struct AllocMr { pd: PdNumber, reserved: u16, max_pages: u32 }
    /// The interconnects are those for receives, reads and writes, and `validity` has a bit for each.
    struct Keys { lkey: Key, rkey: Key, validity: u8, interconnects: [u8; 3] }

    struct CreateCq {
        mode: u8,
        format: u8,
        depth: u16,
        eq: EqNumber,
        reserved: u16,
        ring: u64,
        ring_key: Key,
        sub_cqs: u16,
        uar: UarNumber,
    }
    struct CqCreated { number: CqNumber, depth: u16, doorbell: u32, doorbell_is_valid: u32 }

    struct CreateEq { depth: u16, vector: u8, entry_words: u8, ring: u64, events: u32 }

    struct CreateCounter { uar: UarNumber, reserved: u16, address: u64 }
    struct AttachCounter { counter: u32, kind: u8, reserved: [u8; 3], qp_handle: u32, events: u32 }
    struct ModifyCounter { counter: u32, operation: u8, reserved: [u8; 7], value: u64 }

    struct GetStats { buffer: ControlBuffer, kind: u8, scope: u8 }
    struct FeatureCommand { buffer: ControlBuffer, reserved: u8, feature: u8, reserved2: u16, groups: Groups }
    struct Groups { supported: u32, enabled: u32 }

    struct DeviceAttributes {
        features: u64,
        page_sizes: u64,
        firmware: u32,
        admin_api: u32,
        device_version: u32,
        doorbell_bar: u16,
        physical_address_bits: u8,
        virtual_address_bits: u8,
        capabilities: u32,
        max_rdma_size: u32,
        guid: [u8; 8],
        link_gbps: u16,
    }
    struct QueueAttributes {
        max_qp: u32,
        max_sq_depth: u32,
        max_inline: u32,
        max_rq_depth: u32,
        max_cq: u32,
        max_cq_depth: u32,
        sub_cqs_per_cq: u16,
        min_sq_depth: u16,
        max_sq_sge: u16,
        max_rq_sge: u16,
        max_mr: u32,
        max_mr_pages: u32,
        max_pd: u32,
        max_ah: u32,
        max_llq_size: u32,
        max_rdma_sge: u16,
        max_tx_batch: u16,
    }
    struct MoreQueueAttributes {
        max_inline_wide: u16,
        reserved: [u8; 6],
        counter_events: u32,
        max_counters: u32,
        max_count: u64,
    }
    struct NetworkAttributes { gid: Gid, mtu: u32 }
    struct EventQueueAttributes { max_eq: u32, max_depth: u32, events: u32 }
}

/// A link of a chained page list.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Chunk {
    /// Each to a page of [`PAGES_PER_LIST_PAGE`] addresses.
    pub list_pages: [u64; Self::POINTERS],
    pub next: ControlBuffer,
}

impl Chunk {
    pub const POINTERS: usize = 510;
}

impl CommandHead {
    pub const ID: u16 = 0xfff;

    pub const PHASE: u8 = 1;
    pub const HAS_BUFFER: u8 = 1 << 1;
    pub const BUFFER_IS_CHAINED: u8 = 1 << 2;
}

impl CreateQp {
    pub const UD: u8 = 1;
    pub const SRD: u8 = 2;

    pub const UNSOLICITED_WRITE_RECV: u8 = 1 << 2;
    pub const LONG_REQUEST_IDS: u8 = 1 << 3;
}

impl ModifyQp {
    pub const STATE: u32 = 1;
    pub const QKEY: u32 = 1 << 2;
    pub const SQ_PSN: u32 = 1 << 3;
    pub const RNR_RETRY: u32 = 1 << 5;
}

impl RegMr {
    pub const PAGE_SHIFT: u8 = 0x3f;
    /// No list: the iova is the address.
    pub const PHYSICAL: u8 = 1 << 7;
}

impl CreateCq {
    pub const MODE_INTERRUPTS: u8 = 1 << 5;

    pub const FORMAT_ENTRY_WORDS: u8 = 0x1f;
    pub const FORMAT_SOURCE_GID: u8 = 1 << 5;
    pub const FORMAT_LONG_REQUEST_IDS: u8 = 1 << 6;
}

const _: () = {
    assert!(size_of::<Completion>() == 64 && size_of::<Notification>() == 64 && size_of::<Event>() == 16);
    assert!(size_of::<RegMr>() == SHORT_COMMAND - 4 && size_of::<QueueAttributes>() == 56);
};

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_crc_16_usb_with_its_own_field_as_zero() {
        // From a bitwise CRC with polynomial 0xa001, and 0xffff at both ends, of "1234\0\0789".
        assert_eq!(super::checksum(b"123456789"), 0x384b);
    }
}
