//! `cuGetProcAddress`: from a function's plain name and a version of CUDA to its entry point.

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;

use crate::api::{In, Out};
use crate::status::{Error, Result, require};

fn own_symbol(name: &str) -> *mut c_void {
    let Ok(name) = CString::new(name) else { return null_mut() };
    // SAFETY: `dladdr` fills in the structure. This library is loaded, so `dlopen` only gives its handle.
    unsafe {
        let mut this: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(own_symbol as *const _, &mut this);
        libc::dlsym(libc::dlopen(this.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD), name.as_ptr())
    }
}

fn find(name: &str, version: c_int) -> *mut c_void {
    // The revisions of all other functions that are here take the same arguments.
    let suffixes: &[_] = match (name, version) {
        ("cuCtxCreate", 12_050..) => &["_v4"],
        ("cuCtxCreate", 11_040..) => &["_v3"],
        ("cuCtxGetDevice", ..13_000) | ("cuGetProcAddress", ..12_000) => &[""],
        _ if name.starts_with("cu") && !name.starts_with("cuda") => &["_v2", ""],
        _ => &[],
    };
    suffixes
        .iter()
        .map(|suffix| own_symbol(&format!("{name}{suffix}")))
        .find(|it| !it.is_null())
        .unwrap_or(null_mut())
}

fn look_up(name: In<u8>, function: Out<*mut c_void>, version: c_int, outcome: Out<c_int>) -> Result {
    let found = find(&name.text()?, version);
    outcome.offer(found.is_null().into());
    function.set(found)
}

api! {
    fn [cuGetProcAddress](name: In<u8>, function: Out<*mut c_void>, version: c_int) {
        function.set(Some(find(&name.text()?, version)).filter(|it| !it.is_null()).ok_or(Error::NotFound)?)
    }
    fn [cuGetProcAddress_v2, cudaGetDriverEntryPointByVersion](name: In<u8>, function: Out<*mut c_void>, version: c_int, _flags: u64, outcome: Out<c_int>) {
        require(version > 0).and_then(|()| look_up(name, function, version, outcome))
    }
    // Only the runtime of CUDA 12 has it.
    fn [cudaGetDriverEntryPoint](name: In<u8>, function: Out<*mut c_void>, _flags: u64, outcome: Out<c_int>) {
        look_up(name, function, 12_000, outcome)
    }
}
