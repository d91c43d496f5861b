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
pub mod hub_messages;
pub mod link_messages;
pub mod netlink;
pub mod packets;
pub mod rings;
pub mod uverbs;
pub mod work_queues;

/// In memory if it can be, since a hub writes files.
fn scratch_directory() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
