//! Moves packets between emulated cards.
//!
//! A fabric is a directory in which a [`Hub`] listens. The hub is control plane only: it names
//! cards, rations their resources and introduces processes to each other. Each attached process has
//! a [`Port`], whose packets travel through rings that it shares with one peer each.

mod account;
mod bell;
pub mod capture;
mod client;
mod directory;
pub mod environment;
pub mod fault;
pub mod gpus;
pub mod host;
mod hub;
#[doc(hidden)]
pub mod impostor;
mod inventory;
mod journal;
pub mod kept;
mod layout;
mod lease;
mod ledger;
pub mod link;
mod port;
mod protocol;
mod quiet_thread;
mod ring;
mod scheduling;
mod shared;
mod spelling;
mod stderr;
mod tally;
mod topology;
mod word;

pub use account::{CardStats, DriverCounter, GpuCounter};
pub use bell::{Urgency, WakeOn, WakerHandle};
pub use client::{Client, ClientError};
pub use hub::{Hub, HubError, NoFiles, NodeFiles};
pub use inventory::{ResEntry, ResRow};
pub use journal::{CallKind, CallSite, Finding, FindingDetail, FindingKey, Frame, Relevance};
pub use layout::{FabricDir, make_public_directory, write_public_file};
pub use lease::HubAllocator;
pub use ledger::Telemetry;
pub use port::{Endpoint, Port};
pub use quiet_thread::RawThread;
pub use ring::{RingSlots, RxPacket};
pub use scheduling::ask_for_quick_wakeups;
pub use shared::set_file_size;
pub use spelling::unknown_word;
pub use stderr::{printable, say};
pub use tally::{CardSnapshot, StatsSnapshot, Volume};
pub use topology::{
    CardId, CardInfo, HubConfig, MAX_CARDS, MAX_CARDS_PER_NODE, MAX_HOSTS, NodeName, NodeSpec, NodeUse, Peer,
    ProcessInfo,
};
