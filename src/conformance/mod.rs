//! The conformance kit: questions to a card, whose answers settle what softefa has had to assume.

pub mod compare;
mod endpoint;
pub mod peer;
pub mod profile;
pub mod questions;
pub mod record;
pub mod recording;
