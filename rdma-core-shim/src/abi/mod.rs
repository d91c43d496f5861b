//! The parts of other libraries' ABIs that the shim relies on. `tests/abi` holds them against the headers.

pub mod libfabric;
pub mod libibverbs;
