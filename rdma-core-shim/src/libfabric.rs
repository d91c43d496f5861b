//! Steps the engine around libfabric's public operations.
//!
//! From 2.3, libfabric's efa provider writes the rings itself and calls nothing in libibverbs. So
//! the opening of a fabric is hooked, and each object below an efa fabric gets copies of its tables of
//! operations, with hooks in them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::Mutex;

use softefa_os::sync::locked;
use softefa_os::tsan;
use softefa_verbs::process::{self, progress};
use softefa_verbs::{EngineId, calls};

use crate::abi::libfabric::{
    FI_CLASS_CNTR, FI_CLASS_CQ, FI_ENABLE, FiOps, FiOpsCntr, FiOpsCq, FiOpsDomain, FiOpsFabric, FiOpsMsg,
    FiOpsRma, Fid, FidCntr, FidCq, FidDomain, FidEp, FidFabric, version,
};
use crate::ffi::ffi_guard;
use crate::loaded_libfabric;
use crate::trampoline::{Call, Hook, as_int, wrap};

const FIRST_WITH_DIRECT_PATH: u32 = version(2, 3);

/// Each hook comes with the offset of its function in a table of operations.
type Hooks = &'static [(usize, Hook)];

/// A table of operations to wrap.
struct Table {
    /// The object points to the table from this offset.
    pointer: usize,
    hooks: Hooks,
}

const FABRIC: Table = Table {
    pointer: offset_of!(FidFabric, ops),
    hooks: &[
        (offset_of!(FiOpsFabric, domain), open_domain),
        (offset_of!(FiOpsFabric, domain2), open_domain),
        (offset_of!(FiOpsFabric, trywait), wait),
    ],
};
const DOMAIN: Table = Table {
    pointer: offset_of!(FidDomain, ops),
    hooks: &[
        (offset_of!(FiOpsDomain, endpoint), open_endpoint),
        (offset_of!(FiOpsDomain, endpoint2), open_endpoint),
    ],
};
const NEW_ENDPOINT: Table = Table {
    pointer: offset_of!(FidEp, fid.ops),
    hooks: &[(offset_of!(FiOps, bind), bind), (offset_of!(FiOps, control), control)],
};
const ENABLED_ENDPOINT: [Table; 3] = [
    Table { pointer: offset_of!(FidEp, msg), hooks: SENDS },
    Table { pointer: offset_of!(FidEp, tagged), hooks: SENDS },
    Table { pointer: offset_of!(FidEp, rma), hooks: READS_AND_WRITES },
];
const SENDS: Hooks = &[
    (offset_of!(FiOpsMsg, send), post),
    (offset_of!(FiOpsMsg, sendv), post),
    (offset_of!(FiOpsMsg, sendmsg), post),
    (offset_of!(FiOpsMsg, inject), post),
    (offset_of!(FiOpsMsg, senddata), post),
    (offset_of!(FiOpsMsg, injectdata), post),
];
const READS_AND_WRITES: Hooks = &[
    (offset_of!(FiOpsRma, read), post),
    (offset_of!(FiOpsRma, readv), post),
    (offset_of!(FiOpsRma, readmsg), post),
    (offset_of!(FiOpsRma, write), post),
    (offset_of!(FiOpsRma, writev), post),
    (offset_of!(FiOpsRma, writemsg), post),
    (offset_of!(FiOpsRma, inject), post),
    (offset_of!(FiOpsRma, writedata), post),
    (offset_of!(FiOpsRma, injectdata), post),
];
const CQ: Table = Table {
    pointer: offset_of!(FidCq, ops),
    hooks: &[
        (offset_of!(FiOpsCq, read), poll),
        (offset_of!(FiOpsCq, readfrom), poll),
        (offset_of!(FiOpsCq, sread), wait),
        (offset_of!(FiOpsCq, sreadfrom), wait),
    ],
};
const COUNTER: Table = Table {
    pointer: offset_of!(FidCntr, ops),
    hooks: &[(offset_of!(FiOpsCntr, read), poll), (offset_of!(FiOpsCntr, wait), wait)],
};

/// This maps each of libfabric's tables, which are static and so few, to our copy for an engine. A copy maps
/// to itself.
static COPIES: Mutex<BTreeMap<(usize, EngineId), usize>> = Mutex::new(BTreeMap::new());
/// This maps each endpoint that is not yet enabled to the objects that are bound to it.
static BOUND: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// This is the engine of the QP that this thread modified last.
    static LATEST_ENGINE: Cell<Option<EngineId>> = const { Cell::new(None) };
}

/// Enabling an endpoint modifies its QP, and so shows which engine the endpoint uses.
pub fn note_engine(engine: EngineId) {
    LATEST_ENGINE.set(Some(engine));
}

