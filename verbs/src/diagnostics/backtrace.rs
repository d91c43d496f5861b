//! Where in the program a call came from. Only addresses are taken; the command finds their names.
#![allow(unsafe_code, reason = "asks the unwinder and the loader")]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use az::Az;
use softefa_fabric::telemetry::{CallKind, CallSite, Frame};

const MAX_DEPTH: usize = 32;
/// A call site has at most this many frames.
const FRAMES_SHOWN: usize = 3;

/// The frames of these libraries say nothing of who is responsible.
const SYSTEM_LIBRARIES: [&str; 5] = ["libibverbs", "libefa", "libc.so", "libpthread", "ld-linux"];
/// These libraries probe for features, and cope with some errors.
const STOCK_LIBRARIES: [&str; 7] =
    ["libfabric", "libuc", "libmpi", "libopen-pal", "mca_", "libnccl", "librdmacm"];

// These are from the compiler's `unwind.h`. The walk stops when `visit` returns anything but zero.
unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, &mut RawBacktrace) -> c_int,
        trace: &mut RawBacktrace,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Holds a backtrace without the heap, so that a signal handler can take one.
#[repr(C)]
pub(crate) struct RawBacktrace {
    calls: [usize; MAX_DEPTH],
    depth: usize,
}

impl RawBacktrace {
    pub fn here() -> Self {
        extern "C" fn visit(frame: *mut c_void, trace: &mut RawBacktrace) -> c_int {
            // SAFETY: the unwinder has just given us this frame.
            trace.calls[trace.depth] = unsafe { _Unwind_GetIP(frame) }.wrapping_sub(1);
            trace.depth += 1;
            (trace.depth == MAX_DEPTH).into()
        }
        let mut trace = Self { calls: [0; MAX_DEPTH], depth: 0 };
        // SAFETY: `visit` takes the trace that it is given here.
        unsafe { _Unwind_Backtrace(visit, &mut trace) };
        trace
    }
}

/// Holds an address within each call, the innermost first.
#[derive(Clone)]
pub(crate) struct Backtrace(Box<[usize]>);

impl From<RawBacktrace> for Backtrace {
    fn from(raw: RawBacktrace) -> Self {
        Self(raw.calls[..raw.depth].into())
    }
}

impl Backtrace {
    pub fn here() -> Self {
        RawBacktrace::here().into()
    }

    fn callers(&self) -> impl Iterator<Item = (Module, usize)> {
        let own = Module::containing(Self::here as *const () as usize).map(|module| module.base);
        let located = self.0.iter().filter_map(|&call| Some((Module::containing(call)?, call)));
        located.filter(move |(module, _)| Some(module.base) != own && !module.is_among(&SYSTEM_LIBRARIES))
    }

    pub fn is_from_stock_library(&self) -> bool {
        self.callers().next().is_some_and(|(module, _)| module.is_among(&STOCK_LIBRARIES))
    }

    /// Returns the innermost caller, even if a stock library, and then the program's own frames.
    pub fn site(&self, call_kind: CallKind) -> CallSite {
        let chosen = self
            .callers()
            .enumerate()
            .filter(|(depth, (module, _))| *depth == 0 || !module.is_among(&STOCK_LIBRARIES));
        let frame = |(_, (Module { path, base }, call)): (_, (_, usize))| {
            let path =
                if path.as_os_str().is_empty() { std::env::current_exe().unwrap_or(path) } else { path };
            let inode = rustix::fs::stat(&path).map_or(0, |file| file.st_ino);
            Frame { module: path.to_string_lossy().into(), inode, address: (call - base) as u64 }
        };
        CallSite { call_kind, frames: chosen.take(FRAMES_SHOWN).map(frame).collect() }
    }
}

struct Module {
    /// The path is empty for the program itself.
    path: PathBuf,
    base: usize,
}

impl Module {
    /// Avoids `dladdr`, whose lock is held while a constructor runs, because that may be calling a verb.
    fn containing(address: usize) -> Option<Self> {
        struct Search {
            address: usize,
            found: Option<Module>,
        }
        unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid entry.
            let info = unsafe { &*info };
            // SAFETY: the entry points to that many program headers.
            let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            // SAFETY: it is the `Search` below.
            let search = unsafe { &mut *search.cast::<Search>() };
            let within = (search.address as u64).wrapping_sub(info.dlpi_addr);
            if headers
                .iter()
                .any(|it| it.p_type == libc::PT_LOAD && within.wrapping_sub(it.p_vaddr) < it.p_memsz)
            {
                // SAFETY: the entry's name is a C string.
                let path = OsStr::from_bytes(unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes()).into();
                search.found = Some(Module { path, base: info.dlpi_addr.az() });
            }
            search.found.is_some().into()
        }
        let mut search = Search { address, found: None };
        // SAFETY: `visit` takes the `Search` that it is given here.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.found
    }

    fn is_among(&self, names: &[&str]) -> bool {
        self.path
            .file_name()
            .is_some_and(|own| names.iter().any(|name| own.as_bytes().starts_with(name.as_bytes())))
    }
}
