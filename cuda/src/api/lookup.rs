//! `cuGetProcAddress`, which finds a function by its plain name and a version of CUDA.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::{In, Out};
use crate::abi::{
    CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, CU_GET_PROC_ADDRESS_SUCCESS,
    CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
};
use crate::status::{Error, Result, require};
use crate::{call, this_library};

// These are versions of CUDA, in the form of `CUDA_VERSION`.
const CUDA_11_4: c_int = 11_040;
const CUDA_12_0: c_int = 12_000;
const CUDA_12_5: c_int = 12_050;
const CUDA_13_0: c_int = 13_000;

fn find(name: &str, version: c_int, flags: u64) -> *mut c_void {
    // The revisions of all other functions that are here take the same arguments.
    let suffixes: &[_] = match (name, version) {
        ("cuCtxCreate", CUDA_12_5..) => &["_v4"],
        ("cuCtxCreate", CUDA_11_4..) => &["_v3"],
        ("cuCtxGetDevice" | "cuCtxSynchronize" | "cuMemcpyBatchAsync", ..CUDA_13_0)
        | ("cuStreamGetCtx", ..CUDA_12_5)
        | ("cuGetProcAddress", ..CUDA_12_0) => &[""],
        _ if name.starts_with("cu") && !name.starts_with("cuda") => &["_v2", ""],
        _ => &[],
    };
    let is_per_thread =
        flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM || flags == 0 && call::has_per_thread_stream();
    let streams: &[_] = if is_per_thread { &["_ptsz", "_ptds", ""] } else { &[""] };
    let names = suffixes
        .iter()
        .flat_map(|suffix| streams.iter().map(move |stream| format!("{name}{suffix}{stream}")));
    names.map(|name| this_library::symbol(&name)).find(|it| !it.is_null()).unwrap_or(null_mut())
}

fn look_up(
    name: In<u8>,
    function: Out<*mut c_void>,
    version: c_int,
    flags: u64,
    outcome: Out<c_int>,
) -> Result {
    let found = find(&name.text()?, version, flags);
    outcome.set_optional(if found.is_null() {
        CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND
    } else {
        CU_GET_PROC_ADDRESS_SUCCESS
    });
    function.set(found)
}

api!(
    fn cuGetProcAddress(name: In<u8>, function: Out<*mut c_void>, version: c_int, flags: u64) -> Result {
        function.set(
            Some(find(&name.text()?, version, flags)).filter(|it| !it.is_null()).ok_or(Error::NotFound)?,
        )
    }

    #[aliases(cudaGetDriverEntryPointByVersion, cudaGetDriverEntryPointByVersion_ptsz)]
    fn cuGetProcAddress_v2(
        name: In<u8>,
        function: Out<*mut c_void>,
        version: c_int,
        flags: u64,
        outcome: Out<c_int>,
    ) -> Result {
        require(version > 0).and_then(|()| look_up(name, function, version, flags, outcome))
    }

    /// This is the function of CUDA 12. `runtime.c` has that of CUDA 11, which lacks the last argument.
    #[aliases(cudaGetDriverEntryPoint_ptsz)]
    fn cudaGetDriverEntryPoint(
        name: In<u8>,
        function: Out<*mut c_void>,
        flags: u64,
        outcome: Out<c_int>,
    ) -> Result {
        look_up(name, function, CUDA_12_0, flags, outcome)
    }
);
