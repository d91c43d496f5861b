//! Where in the program a call came from. Only addresses are taken; the command finds their names.
#![allow(unsafe_code, reason = "asks the unwinder and the loader")]

use std::cell::OnceCell;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use az::Az;
use softefa_fabric::telemetry::{CallKind, CallSite, Frame, PythonFrame, fingerprint};

use super::python;

const MAX_DEPTH: usize = 32;
/// A call site has at most this many frames.
const FRAMES_SHOWN: usize = 3;

/// The frames of these libraries say nothing of who is responsible.
const SYSTEM_LIBRARIES: [&str; 8] =
    ["libibverbs", "libefa", "libcuda", "libtorch", "libc10", "libc.so", "libpthread", "ld-linux"];
/// These libraries probe for features, and cope with some errors.
const STOCK_LIBRARIES: [&str; 7] =
    ["libfabric", "libuc", "libmpi", "libopen-pal", "mca_", "libnccl", "librdmacm"];
/// Python's own frames say more than those of its interpreter, and of `ctypes` and `cffi`.
const INTERPRETER: [&str; 4] = ["libpython", "libffi", "_ctypes", "_cffi_backend"];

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

pub(crate) struct Backtrace {
    /// Holds an address within each call, the innermost first.
    calls: Box<[usize]>,
    python_frames: Vec<PythonFrame>,
    fingerprint: OnceCell<u64>,
}

impl From<RawBacktrace> for Backtrace {
    fn from(raw: RawBacktrace) -> Self {
        Self { calls: raw.calls[..raw.depth].into(), python_frames: Vec::new(), fingerprint: OnceCell::new() }
    }
}

impl Backtrace {
    pub fn here() -> Self {
        Self { python_frames: python::frames(FRAMES_SHOWN), ..RawBacktrace::here().into() }
    }

    fn callers(&self) -> impl Iterator<Item = (Module, usize)> {
        let own = Module::containing(Self::here as *const () as usize).map(|module| module.base);
        let located = self.calls.iter().filter_map(|&call| Some((Module::containing(call)?, call)));
        located.filter(move |(module, _)| Some(module.base) != own && !module.is_among(&SYSTEM_LIBRARIES))
    }

    pub fn is_from_stock_library(&self) -> bool {
        self.callers().next().is_some_and(|(module, _)| module.is_among(&STOCK_LIBRARIES))
    }

    /// Returns the innermost caller, even if a stock library, and then the program's own frames. Under
    /// Python they end with the first that is in an extension module, since the rest only lead there.
    fn chosen_calls(&self) -> Vec<(Module, u64)> {
        let is_python = !self.python_frames.is_empty();
        let mut chosen = Vec::new();
        for (depth, (module, call)) in self.callers().enumerate() {
            if is_python && (module.is_program() || module.is_among(&INTERPRETER)) {
                break;
            }
            let is_last = is_python && module.is_python_extension();
            if depth == 0 || !module.is_among(&STOCK_LIBRARIES) {
                let address = (call - module.base) as u64;
                chosen.push((module, address));
            }
            if is_last || chosen.len() == FRAMES_SHOWN {
                break;
            }
        }
        chosen
    }

    /// Returns a number that is the same for the same site in every process.
    pub fn fingerprint(&self) -> u64 {
        *self.fingerprint.get_or_init(|| {
            let mut calls = self.chosen_calls();
            // A library may try one call of the program's in several ways.
            if calls.len() + self.python_frames.len() > 1 {
                calls.retain(|(module, _)| !module.is_among(&STOCK_LIBRARIES));
            }
            let calls: Vec<_> =
                calls.iter().map(|(module, address)| (module.path.file_name(), address)).collect();
            fingerprint((calls, &self.python_frames))
        })
    }

    pub fn site(&self, call_kind: CallKind) -> CallSite {
        let frame = |(module, address): (Module, u64)| {
            let path =
                if module.is_program() { std::env::current_exe().unwrap_or_default() } else { module.path };
            let inode = rustix::fs::stat(&path).map_or(0, |file| file.st_ino);
            Frame { module: path.to_string_lossy().into(), inode, address }
        };
        let frames = self.chosen_calls().into_iter().map(frame).collect();
        CallSite { call_kind, frames, python_frames: self.python_frames.clone() }
    }

    /// Returns the site without the frame of a stock library, which may differ from one call to the next.
    pub fn site_in_program(&self) -> CallSite {
        let mut site = self.site(CallKind::Called);
        if self.is_from_stock_library() && !site.frames.is_empty() {
            site.frames.remove(0);
        }
        site
    }
}

/// Returns an address in the code that has called libibverbs.
pub fn innermost_caller() -> Option<usize> {
    Backtrace::from(RawBacktrace::here()).callers().next().map(|(_, call)| call)
}

pub(crate) fn is_within_libfabric() -> bool {
    Backtrace::from(RawBacktrace::here()).callers().any(|(module, _)| module.is_among(&["libfabric"]))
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

    fn is_program(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    fn is_python_extension(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        name.contains(".cpython-") || name.contains(".abi3.")
    }

    fn is_among(&self, names: &[&str]) -> bool {
        self.path
            .file_name()
            .is_some_and(|own| names.iter().any(|name| own.as_bytes().starts_with(name.as_bytes())))
    }
}
