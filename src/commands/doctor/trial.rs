//! Asks a library whether it finds the card, or has a feature. This runs in a child, under the shim.

#![allow(unsafe_code, reason = "calls into libraries that are loaded by name")]

use std::ffi::{OsStr, c_int, c_void};
use std::ptr::null;

use az::Az;
use libloading::{Error, Library};

use zerocopy::FromZeros;

use crate::rdma::abi::{
    EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE, EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV, efadv_device_attr,
    fi_version,
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Subject {
    Libibverbs,
    SrdWrite,
    UnsolicitedWriteRecv,
    Libfabric,
    LibfabricWrite,
    EfaDirect,
}

/// The child exits with one of these.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum TrialResult {
    Yes = 0,
    No = 10,
    NoLibrary = 11,
}

type Pointer = *const c_void;

pub fn run(subject: Subject, library: &OsStr) -> u8 {
    let answer = load(library).and_then(|library| match subject {
        Subject::Libibverbs => Ok(first_device(library)?.is_some()),
        Subject::SrdWrite => has_capability(library, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
        Subject::UnsolicitedWriteRecv => {
            has_capability(library, EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV)
        }
        Subject::Libfabric => has_provider(library),
        // The releases are those in libfabric's `NEWS.md`.
        Subject::LibfabricWrite => Ok(release(library)? >= fi_version(1, 18)),
        Subject::EfaDirect => Ok(release(library)? >= fi_version(2, 1)),
    });
    let result = match answer {
        Ok(true) => TrialResult::Yes,
        Ok(false) => TrialResult::No,
        Err(_) => TrialResult::NoLibrary,
    };
    result as u8
}

fn load(name: &OsStr) -> Result<&'static Library, Error> {
    // SAFETY: loading runs the library's constructors, as in any program that uses it.
    Ok(Box::leak(Box::new(unsafe { Library::new(name) }?)))
}

fn first_device(libibverbs: &Library) -> Result<Option<Pointer>, Error> {
    // SAFETY: the signature is that of the library's stable ABI, and the list ends in a null pointer.
    unsafe {
        let list =
            libibverbs.get::<unsafe extern "C" fn(&mut c_int) -> *const Pointer>(b"ibv_get_device_list")?;
        Ok(list(&mut 0).as_ref().copied().filter(|device| !device.is_null()))
    }
}

/// libefa passes on only those of the card's capabilities that it knows.
fn has_capability(libibverbs: &Library, capability: u32) -> Result<bool, Error> {
    type Query = unsafe extern "C" fn(Pointer, &mut efadv_device_attr, u32) -> c_int;
    let Some(device) = first_device(libibverbs)? else { return Ok(false) };
    // libibverbs has loaded its own libefa by now, so the name leads to that one.
    let libefa = load("libefa.so.1".as_ref())?;
    let mut attributes = efadv_device_attr::new_zeroed();
    // SAFETY: the signatures are those of the libraries' stable ABIs, and the length is the structure's.
    let has_answered = unsafe {
        let context = libibverbs.get::<unsafe extern "C" fn(Pointer) -> Pointer>(b"ibv_open_device")?(device);
        let query = libefa.get::<Query>(b"efadv_query_device")?;
        !context.is_null() && query(context, &mut attributes, size_of::<efadv_device_attr>().az()) == 0
    };
    Ok(has_answered && attributes.device_caps & capability != 0)
}

/// `FI_PROVIDER` limits the answer to efa.
fn has_provider(libfabric: &Library) -> Result<bool, Error> {
    type GetInfo = unsafe extern "C" fn(u32, Pointer, Pointer, u64, Pointer, &mut Pointer) -> c_int;
    // SAFETY: the signature is that of the library's stable ABI.
    unsafe {
        Ok(libfabric.get::<GetInfo>(b"fi_getinfo")?(fi_version(1, 9), null(), null(), 0, null(), &mut null())
            == 0)
    }
}

fn release(libfabric: &Library) -> Result<u32, Error> {
    // SAFETY: the signature is that of the library's stable ABI.
    unsafe { Ok(libfabric.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?()) }
}
