//! Where in the program a call came from. Only addresses are taken; the command finds their names.
#![allow(unsafe_code, reason = "asks the unwinder")]

use std::cell::OnceCell;
use std::ffi::{OsStr, c_int, c_void};
use std::hash::{Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use softefa_fabric::telemetry::{CallKind, CallSite, Frame, SourceFrame, fingerprint};
use softefa_os::loader::with_module;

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
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_interrupted: &mut c_int) -> usize;
}

/// Holds a backtrace without the heap, so that a signal handler can take one.
#[repr(C)]
pub(crate) struct RawBacktrace {
    calls: [usize; MAX_DEPTH],
    depth: usize,
}

impl RawBacktrace {
    /// The unwinder sets itself up on first use, which must not happen in a signal handler.
    pub fn prepare_for_signals() {
        Self::here();
    }

    pub fn calls(&self) -> &[usize] {
        &self.calls[..self.depth]
    }

    pub fn here() -> Self {
        extern "C" fn visit(frame: *mut c_void, trace: &mut RawBacktrace) -> c_int {
            let mut is_interrupted = 0;
            // SAFETY: the unwinder has just given us this frame.
            let next = unsafe { _Unwind_GetIPInfo(frame, &mut is_interrupted) };
            // A frame that a signal has interrupted is at its instruction, and any other is past its call.
            trace.calls[trace.depth] = next.wrapping_sub((is_interrupted == 0).into());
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
    source_frames: Vec<SourceFrame>,
    fingerprint: OnceCell<u64>,
}

impl Hash for Backtrace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.calls, &self.source_frames).hash(state);
    }
}

impl From<RawBacktrace> for Backtrace {
    fn from(raw: RawBacktrace) -> Self {
        Self { calls: raw.calls().into(), source_frames: Vec::new(), fingerprint: OnceCell::new() }
    }
}

impl Backtrace {
    pub fn here() -> Self {
        Self { source_frames: python::frames(FRAMES_SHOWN), ..RawBacktrace::here().into() }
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
        let is_python = !self.source_frames.is_empty();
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
            if calls.len() + self.source_frames.len() > 1 {
                calls.retain(|(module, _)| !module.is_among(&STOCK_LIBRARIES));
            }
            let calls: Vec<_> =
                calls.iter().map(|(module, address)| (module.path.file_name(), address)).collect();
            fingerprint((calls, &self.source_frames))
        })
    }

    /// Unlike [`Backtrace::fingerprint`], this tells apart all the ways that lead to one call.
    pub fn fingerprint_of_whole_stack(&self) -> u64 {
        let call = |(module, call): (Module, usize)| (module.path, call - module.base);
        fingerprint((self.callers().map(call).collect::<Vec<_>>(), &self.source_frames))
    }

    pub fn site(&self, call_kind: CallKind) -> CallSite {
        let frame = |(module, address): (Module, u64)| {
            let path =
                if module.is_program() { std::env::current_exe().unwrap_or_default() } else { module.path };
            let inode = rustix::fs::stat(&path).map_or(0, |file| file.st_ino);
            Frame { module: path.to_string_lossy().into(), inode, address }
        };
        let frames = self.chosen_calls().into_iter().map(frame).collect();
        CallSite { call_kind, frames, source_frames: self.source_frames.clone() }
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
    fn containing(address: usize) -> Option<Self> {
        with_module(address, |name, base| Self { path: OsStr::from_bytes(name.to_bytes()).into(), base })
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
