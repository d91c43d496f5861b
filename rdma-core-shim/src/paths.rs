//! Leads the paths of RDMA devices into the node's own files.

use std::ffi::{CString, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, PathBuf};

use libc::{mode_t, size_t, ssize_t};
use rustix::fs::lstat as raw_lstat;
use softefa_verbs::discovery::hostname::NodeIdentity;
use softefa_verbs::discovery::paths::{Claim, may_be_counter};
use softefa_verbs::node::Node;

use crate::descriptors::kernels_name;
use crate::device::{self, Status, card_of, patch_stat};
use crate::interpose::{bytes, ffi_guard};

type Path = *const c_char;

struct Redirect {
    path: CString,
    /// Of the node's root, with which the path starts.
    root_length: usize,
    card: Option<usize>,
}

impl Redirect {
    fn of(path: &[u8]) -> Option<Self> {
        let is_ours = path.starts_with(b"/sys/") || path.starts_with(b"/dev/");
        if !is_ours || !path.windows(3).any(|it| it == b"/..") {
            return Self::of_plain(path);
        }
        let plain = ffi_guard(|| without_parents(path))??;
        Self::of_plain(&plain)
            .or_else(|| Some(Self { path: CString::new(plain).ok()?, root_length: 0, card: None }))
    }

    /// For a path without `..`.
    fn of_plain(path: &[u8]) -> Option<Self> {
        let under = |root: &std::path::Path, card| {
            let root = root.as_os_str().as_bytes();
            Some(Self { path: CString::new([root, path].concat()).ok()?, root_length: root.len(), card })
        };
        let exists = |redirect: &Self| raw_lstat(&redirect.path).is_ok();
        if NodeIdentity::has_own_version_of(path) {
            return ffi_guard(|| under(&NodeIdentity::current()?.root(), None).filter(exists))?;
        }
        let claim = Claim::on(path)?;
        ffi_guard(|| match claim {
            Claim::Shared => under(&Node::current()?.root, None).filter(exists),
            Claim::Ours => under(&Node::current()?.root, None),
            Claim::Device(card) => under(&Node::current()?.root, Some(card)),
        })?
    }
}

