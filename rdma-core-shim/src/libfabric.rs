//! Steps the engine around libfabric's public operations.
//!
//! From 2.3, libfabric's efa provider writes the rings itself and calls nothing in libibverbs. So
//! `fi_fabric` is interposed, and each object below an efa fabric gets copies of its tables of
//! operations, with hooks in them. Every table starts with its size in bytes.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::Mutex;

use softefa_os::sync::locked;
use softefa_verbs::node::Node;
use softefa_verbs::process::progress;

use crate::interpose::{bytes, ffi_guard};
use crate::trampoline::{Call, Hook, wrap};

/// A table of an object, by its word in the object, and the hooks by their word in the table.
type Table = (usize, &'static [(usize, Hook)]);

/// `domain`, `trywait` and `domain2`.
const FABRIC: &[Table] = &[(3, &[(1, open_domain), (5, wait), (6, open_domain)])];
/// `endpoint` and `endpoint2`.
const DOMAIN: &[Table] = &[(3, &[(3, open_endpoint), (11, open_endpoint)])];
/// `bind` and `control`.
const NEW_ENDPOINT: &[Table] = &[(2, &[(2, bind), (3, control)])];
const SENDS: &[(usize, Hook)] = &[(4, post), (5, post), (6, post), (7, post), (8, post), (9, post)];
const READS: &[(usize, Hook)] = &[(1, post), (2, post), (3, post)];
/// The tables for messages, RMA and tagged messages have their sends and writes in the same places.
const ENABLED_ENDPOINT: &[Table] = &[(5, SENDS), (6, SENDS), (6, READS), (7, SENDS)];
/// `read`, `readfrom`, `sread` and `sreadfrom`.
const CQ: &[Table] = &[(3, &[(1, poll), (2, poll), (4, wait), (5, wait)])];
/// `read` and `wait`.
const COUNTER: &[Table] = &[(3, &[(1, poll), (5, wait)])];

const CLASS_CQ: usize = 14;
const CLASS_COUNTER: usize = 15;
const ENABLE: c_int = 6;
const FIRST_WITH_DIRECT_PATH: u32 = 2 << 16 | 3;

/// Our copy of each of libfabric's tables, which are static and so few. A copy stands for itself.
static COPIES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
/// The objects bound to each endpoint that is not yet enabled.
static BOUND: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

/// # Safety
///
/// `object` is a live libfabric object of the class that `tables` describes.
unsafe fn wrap_object(object: usize, tables: &[Table]) {
    let mut copies = locked(&COPIES);
    for &(word, hooks) in tables {
        // SAFETY: as the caller promises. A table has as many bytes as its first word says.
        unsafe {
            let table = (object as *mut *mut usize).add(word);
            let Some(words) = (*table).as_ref().map(|size| size / size_of::<usize>()) else { continue };
            let copy = *copies.entry(*table as usize).or_insert_with(|| {
                std::slice::from_raw_parts(*table, words).to_vec().leak().as_mut_ptr() as usize
            });
            copies.insert(copy, copy);
            for &(entry, hook) in hooks.iter().filter(|(entry, _)| *entry < words) {
                wrap((copy as *mut usize).add(entry), hook);
            }
            *table = copy as *mut usize;
        }
    }
}

/// Proceeds with a call whose third argument receives a new object, and wraps that.
unsafe fn open(call: Call, tables: &[Table]) -> (isize, Option<usize>) {
    let result = call.proceed();
    // SAFETY: on success the argument points to the new object.
    let object = (result as c_int == 0).then(|| unsafe {
        let object = *(call.arguments[2] as *const usize);
        wrap_object(object, tables);
        object
    });
    (result, object)
}

unsafe fn open_domain(call: Call) -> isize {
    // SAFETY: the call makes a domain.
    unsafe { open(call, DOMAIN) }.0
}

unsafe fn open_endpoint(call: Call) -> isize {
    // SAFETY: the call makes an endpoint.
    let (result, endpoint) = unsafe { open(call, NEW_ENDPOINT) };
    // An earlier one at this address may have been closed before it was enabled.
    endpoint.map(|endpoint| locked(&BOUND).remove(&endpoint));
    result
}

fn bind(call: Call) -> isize {
    let result = call.proceed();
    if result as c_int == 0 {
        locked(&BOUND).entry(call.arguments[0]).or_default().push(call.arguments[1]);
    }
    result
}

/// Enabling may replace the tables of an endpoint and of its CQs, so they are wrapped only then.
unsafe fn control(call: Call) -> isize {
    let ([endpoint, command, ..], result) = (*call.arguments, call.proceed());
    if command as c_int == ENABLE && result as c_int == 0 {
        let bound = locked(&BOUND).remove(&endpoint).unwrap_or_default();
        // SAFETY: an object cannot be closed while an endpoint is bound to it, and starts with its class.
        unsafe {
            wrap_object(endpoint, ENABLED_ENDPOINT);
            for object in bound {
                match *(object as *const usize) {
                    CLASS_CQ => wrap_object(object, CQ),
                    CLASS_COUNTER => wrap_object(object, COUNTER),
                    _ => {}
                }
            }
        }
    }
    result
}

fn post(call: Call) -> isize {
    let result = call.proceed();
    ffi_guard(progress::after_post);
    result
}

/// libfabric posts from inside a read, as its protocols advance.
fn poll(call: Call) -> isize {
    ffi_guard(|| progress::before_poll(None));
    let result = call.proceed();
    ffi_guard(progress::after_poll);
    result
}

fn wait(call: Call) -> isize {
    ffi_guard(progress::before_wait);
    call.proceed()
}

#[repr(C)]
struct FabricAttributes {
    fabric: *mut c_void,
    name: *const c_char,
    provider: *const c_char,
}

type Open = unsafe extern "C-unwind" fn(*const FabricAttributes, *mut usize, *mut c_void) -> c_int;
type Version = unsafe extern "C" fn() -> u32;

/// `RTLD_NEXT` misses a library that was loaded privately, as Python and Open MPI load theirs.
fn find_libfabric() -> Option<(Open, Version)> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and `paths` is the vector below.
        let (path, paths) = unsafe { (bytes((*info).dlpi_name), &mut *paths.cast::<Vec<CString>>()) };
        if path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b"libfabric")) {
            paths.extend(CString::new(path));
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the names end in NUL, and libfabric's two functions have these signatures.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast());
        let loaded =
            paths.iter().map(|path| libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        loaded.filter(|library| !library.is_null()).chain([libc::RTLD_NEXT]).find_map(|library| {
            let open = transmute::<*mut c_void, Option<Open>>(libc::dlsym(library, c"fi_fabric".as_ptr()));
            open.zip(transmute::<*mut c_void, Option<Version>>(libc::dlsym(library, c"fi_version".as_ptr())))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fi_fabric(
    attributes: *const FabricAttributes,
    fabric: *mut usize,
    context: *mut c_void,
) -> c_int {
    let Some((open, version)) = ffi_guard(find_libfabric).flatten() else { return -libc::ENOSYS };
    // SAFETY: the program keeps the contract of `fi_fabric`, which on success has made a fabric.
    unsafe {
        let result = open(attributes, fabric, context);
        // The shm and rxm providers compare their tables with their own, so only efa is wrapped.
        if result == 0
            && bytes((*attributes).provider).eq_ignore_ascii_case(b"efa")
            && version() >= FIRST_WITH_DIRECT_PATH
            && Node::current().is_some_and(Node::callers_make_progress)
        {
            wrap_object(*fabric, FABRIC);
        }
        result
    }
}
