//! Moves packets between emulated cards. This is the part of a fabric that runs in every process.
//!
//! A fabric is a directory in which a hub listens. An attached process has one or more [`port::Port`]s,
//! whose packets travel through rings that each shares with one peer. A module uses only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | [`gpus`] | Describes a node's GPUs, and shares their memory between processes |
//! | [`port`] | Connects a process's cards to the rings and to the hub |
//! | [`environment`] | Tells a process where it is |
//! | [`placement`] | Works out which node a launcher has chosen |
//! | [`control`] | Speaks to the hub |
//! | [`telemetry`] | Keeps counters, findings and captures where the hub can read them |
//! | [`fault`] | Parses fault rules, and applies them |
//! | [`ring`] | Carries packets and ACKs between two processes |
//! | [`topology`] | Names nodes, cards, processes and the fabric's files |
//! | `seqlock` | Publishes a value in shared memory |

pub mod control;
pub mod environment;
pub mod fault;
pub mod gpus;
pub mod placement;
pub mod port;
pub mod ring;
mod seqlock;
pub mod telemetry;
pub mod topology;
