//! Loads libibverbs and libefa, and owns the objects that they make.
#![allow(unsafe_code, reason = "calls into libraries that are loaded by name")]

use std::ffi::{CStr, c_int};
use std::io;
use std::rc::Rc;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use nix::errno::Errno;

use super::abi::*;

/// A library is too old to have this function.
#[derive(Debug, thiserror::Error)]
#[error("this rdma-core has no {0}")]
pub struct Absent(&'static str);

/// A call has failed with this errno.
#[derive(Debug, thiserror::Error)]
#[error("{0} failed with {1:?}")]
pub struct Refused(pub &'static str, pub Errno);

fn library_of(function: &str) -> Result<&'static Library> {
    static LIBRARIES: [OnceLock<Result<Library, libloading::Error>>; 2] = [const { OnceLock::new() }; _];
    let index = usize::from(function.starts_with("efadv_"));
    let name = ["libibverbs.so.1", "libefa.so.1"][index];
    // SAFETY: loading runs the library's constructors, as in any program that uses it.
    let library = LIBRARIES[index].get_or_init(|| unsafe { Library::new(name) });
    library.as_ref().map_err(|error| anyhow!("cannot load {name}; install rdma-core: {error}"))
}

/// # Safety
///
/// `F` is the type of the function.
unsafe fn find<F: Copy>(name: &'static str) -> Result<F> {
    // SAFETY: the caller promises the type.
    Ok(*unsafe { library_of(name)?.get::<F>(name.as_bytes()) }.or(Err(Absent(name)))?)
}

macro_rules! functions {
    ($($check:ident: fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        /// # Safety
        ///
        /// Each pointer is an object of the kind that the function takes.
        pub(super) unsafe fn $name($($argument: $type),*) -> Result<$result> {
            // SAFETY: the signature is that of the library's stable ABI.
            let result = unsafe {
                find::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name))?($($argument),*)
            };
            $check(stringify!($name), result)
        }
    )*};
}

fn last_errno() -> Errno {
    Errno::from_raw(io::Error::last_os_error().raw_os_error().unwrap_or(0))
}

fn object(function: &'static str, pointer: Pointer) -> Result<Pointer> {
    if pointer == 0 { Err(Refused(function, last_errno()).into()) } else { Ok(pointer) }
}

pub(super) fn status(function: &'static str, errno: c_int) -> Result<c_int> {
    if errno == 0 { Ok(0) } else { Err(Refused(function, Errno::from_raw(errno.abs())).into()) }
}

fn value<T>(_: &'static str, value: T) -> Result<T> {
    Ok(value)
}

