//! The status of a completion.

/// A completion's status, which programs see as `vendor_err`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u8)]
pub enum Status {
    #[strum(to_string = "success")]
    Ok = 0,
    #[strum(to_string = "flushed")]
    Flushed = 1,
    #[strum(to_string = "malformed request")]
    QpInternalError = 2,
    #[strum(to_string = "unsupported operation")]
    UnsupportedOperation = 3,
    #[strum(to_string = "invalid address handle")]
    InvalidAh = 4,
    #[strum(to_string = "invalid lkey or local range")]
    InvalidLkey = 5,
    #[strum(to_string = "message too long")]
    LocalBadLength = 6,
    #[strum(to_string = "invalid rkey or remote range")]
    RemoteBadAddress = 7,
    #[strum(to_string = "aborted by the peer")]
    RemoteAbort = 8,
    #[strum(to_string = "no such destination queue pair")]
    BadDestQp = 9,
    #[strum(to_string = "receiver not ready")]
    Rnr = 10,
    #[strum(to_string = "the peer's receive buffer is too short")]
    RemoteBadLength = 11,
    #[strum(to_string = "bad response")]
    BadResponse = 12,
    #[strum(to_string = "the peer stopped answering")]
    Unresponsive = 13,
    #[strum(to_string = "the target has no address handle for the sender")]
    UnknownPeer = 14,
    #[strum(to_string = "the peer never answered")]
    Unreachable = 15,
    #[strum(to_string = "feature mismatch")]
    FeatureMismatch = 18,
}
