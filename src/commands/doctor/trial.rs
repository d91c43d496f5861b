//! Asks a library whether it finds the card. This runs in a child, under the shim.

#![allow(unsafe_code, reason = "calls into libraries that are loaded by name")]

use std::ffi::{OsStr, c_int, c_void};
use std::ptr::null;

use libloading::Library;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Subject {
    Libibverbs,
    Libfabric,
}

/// The child exits with one of these.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum TrialResult {
    Card = 0,
    NoCard = 10,
    NoLibrary = 11,
}

/// This is `FI_VERSION(1, 9)` in `rdma/fabric.h`.
const FI_VERSION_1_9: u32 = 1 << 16 | 9;

type Pointer = *const c_void;

pub fn run(subject: Subject, library: &OsStr) -> u8 {
    // SAFETY: loading runs the library's constructors, as in any program that uses it.
    let Ok(library) = (unsafe { Library::new(library) }) else { return TrialResult::NoLibrary as u8 };
    // SAFETY: the signatures are those of the libraries' stable ABIs.
    let found = unsafe {
        match subject {
            Subject::Libibverbs => library
                .get::<unsafe extern "C" fn(&mut c_int) -> Pointer>(b"ibv_get_device_list")
                .map(|list| {
                    let mut count = 0;
                    !list(&mut count).is_null() && count > 0
                }),
            // FI_PROVIDER limits the answer to efa.
            Subject::Libfabric => library
                .get::<unsafe extern "C" fn(u32, Pointer, Pointer, u64, Pointer, &mut Pointer) -> c_int>(
                    b"fi_getinfo",
                )
                .map(|get_info| get_info(FI_VERSION_1_9, null(), null(), 0, null(), &mut null()) == 0),
        }
    };
    std::mem::forget(library);
    let result = match found {
        Ok(true) => TrialResult::Card,
        Ok(false) => TrialResult::NoCard,
        Err(_) => TrialResult::NoLibrary,
    };
    result as u8
}
