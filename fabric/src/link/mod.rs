//! Joins the fabrics of several hosts into one.
//!
//! The hub gets a second thread, the `gateway`. To the processes of its host it is one more peer with
//! rings; its `relay` carries their packets over an encrypted TCP `connection` to each other host,
//! whose gateway puts them into rings there. A link keeps nothing: what it loses is answered
//! [`Lost`](softefa_device_model::Nak::Lost), and the card sends it again, as under a fault rule.

mod buffer;
mod carrier;
mod connection;
mod dialler;
pub(crate) mod gateway;
mod handshake;
#[doc(hidden)]
pub mod impostor;
mod key;
pub(crate) mod message;
mod relay;
mod session;
mod uring;

use std::io;
use std::net::TcpListener;

pub use self::key::{KeyError, SharedKey};

/// Covers the handshake and every message.
const VERSION: u32 = 1;

pub struct Links {
    pub listener: Option<TcpListener>,
    /// Each is `HOST:PORT`, and may be this host's own.
    pub peers: Vec<String>,
    pub key: SharedKey,
}

#[derive(Debug, thiserror::Error)]
enum LinkError {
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
