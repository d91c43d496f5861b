//! Fuzz targets. Each is a module whose `run` takes any bytes, and panics if they expose a fault.
//!
//! `make fuzz` runs them under libFuzzer, through the binaries in `src/bin` that `Cargo.toml` lists.
//! `cargo test` gives each a fixed series of inputs, and those in `finds/TARGET`.

#[allow(dead_code, reason = "the model's own tests use the rest")]
#[path = "../../device-model/tests/model/bench.rs"]
mod bench;
mod data_path;
mod input;
mod reports;

pub mod admin_queue;
pub mod fault_rules;
pub mod netlink;
pub mod packets;
pub mod uverbs;
pub mod work_queues;
