//! Joins the fabrics of several hosts into one.
//!
//! The hub gets a second thread, the `gateway`. To the processes of its host it is one more peer with
//! rings; its `relay` carries their packets over an encrypted TCP `connection` to each other host,
//! whose gateway puts them into rings there. A link keeps nothing: what it loses gets the NAK
//! [`Lost`](softefa_device_model::error::Nak::Lost), and the card sends it again, as under a fault rule.

pub(crate) mod buffer;
pub(crate) mod connection;
mod dialer;
pub(crate) mod gateway;
mod handshake;
mod io_backend;
pub(crate) mod message;
pub(crate) mod relay;
pub(crate) mod session;
mod targets;

use std::io;

/// This version covers the handshake and every message.
const VERSION: u32 = 5;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("it does not speak softefa's protocol")]
    OtherProtocol,
    #[error("it speaks link protocol {0}, and this softefa speaks {VERSION}; use one version on all hosts")]
    Version(u32),
    #[error("it has a different key; give every host the same --key-file")]
    Key,
    #[error("its data is corrupt")]
    Corrupt,
    #[error("it has gone silent")]
    Silent,
    #[error("it has closed the link")]
    Closed,
    #[error("it has stopped")]
    Stopped,
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            WouldBlock | TimedOut => Self::Silent,
            _ => Self::Io(error),
        }
    }
}

impl From<snow::Error> for LinkError {
    fn from(_: snow::Error) -> Self {
        Self::Corrupt
    }
}
