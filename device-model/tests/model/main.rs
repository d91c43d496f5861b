//! The card alone: two of them on a bench, with memory, time and the fabric under the test's control.

mod admin;
mod bench;
mod checks;
mod data_path;
mod events;
mod faults;
mod orderings;
mod properties;