/// Points `object` to a copy of one of its tables, with our hooks in it.
///
/// # Safety
///
/// `object` is a live libfabric object of the class that `table` describes.
unsafe fn wrap_table(object: usize, table: &Table, engine: EngineId) {
    let mut copies = locked(&COPIES);
    let pointer = (object + table.pointer) as *mut *const usize;
    // SAFETY: an object of this class has the pointer there.
    let original = unsafe { pointer.read() };
    // SAFETY: every table starts with its size in bytes.
    let Some(&size) = (unsafe { original.as_ref() }) else { return };
    let copy = *copies.entry((original as usize, engine)).or_insert_with(|| {
        // SAFETY: the table is that long.
        let words = unsafe { std::slice::from_raw_parts(original, size / size_of::<usize>()) };
        words.to_vec().leak().as_mut_ptr() as usize
    });
    copies.extend(EngineId::all().map(|engine| ((copy, engine), copy)));
    for &(offset, hook) in table.hooks {
        if offset + size_of::<usize>() <= size {
            // SAFETY: the slot is within the copy, and the hook is for its function.
            unsafe { wrap((copy + offset) as *mut usize, hook, engine) };
        }
    }
    // SAFETY: the copy is never freed, and does all that the original does.
    unsafe { pointer.write(copy as *const usize) };
}

unsafe fn open_domain(call: Call) -> isize {
    let [_fabric, _info, domain, ..] = *call.arguments;
    let result = call.proceed();
    if as_int(result) == 0 {
        // SAFETY: the call has stored a new domain there.
        unsafe { wrap_table(*(domain as *const usize), &DOMAIN, EngineId::FIRST) };
    }
    result
}

unsafe fn open_endpoint(call: Call) -> isize {
    let [_domain, _info, endpoint, ..] = *call.arguments;
    let result = call.proceed();
    if as_int(result) == 0 {
        // SAFETY: the call has stored a new endpoint there.
        let endpoint = unsafe { *(endpoint as *const usize) };
        // SAFETY: the program cannot have closed it yet.
        unsafe { wrap_table(endpoint, &NEW_ENDPOINT, EngineId::FIRST) };
        // An earlier endpoint at this address may have been closed before it was enabled.
        locked(&BOUND).remove(&endpoint);
    }
    result
}

fn bind(call: Call) -> isize {
    let [endpoint, object, ..] = *call.arguments;
    let result = call.proceed();
    if as_int(result) == 0 {
        locked(&BOUND).entry(endpoint).or_default().push(object);
    }
    result
}

/// Enabling may replace the tables of an endpoint and of its CQs, so they are wrapped only then.
unsafe fn control(call: Call) -> isize {
    let [endpoint, command, ..] = *call.arguments;
    LATEST_ENGINE.set(None);
    let result = call.proceed();
    let Some(engine) = LATEST_ENGINE.get().filter(|_| as_int(command) == FI_ENABLE && as_int(result) == 0)
    else {
        return result;
    };
    ffi_guard(|| progress::expect_hooks(engine));
    for table in &ENABLED_ENDPOINT {
        // SAFETY: the program has just enabled this endpoint.
        unsafe { wrap_table(endpoint, table, engine) };
    }
    let bound = locked(&BOUND).remove(&endpoint).unwrap_or_default();
    for object in bound {
        // SAFETY: an object cannot be closed while an endpoint is bound to it.
        let table = match unsafe { (*(object as *const Fid)).fclass } {
            FI_CLASS_CQ => &CQ,
            FI_CLASS_CNTR => &COUNTER,
            _ => continue,
        };
        // SAFETY: the object is live, and of that class.
        unsafe { wrap_table(object, table, engine) };
    }
    result
}

fn post(call: Call) -> isize {
    tsan::before_post();
    let result = call.proceed();
    ffi_guard(|| progress::after_post(call.engine()));
    result
}

/// Steps afterwards too, because libfabric posts from inside a read as its protocols advance.
fn poll(call: Call) -> isize {
    ffi_guard(|| progress::before_poll(call.engine(), None));
    let result = call.proceed();
    calls::polled_libfabric();
    if result > 0 {
        tsan::after_completion();
    }
    ffi_guard(|| progress::after_poll(call.engine()));
    result
}

fn wait(call: Call) -> isize {
    ffi_guard(progress::before_wait);
    let result = calls::while_waiting(|| call.proceed());
    if as_int(result) >= 0 {
        tsan::after_completion();
    }
    result
}

/// Hooks the efa provider of each copy of libfabric, however the program reaches that copy. libfabric opens a
/// card when it first lists providers, which is before any fabric is opened.
pub fn hook_providers() {
    for library in loaded_libfabric::all(process::innermost_caller()) {
        // SAFETY: a program does not unload libfabric while it opens a card.
        let Some(provider) = (unsafe { library.efa_provider() }) else { continue };
        // SAFETY: the provider is a variable of the library.
        let has_direct_path = unsafe { (*provider).fi_version } >= FIRST_WITH_DIRECT_PATH;
        let hook: Hook = if has_direct_path { open_fabric } else { open_old_fabric };
        // SAFETY: as above, and both hooks are for this function.
        unsafe { wrap(&raw mut (*provider).fabric, hook, EngineId::FIRST) };
    }
}

/// Without the direct data path, the hooks of libibverbs see every call.
fn open_old_fabric(call: Call) -> isize {
    calls::found_libfabric();
    call.proceed()
}

unsafe fn open_fabric(call: Call) -> isize {
    let [_attributes, fabric, ..] = *call.arguments;
    // The direct path posts receives, and its protocols' own buffers, without passing a hook.
    tsan::hide_dma();
    let result = open_old_fabric(call);
    if as_int(result) == 0 {
        // SAFETY: the call has stored a new fabric there.
        unsafe { wrap_table(*(fabric as *const usize), &FABRIC, EngineId::FIRST) };
    }
    result
}
