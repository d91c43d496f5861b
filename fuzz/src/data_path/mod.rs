//! What the targets for work queues and for packets share.

mod regions;
mod watched;

pub use watched::{END_OF_RINGS, LENGTHS, Watched, pair};
