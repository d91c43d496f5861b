//! What the interface leaves to the card. None of these is zero, so that software cannot pass here by leaning
//! on a value that a real card need not choose.

/// These are the offsets of the doorbells within their pages.
pub const SEND_DOORBELL: u32 = 0x340;
pub const RECEIVE_DOORBELL: u32 = 0x680;
pub const CQ_DOORBELL: u32 = 0x9c0;
/// A send ring starts this far into its first page.
pub const SEND_RING: u32 = 0x800;
/// The fields of a CQE that mean nothing for its completion are filled with this.
pub const UNUSED_BYTE: u8 = 0xa5;
/// PDs, CQs and AHs are numbered from this, modulo their limit.
pub const FIRST_NUMBER: u16 = 346;
/// The first card's QP numbers and the first keys have their top bit set.
pub const FIRST_QP: u16 = 0xa000;
pub const FIRST_KEY: u32 = 0xb4_0000;
