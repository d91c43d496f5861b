//! Peers that can send a hub anything, for the fuzz targets.

mod client;
mod host;

pub use self::client::FuzzClient;
pub use self::host::FuzzHost;
