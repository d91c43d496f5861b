//! Redirects the paths of RDMA devices to the node's own files.

use std::ffi::{CString, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, PathBuf};

use libc::{mode_t, size_t, ssize_t};
use rustix::fs::lstat as raw_lstat;
use softefa_os::caller::is_inside;
use softefa_verbs::discovery::hostname::NodeIdentity;
use softefa_verbs::discovery::paths::{Claim, may_be_counter};
use softefa_verbs::memory::gpu::has_stand_in;
use softefa_verbs::node::Node;

use crate::descriptors::card_of;
use crate::descriptors::real_link_target;
use crate::device::{self, Status, patch_stat};
use crate::ffi::{bytes, ffi_guard};
use crate::system_calls::own_open;

type Path = *const c_char;

struct Redirect {
    path: CString,
    /// The path starts with the node's root, which is this long.
    root_length: usize,
    card: Option<usize>,
}

impl Redirect {
    fn of(mut path: &[u8]) -> Option<Self> {
        while path.starts_with(b"//") {
            path = &path[1..];
        }
        let is_ours = path.starts_with(b"/sys/") || path.starts_with(b"/dev/");
        if !is_ours || !path.windows(3).any(|it| it == b"/..") {
            return Self::of_plain(path);
        }
        let plain = ffi_guard(|| without_parents(path))?;
        Self::of_plain(&plain)
            .or_else(|| Some(Self { path: CString::new(plain).ok()?, root_length: 0, card: None }))
    }

    /// Takes a path without `..`.
    fn of_plain(path: &[u8]) -> Option<Self> {
        let under = |root: &std::path::Path, card| {
            let root = root.as_os_str().as_bytes();
            Some(Self { path: CString::new([root, path].concat()).ok()?, root_length: root.len(), card })
        };
        let exists = |redirect: &Self| raw_lstat(&redirect.path).is_ok();
        if NodeIdentity::has_own_version_of(path) {
            return ffi_guard(|| under(&NodeIdentity::current()?.root(), None).filter(exists));
        }
        let claim = Claim::on(path)?;
        ffi_guard(|| match claim {
            Claim::Shared => under(Node::current()?.root_of(path), None).filter(exists),
            Claim::GpuDriver if !has_stand_in() => None,
            Claim::Ours | Claim::GpuDriver => under(Node::current()?.root_of(path), None),
            Claim::Device(card) => under(Node::current()?.root_of(path), Some(card)),
        })
    }
}

/// Resolves each `..`, which leads to the parent of what the links before it resolve to. That may cross
/// from the node's files to the host's, or back.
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
///
/// # Safety
///
/// `path` is null or a C string.
unsafe fn redirected<T>(path: Path, next: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the caller promises a C string.
    let redirect = Redirect::of(unsafe { bytes(path) });
    next(redirect.as_ref().map_or(path, |redirect| redirect.path.as_ptr()))
}

/// A counter's file is brought up to date whenever it is opened.
fn refresh_if_counter(path: &[u8]) {
    if may_be_counter(path) {
        ffi_guard(|| {
            if let Some(node) = Node::current() {
                node.refresh_counters();
            }
        });
    }
}

