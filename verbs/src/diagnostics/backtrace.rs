//! Where in the program a call came from. Only addresses are taken; the command finds their names.
#![allow(unsafe_code, reason = "asks the unwinder and the loader")]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use softefa_fabric::telemetry::{CallKind, CallSite, Frame};

const DEPTH: usize = 32;
/// Of the program's own.
const FRAMES_SHOWN: usize = 3;

/// Their frames say nothing of who is responsible.
const PLUMBING: [&str; 5] = ["libibverbs", "libefa", "libc.so", "libpthread", "ld-linux"];
/// They probe for features, and cope with some errors.
const STOCK: [&str; 7] = ["libfabric", "libuc", "libmpi", "libopen-pal", "mca_", "libnccl", "librdmacm"];

#[allow(improper_ctypes, reason = "the unwinder only passes the vector on")]
unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, &mut Vec<usize>) -> c_int,
        calls: &mut Vec<usize>,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// An address within each call, the innermost first.
#[derive(Clone)]
pub(crate) struct Backtrace(Box<[usize]>);

impl Backtrace {
    pub fn here() -> Self {
        extern "C" fn visit(frame: *mut c_void, calls: &mut Vec<usize>) -> c_int {
            // SAFETY: the unwinder has just given us this frame.
            calls.push(unsafe { _Unwind_GetIP(frame) }.wrapping_sub(1));
            (calls.len() == DEPTH).into()
        }
        let mut calls = Vec::with_capacity(DEPTH);
        // SAFETY: `visit` takes the vector that it is given here.
        unsafe { _Unwind_Backtrace(visit, &mut calls) };
        Self(calls.into())
    }

    fn callers(&self) -> impl Iterator<Item = (Module, usize)> {
        let own = Module::with(Self::here as *const () as usize).map(|module| module.base);
        let located = self.0.iter().filter_map(|&call| Some((Module::with(call)?, call)));
        located.filter(move |(module, _)| Some(module.base) != own && !module.is_among(&PLUMBING))
    }

    pub fn is_from_stock_library(&self) -> bool {
        self.callers().next().is_some_and(|(module, _)| module.is_among(&STOCK))
    }

    /// The call in any library, and then the program's.
    pub fn site(&self, call_kind: CallKind) -> CallSite {
        let chosen =
            self.callers().enumerate().filter(|(depth, (module, _))| *depth == 0 || !module.is_among(&STOCK));
        let frame = |(_, (Module { path, base }, call)): (_, (_, usize))| {
            let path =
                if path.as_os_str().is_empty() { std::env::current_exe().unwrap_or(path) } else { path };
            let inode = rustix::fs::stat(&path).map_or(0, |file| file.st_ino);
            Frame { module: path.to_string_lossy().into(), inode, address: (call - base) as u64 }
        };
        CallSite { call_kind, frames: chosen.take(FRAMES_SHOWN).map(frame).collect() }
    }
}

pub(crate) fn is_within_libfabric() -> bool {
    Backtrace::here().callers().any(|(module, _)| module.is_among(&["libfabric"]))
}

struct Module {
    /// Empty for the program itself.
    path: PathBuf,
    base: usize,
}

impl Module {
    /// Not by `dladdr`, whose lock is held while a constructor runs, and that may be calling a verb.
    fn with(address: usize) -> Option<Self> {
        type Search = (usize, Option<Module>);
        unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid entry, and `search` is the pair below.
            let (base, name, headers, (address, found)) = unsafe {
                let info = &*info;
                let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                (
                    info.dlpi_addr as usize,
                    CStr::from_ptr(info.dlpi_name),
                    headers,
                    &mut *search.cast::<Search>(),
                )
            };
            let within = address.wrapping_sub(base) as u64;
            if headers
                .iter()
                .any(|it| it.p_type == libc::PT_LOAD && within.wrapping_sub(it.p_vaddr) < it.p_memsz)
            {
                *found = Some(Module { path: OsStr::from_bytes(name.to_bytes()).into(), base });
            }
            found.is_some().into()
        }
        let mut search: Search = (address, None);
        // SAFETY: `visit` takes the pair that it is given here.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn is_among(&self, names: &[&str]) -> bool {
        self.path
            .file_name()
            .is_some_and(|own| names.iter().any(|name| own.as_bytes().starts_with(name.as_bytes())))
    }
}
