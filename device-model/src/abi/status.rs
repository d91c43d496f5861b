//! The status of a completion.

/// A completion's status, `enum efa_io_comp_status` in `efa_io_defs.h`. Programs see it as `vendor_err`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
pub enum Status {
    #[strum(to_string = "success")]
    Ok = 0,
    #[strum(to_string = "flushed")]
    Flushed = 1,
    #[strum(to_string = "malformed request")]
    LocalErrorQpInternalError = 2,
    #[strum(to_string = "unsupported operation")]
    LocalErrorUnsupportedOp = 3,
    #[strum(to_string = "invalid address handle")]
    LocalErrorInvalidAh = 4,
    #[strum(to_string = "invalid lkey or local range")]
    LocalErrorInvalidLkey = 5,
    #[strum(to_string = "message too long")]
    LocalErrorBadLength = 6,
    #[strum(to_string = "invalid rkey or remote range")]
    RemoteErrorBadAddress = 7,
    #[strum(to_string = "aborted by the peer")]
    RemoteErrorAbort = 8,
    #[strum(to_string = "no such destination queue pair")]
    RemoteErrorBadDestQpn = 9,
    #[strum(to_string = "receiver not ready")]
    RemoteErrorRnr = 10,
    #[strum(to_string = "the peer's receive buffer is too short")]
    RemoteErrorBadLength = 11,
    #[strum(to_string = "bad response")]
    RemoteErrorBadStatus = 12,
    #[strum(to_string = "the peer stopped answering")]
    LocalErrorUnrespRemote = 13,
    #[strum(to_string = "the target has no address handle for the sender")]
    RemoteErrorUnknownPeer = 14,
    #[strum(to_string = "the peer never answered")]
    LocalErrorUnreachRemote = 15,
    #[strum(to_string = "feature mismatch")]
    RemoteErrorFeatureMismatch = 18,
}