/// Opens a card itself, and any other path with `next`.
///
/// # Safety
///
/// `path` is null or a C string.
unsafe fn open_with(path: Path, flags: c_int, next: impl FnOnce(Path) -> c_int) -> c_int {
    // SAFETY: the caller promises a C string.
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

/// Calls `next`, and shows a card as a device. An empty path stands for `directory` itself.
///
/// # Safety
///
/// `path` is null or a C string, and `next` fills in `status` when it succeeds.
unsafe fn stat_with(
    directory: c_int,
    path: Path,
    status: *mut impl Status,
    next: impl FnOnce(Path) -> c_int,
) -> c_int {
    // SAFETY: the caller promises a C string.
    let name = unsafe { bytes(path) };
    let (result, card) = match Redirect::of(name) {
        Some(redirect) => (next(redirect.path.as_ptr()), redirect.card),
        None if name.is_empty() => (next(path), card_of(directory)),
        None => return next(path),
    };
    // SAFETY: `next` has filled in `status` if it succeeded.
    unsafe { patch_stat(result, status, card) }
}

/// Resolves a path with `next`, and takes the node's root off the result.
///
/// # Safety
///
/// `path` is null or a C string, and `next` returns null or a writable C string.
unsafe fn realpath_with(path: Path, next: impl FnOnce(Path) -> *mut c_char) -> *mut c_char {
    // SAFETY: the caller promises a C string.
    let Some(redirect) = Redirect::of(unsafe { bytes(path) }) else { return next(path) };
    let resolved = next(redirect.path.as_ptr());
    let root = &redirect.path.as_bytes()[..redirect.root_length];
    // SAFETY: `next` has returned null or a C string.
    if let Some(length) = unsafe { bytes(resolved) }.strip_prefix(root).map(<[u8]>::len)
        && !resolved.is_null()
    {
        // SAFETY: the rest of the string and its NUL move towards its start.
        unsafe { resolved.copy_from(resolved.add(root.len()), length + 1) };
    }
    resolved
}

/// Corrects what `readlink` found if `path` is one of our descriptors in `/proc`, and returns its length.
///
/// # Safety
///
/// `found` is the result of `readlink(path, into, room)`.
unsafe fn patch_link(path: Path, into: *mut c_char, room: size_t, found: ssize_t) -> ssize_t {
    let Ok(length @ 1..) = usize::try_from(found) else { return found };
    // SAFETY: the call has succeeded, so the path is a C string, and `into` holds that many bytes.
    let (path, target) = unsafe { (bytes(path), std::slice::from_raw_parts(into.cast(), length)) };
    let Some(mut target) = real_link_target(path, target) else { return found };
    target.truncate(room);
    // Programs rely on a buffer of zeros staying so beyond the name.
    // SAFETY: neither length is more than `room`.
    unsafe {
        into.write_bytes(0, length);
        into.copy_from(target.as_ptr().cast(), target.len());
    }
    target.len().cast_signed()
}

interpose!(
    #[aliases(open64, __open_2, __open64_2)]
    unsafe fn open(next: _, path: Path, flags: c_int, mode: mode_t) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe {
            let open = |path| if is_inside() { own_open(path, flags, mode) } else { next(path, flags, mode) };
            open_with(path, flags, open)
        }
    }

    #[aliases(openat64, __openat_2, __openat64_2)]
    unsafe fn openat(next: _, at: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { open_with(path, flags, |path| next(at, path, flags, mode)) }
    }

    #[aliases(fopen64)]
    unsafe fn fopen(next: _, path: Path, mode: *const c_char) -> *mut libc::FILE {
        // SAFETY: the path is a C string.
        refresh_if_counter(unsafe { bytes(path) });
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, mode)) }
    }

    #[aliases(freopen64)]
    unsafe fn freopen(next: _, path: Path, mode: *const c_char, stream: *mut libc::FILE) -> *mut libc::FILE {
        // SAFETY: the path is null or a C string.
        refresh_if_counter(unsafe { bytes(path) });
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, mode, stream)) }
    }

    #[aliases(statfs64, statvfs, statvfs64)]
    unsafe fn statfs(next: _, path: Path, status: *mut c_void) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, status)) }
    }

    unsafe fn opendir(next: _, path: Path) -> *mut libc::DIR {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path)) }
    }

    #[aliases(scandir64)]
    unsafe fn scandir(
        next: _,
        path: Path,
        list: *mut c_void,
        filter: *mut c_void,
        order: *mut c_void,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, list, filter, order)) }
    }

    #[aliases(scandirat64)]
    unsafe fn scandirat(
        next: _,
        at: c_int,
        path: Path,
        list: *mut c_void,
        filter: *mut c_void,
        order: *mut c_void,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(at, path, list, filter, order)) }
    }

    unsafe fn chdir(next: _, path: Path) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path)) }
    }

    #[aliases(stat64, lstat, lstat64)]
    unsafe fn stat(next: _, path: Path, status: *mut libc::stat) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { stat_with(libc::AT_FDCWD, path, status, |path| next(path, status)) }
    }

    #[aliases(fstatat64)]
    unsafe fn fstatat(next: _, at: c_int, path: Path, status: *mut libc::stat, flags: c_int) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { stat_with(at, path, status, |path| next(at, path, status, flags)) }
    }

    unsafe fn statx(
        next: _,
        at: c_int,
        path: Path,
        flags: c_int,
        mask: c_uint,
        status: *mut libc::statx,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { stat_with(at, path, status, |path| next(at, path, flags, mask, status)) }
    }

    /// Programs that were built against a glibc before 2.33, such as conda-forge's, call this for `stat`.
    #[version = "GLIBC_2.2.5"]
    #[aliases(__xstat64 = "GLIBC_2.2.5", __lxstat = "GLIBC_2.2.5", __lxstat64 = "GLIBC_2.2.5")]
    unsafe fn __xstat(next: _, abi: c_int, path: Path, status: *mut libc::stat) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { stat_with(libc::AT_FDCWD, path, status, |path| next(abi, path, status)) }
    }

    #[version = "GLIBC_2.4"]
    #[aliases(__fxstatat64 = "GLIBC_2.4")]
    unsafe fn __fxstatat(
        next: _,
        abi: c_int,
        at: c_int,
        path: Path,
        status: *mut libc::stat,
        flags: c_int,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { stat_with(at, path, status, |path| next(abi, at, path, status, flags)) }
    }

    #[aliases(eaccess, euidaccess)]
    unsafe fn access(next: _, path: Path, mode: c_int) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, mode)) }
    }

    unsafe fn faccessat(next: _, at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(at, path, mode, flags)) }
    }

    /// The last argument belongs to the variant that `_FORTIFY_SOURCE` calls.
    #[aliases(__readlink_chk)]
    unsafe fn readlink(next: _, path: Path, into: *mut c_char, length: size_t, room: size_t) -> ssize_t {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        let found = unsafe { redirected(path, |path| next(path, into, length, room)) };
        // SAFETY: that call has put `found` bytes in the buffer.
        unsafe { patch_link(path, into, length, found) }
    }

    #[aliases(__readlinkat_chk)]
    unsafe fn readlinkat(
        next: _,
        at: c_int,
        path: Path,
        into: *mut c_char,
        length: size_t,
        room: size_t,
    ) -> ssize_t {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        let found = unsafe { redirected(path, |path| next(at, path, into, length, room)) };
        // SAFETY: that call has put `found` bytes in the buffer.
        unsafe { patch_link(path, into, length, found) }
    }

    #[version = "GLIBC_2.3"]
    #[aliases(__realpath_chk, canonicalize_file_name)]
    unsafe fn realpath(next: _, path: Path, into: *mut c_char, room: size_t) -> *mut c_char {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { realpath_with(path, |path| next(path, into, room)) }
    }

    /// `ls -l` asks for extended attributes, and reports a missing path as an error.
    #[aliases(lgetxattr)]
    unsafe fn getxattr(
        next: _,
        path: Path,
        name: *const c_char,
        into: *mut c_void,
        length: size_t,
    ) -> ssize_t {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, name, into, length)) }
    }

    #[aliases(llistxattr)]
    unsafe fn listxattr(next: _, path: Path, into: *mut c_char, length: size_t) -> ssize_t {
        // SAFETY: the arguments are the caller's own, except that the path may be another C string.
        unsafe { redirected(path, |path| next(path, into, length)) }
    }
);