/// `..` leads to the parent of what the links before it resolve to, which may be across the border
/// between the node's files and the host's.
fn without_parents(path: &[u8]) -> Option<Vec<u8>> {
    let mut plain = PathBuf::new();
    for part in std::path::Path::new(OsStr::from_bytes(path)).components() {
        if part == Component::ParentDir {
            // This calls our own `realpath`.
            plain = plain.canonicalize().ok()?;
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    Some(plain.into_os_string().into_vec())
}

/// Calls `next` with the path that the program should reach.
unsafe fn redirected<T>(path: Path, next: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the program passed a C string.
    let redirect = Redirect::of(unsafe { bytes(path) });
    next(redirect.as_ref().map_or(path, |redirect| redirect.path.as_ptr()))
}

/// A counter's file is brought up to date whenever it is opened.
fn refresh_if_counter(path: &[u8]) {
    if may_be_counter(path) {
        ffi_guard(|| Node::current().map(Node::refresh_counters));
    }
}

unsafe fn open_with(path: Path, flags: c_int, next: impl FnOnce(Path) -> c_int) -> c_int {
    // SAFETY: the program passed a C string.
    let name = unsafe { bytes(path) };
    refresh_if_counter(name);
    match Redirect::of(name) {
        Some(Redirect { card: Some(card), .. }) if flags & (libc::O_PATH | libc::O_DIRECTORY) == 0 => {
            device::open(card, flags)
        }
        Some(redirect) => next(redirect.path.as_ptr()),
        None => next(path),
    }
}

/// An empty path stands for `directory` itself.
unsafe fn stat_with(
    directory: c_int,
    path: Path,
    status: *mut impl Status,
    next: impl FnOnce(Path) -> c_int,
) -> c_int {
    // SAFETY: the program passed a C string, and `next` fills `status`.
    unsafe {
        match Redirect::of(bytes(path)) {
            Some(redirect) => patch_stat(next(redirect.path.as_ptr()), status, redirect.card),
            None if bytes(path).is_empty() => patch_stat(next(path), status, card_of(directory)),
            None => next(path),
        }
    }
}

/// Takes the node's root off the resolved path again.
unsafe fn realpath_with(path: Path, next: impl FnOnce(Path) -> *mut c_char) -> *mut c_char {
    // SAFETY: the program passed a C string, and `next` returns null or one that we may shorten.
    unsafe {
        let Some(redirect) = Redirect::of(bytes(path)) else { return next(path) };
        let resolved = next(redirect.path.as_ptr());
        let root = &redirect.path.as_bytes()[..redirect.root_length];
        if let Some(length) = bytes(resolved).strip_prefix(root).map(<[u8]>::len) {
            resolved.copy_from(resolved.add(root.len()), length + 1);
        }
        resolved
    }
}

/// Corrects what `readlink` found, if that was one of our descriptors in `/proc`.
unsafe fn rename_descriptor(path: Path, into: *mut c_char, room: size_t, found: ssize_t) -> ssize_t {
    // SAFETY: the call has succeeded, so the path is a C string, and `into` has that many bytes.
    unsafe {
        let target = (found > 0).then(|| std::slice::from_raw_parts(into.cast(), found as usize));
        let Some(name) = target.and_then(|target| kernels_name(bytes(path), target)) else { return found };
        // Programs rely on a buffer of zeros staying so beyond the name.
        into.write_bytes(0, found as usize);
        into.copy_from(name.as_ptr().cast(), name.len().min(room));
        name.len().min(room) as ssize_t
    }
}

interpose! {
    fn [open, open64, __open_2, __open64_2](path: Path, flags: c_int, mode: mode_t) -> c_int, next {
        open_with(path, flags, |path| next(path, flags, mode))
    }

    fn [openat, openat64, __openat_2, __openat64_2](at: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int, next {
        open_with(path, flags, |path| next(at, path, flags, mode))
    }

    fn [fopen, fopen64](path: Path, mode: Path) -> *mut libc::FILE, next {
        refresh_if_counter(bytes(path));
        redirected(path, |path| next(path, mode))
    }

    fn [opendir](path: Path) -> *mut libc::DIR, next {
        redirected(path, |path| next(path))
    }

    fn [scandir, scandir64](path: Path, list: *mut c_void, filter: *mut c_void, order: *mut c_void) -> c_int, next {
        redirected(path, |path| next(path, list, filter, order))
    }

    fn [chdir](path: Path) -> c_int, next {
        redirected(path, |path| next(path))
    }

    fn [stat, stat64, lstat, lstat64](path: Path, status: *mut libc::stat) -> c_int, next {
        stat_with(libc::AT_FDCWD, path, status, |path| next(path, status))
    }

    fn [fstatat, fstatat64](at: c_int, path: Path, status: *mut libc::stat, flags: c_int) -> c_int, next {
        stat_with(at, path, status, |path| next(at, path, status, flags))
    }

    fn [statx](at: c_int, path: Path, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int, next {
        stat_with(at, path, status, |path| next(at, path, flags, mask, status))
    }

    // Programs built against a glibc before 2.33, such as conda-forge's, call these.
    fn [__xstat @ "GLIBC_2.2.5", __xstat64 @ "GLIBC_2.2.5", __lxstat @ "GLIBC_2.2.5", __lxstat64 @ "GLIBC_2.2.5"]
        (abi: c_int, path: Path, status: *mut libc::stat) -> c_int, next
    {
        stat_with(libc::AT_FDCWD, path, status, |path| next(abi, path, status))
    }

    fn [__fxstatat @ "GLIBC_2.4", __fxstatat64 @ "GLIBC_2.4"]
        (abi: c_int, at: c_int, path: Path, status: *mut libc::stat, flags: c_int) -> c_int, next
    {
        stat_with(at, path, status, |path| next(abi, at, path, status, flags))
    }

    fn [access, eaccess, euidaccess](path: Path, mode: c_int) -> c_int, next {
        redirected(path, |path| next(path, mode))
    }

    fn [faccessat](at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int, next {
        redirected(path, |path| next(at, path, mode, flags))
    }

    // The last argument is that of the checking variant.
    fn [readlink, __readlink_chk](path: Path, into: *mut c_char, length: size_t, room: size_t) -> ssize_t, next {
        rename_descriptor(path, into, length, redirected(path, |path| next(path, into, length, room)))
    }

    fn [readlinkat, __readlinkat_chk](at: c_int, path: Path, into: *mut c_char, length: size_t, room: size_t) -> ssize_t, next {
        rename_descriptor(path, into, length, redirected(path, |path| next(at, path, into, length, room)))
    }

    fn [realpath @ "GLIBC_2.3", __realpath_chk, canonicalize_file_name](path: Path, into: *mut c_char, room: size_t) -> *mut c_char, next {
        realpath_with(path, |path| next(path, into, room))
    }

    // `ls -l` asks for these, and reports a missing path as an error.
    fn [getxattr, lgetxattr](path: Path, name: Path, into: *mut c_void, length: size_t) -> ssize_t, next {
        redirected(path, |path| next(path, name, into, length))
    }

    fn [listxattr, llistxattr](path: Path, into: *mut c_char, length: size_t) -> ssize_t, next {
        redirected(path, |path| next(path, into, length))
    }
}