functions! {
    object: fn ibv_get_device_list(count: &mut c_int) -> Pointer;
    object: fn ibv_open_device(device: Pointer) -> Pointer;
    status: fn ibv_query_device(context: Pointer, attributes: &mut ibv_device_attr) -> c_int;
    status: fn ibv_query_port(context: Pointer, port: u8, attributes: &mut ibv_port_attr) -> c_int;
    status: fn ibv_query_gid(context: Pointer, port: u8, index: c_int, gid: &mut [u64; 2]) -> c_int;
    object: fn ibv_alloc_pd(context: Pointer) -> Pointer;
    object: fn ibv_reg_mr(pd: Pointer, address: Pointer, length: usize, access: u32) -> Pointer;
    object: fn ibv_create_ah(pd: Pointer, attributes: &ibv_ah_attr) -> Pointer;
    object: fn ibv_create_comp_channel(context: Pointer) -> Pointer;
    status: fn ibv_get_cq_event(channel: Pointer, cq: &mut Pointer, cq_context: &mut Pointer) -> c_int;
    value: fn ibv_ack_cq_events(cq: Pointer, count: u32) -> ();
    status: fn ibv_modify_qp(qp: Pointer, attributes: &ibv_qp_attr, mask: c_int) -> c_int;
    status: fn ibv_query_qp(
        qp: Pointer, attributes: &mut ibv_qp_attr, mask: c_int, init: &mut ibv_qp_init_attr_ex
    ) -> c_int;
    value: fn ibv_query_qp_data_in_order(qp: Pointer, operation: u32, flags: u32) -> c_int;
    status: fn _ibv_query_comp_cntr_caps(
        context: Pointer, caps: &mut ibv_comp_cntr_caps, size: usize
    ) -> c_int;
    object: fn ibv_create_comp_cntr(context: Pointer, attributes: &ibv_comp_cntr_init_attr) -> Pointer;
    status: fn ibv_qp_attach_comp_cntr(
        qp: Pointer, counter: Pointer, attributes: &ibv_qp_attach_comp_cntr_attr
    ) -> c_int;
    status: fn ibv_read_comp_cntr(counter: Pointer, value: &mut u64) -> c_int;
    status: fn efadv_query_device(context: Pointer, attributes: &mut efadv_device_attr, size: u32) -> c_int;
    status: fn efadv_query_ah(ah: Pointer, attributes: &mut efadv_ah_attr, size: u32) -> c_int;
    object: fn efadv_create_cq(
        context: Pointer, init: &ibv_cq_init_attr_ex, efa: &efadv_cq_init_attr, size: u32
    ) -> Pointer;
    status: fn efadv_query_cq(cq: Pointer, attributes: &mut efadv_cq_attr, size: u32) -> c_int;
    object: fn efadv_create_qp_ex(
        context: Pointer, init: &mut ibv_qp_init_attr_ex, efa: &efadv_qp_init_attr, size: u32
    ) -> Pointer;
    status: fn efadv_query_qp_wqs(
        qp: Pointer, send: &mut efadv_wq_attr, receive: &mut efadv_wq_attr, size: u32
    ) -> c_int;
}

/// Does what the inline function of this name does.
///
/// # Safety
///
/// The pointers are objects of their kinds, and the context is libefa's.
pub(super) unsafe fn ibv_create_qp_ex(context: Pointer, init: &mut ibv_qp_init_attr_ex) -> Result<Pointer> {
    type Create = unsafe extern "C" fn(Pointer, &mut ibv_qp_init_attr_ex) -> Pointer;
    // SAFETY: such a context is the end of a `struct verbs_context`, in which libefa sets this function.
    object("ibv_create_qp_ex", unsafe {
        (*((context - CREATE_QP_EX_BEFORE_CONTEXT) as *const Create))(context, init)
    })
}

/// Returns each device with its directory in sysfs. The list is never freed, so the devices stay valid.
pub(super) fn devices() -> Result<Vec<(Pointer, String)>> {
    let mut count = 0;
    // SAFETY: it takes no object.
    let list =
        unsafe { ibv_get_device_list(&mut count) }.context("this machine has no RDMA driver loaded")?;
    // SAFETY: the list has that many devices, and the path of each ends in NUL.
    unsafe {
        let devices = std::slice::from_raw_parts(list as *const &ibv_device, count.try_into()?).iter();
        let path = |device: &ibv_device| CStr::from_ptr(device.ibdev_path.as_ptr()).to_string_lossy().into();
        Ok(devices.map(|&device| (std::ptr::from_ref(device) as Pointer, path(device))).collect())
    }
}

/// An object of libibverbs. It is destroyed before the objects that it was made from.
pub(super) struct Object {
    pub pointer: Pointer,
    destructor: &'static str,
    _parents: Vec<Rc<Object>>,
}

impl Object {
    /// # Safety
    ///
    /// `destructor` names the function that destroys `pointer`, and nothing else will call it.
    pub unsafe fn own(pointer: Pointer, destructor: &'static str, parents: &[&Rc<Object>]) -> Rc<Self> {
        Rc::new(Self { pointer, destructor, _parents: parents.iter().copied().cloned().collect() })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: every destructor takes its object alone. If it fails, the end of the process does its work.
        let _ = unsafe {
            find::<unsafe extern "C" fn(Pointer) -> c_int>(self.destructor).map(|it| it(self.pointer))
        };
    }
}
