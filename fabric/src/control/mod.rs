//! The protocol between the hub and its clients, and the client itself.

mod client;
pub mod protocol;

pub use self::client::{Client, ClientError, Notice, Offer};
