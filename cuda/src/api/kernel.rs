//! The calls that would need a kernel to run, and those that nvcc emits around one.

use std::cell::Cell;
use std::ffi::c_int;

use super::refuse;
use crate::abi::SUCCESS;
use crate::call;
use crate::status::{Error, Result, require_or};

thread_local! {
    /// A launch with `<<<...>>>` has failed, and the program has not yet asked for its last error.
    pub static HAS_UNSEEN_LAUNCH: Cell<bool> = const { Cell::new(false) };
}

/// Such a launch returns nothing, so the next wait or copy fails in its place. It would give a wrong value.
pub fn check_launches() -> Result {
    let has_failed = call::is_runtime() && HAS_UNSEEN_LAUNCH.take();
    super::IS_OUR_LIMIT.set(has_failed);
    require_or(!has_failed, Error::NotSupported)
}

api!(
    #[aliases(
        cuLaunchKernelEx,
        cuLaunchCooperativeKernel,
        cuModuleLoad,
        cuModuleLoadData,
        cuModuleLoadDataEx,
        cuLibraryLoadData,
        cudaLaunchKernel,
        cudaLaunchKernel_ptsz,
        cudaLaunchKernelExC,
        cudaLaunchCooperativeKernel,
        __cudaLaunchKernel,
        __cudaLaunchKernel_ptsz
    )]
    fn cuLaunchKernel() -> Result {
        refuse("a kernel was to be loaded or launched")
    }

    #[aliases(cudaMallocManaged)]
    fn cuMemAllocManaged() -> Result {
        refuse("managed memory was asked for")
    }

    fn cuGetExportTable() -> Result {
        refuse("NVIDIA's own libcudart, perhaps linked statically, asked for the driver's private interface")
    }
);

#[unsafe(no_mangle)]
extern "C" fn __cudaPopCallConfiguration() -> c_int {
    HAS_UNSEEN_LAUNCH.set(true);
    SUCCESS
}

/// A library makes most of these calls as it is loaded, so they must not initialize CUDA. Nothing looks at
/// the handle of a binary or a kernel, so it may be null.
macro_rules! do_nothing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> usize {
            0
        }
    )*};
}

do_nothing! {
    __cudaGetKernel __cudaInitModule __cudaPushCallConfiguration __cudaRegisterFatBinary
    __cudaRegisterFatBinaryEnd __cudaRegisterFunction __cudaRegisterHostVar __cudaRegisterManagedVar
    __cudaRegisterUnifiedTable __cudaRegisterVar __cudaUnregisterFatBinary
}
