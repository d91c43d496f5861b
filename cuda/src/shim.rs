//! Finds the preloaded library.

use std::sync::OnceLock;

use softefa_fabric::gpus::shim::{SYMBOL, Shim};

use crate::status::{Error, Result};

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn announce() {
        let _ = get().map(|shim| shim.loaded());
    }
    announce
};

/// Without the shim there is no node, and so no GPU.
pub fn get() -> Result<&'static dyn Shim> {
    static SHIM: OnceLock<Option<&dyn Shim>> = OnceLock::new();
    // SAFETY: the name ends in NUL, and the shim exports this type under it.
    let find =
        || unsafe { libc::dlsym(libc::RTLD_DEFAULT, SYMBOL.as_ptr()).cast::<&dyn Shim>().as_ref().copied() };
    SHIM.get_or_init(find).ok_or(Error::NoDevice)
}
