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

/// The child's exit status.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum TrialResult {
    Card = 0,
    NoCard = 10,
    NoLibrary = 11,
}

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
                .map(|get_info| get_info(1 << 16 | 9, null(), null(), 0, null(), &mut null()) == 0),
        }
    };
    std::mem::forget(library);
    found.map_or(TrialResult::NoLibrary, |found| if found { TrialResult::Card } else { TrialResult::NoCard })
        as u8
}
