//! Notices the ways in which a program or a library loses the shim, and so its cards.
//!
//! Most that do so want no card, so the call goes ahead unchanged and in silence. The run mentions it at its
//! end, if it has failed or has moved no data.

use std::ffi::{c_char, c_int, c_void};

use softefa_os::fifo::Topic;
use softefa_os::stderr::say;

use crate::ffi::{bytes, errno, set_errno};
use crate::interpose::Next;
use crate::{gpu, run};

type Path = *const c_char;
type List = *const *const c_char;

unsafe extern "C" {
    static mut environ: List;
}

/// # Safety
///
/// `path` is null or a C string.
unsafe fn file_name<'a>(path: Path) -> &'a [u8] {
    // SAFETY: the caller promises a C string.
    unsafe { bytes(path) }.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

fn note(name: &[u8], how: &str) {
    let before = errno();
    run::post(Topic::Bypasses, [name, how.as_bytes(), b"\n"]);
    set_errno(before);
}

/// # Safety
///
/// The arguments are those of `execve`.
unsafe fn before_exec(path: Path, environment: List) {
    let has = |is_wanted: fn(&[u8]) -> bool| {
        // SAFETY: the list is null, or has C strings up to a null pointer.
        let entry = |index| unsafe { (!environment.is_null()).then(|| *environment.add(index)) };
        let mut entries = (0..).map_while(entry).take_while(|entry| !entry.is_null());
        // SAFETY: as above.
        entries.any(|entry| is_wanted(unsafe { bytes(entry) }))
    };
    // SAFETY: the caller promises a path.
    let name = unsafe { file_name(path) };
    if !has(|it| it.starts_with(b"LD_PRELOAD=") && it.windows(7).any(|it| it == b"softefa")) {
        note(name, " was started without softefa's LD_PRELOAD, so it had no card");
    } else if !has(|it| it.starts_with(b"SOFTEFA_FABRIC=")) {
        note(name, " was started without SOFTEFA_FABRIC, so it had no card");
    }
}

interpose!(
    #[aliases(execvpe)]
    unsafe fn execve(next: _, path: Path, words: List, environment: List) -> c_int {
        // SAFETY: the arguments are the caller's own.
        unsafe {
            before_exec(path, environment);
            next(path, words, environment)
        }
    }

    #[aliases(execvp)]
    unsafe fn execv(next: _, path: Path, words: List) -> c_int {
        // SAFETY: the arguments are the caller's own, and libc will pass the same environment.
        unsafe {
            before_exec(path, environ);
            next(path, words)
        }
    }

    #[version = "GLIBC_2.15"]
    #[aliases(posix_spawnp = "GLIBC_2.15")]
    #[fails_with(libc::ENOSYS)]
    unsafe fn posix_spawn(
        next: _,
        pid: *mut libc::pid_t,
        path: Path,
        actions: *const c_void,
        attributes: *const c_void,
        words: List,
        environment: List,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own.
        unsafe {
            before_exec(path, environment);
            next(pid, path, actions, attributes, words, environment)
        }
    }
);

/// Runs before `dlopen`, whose path it may replace, and returns the definition to go on to.
///
/// # Safety
///
/// `path` is null or a C string.
pub unsafe extern "C" fn before_dlopen(path: &mut Path, flags: c_int) -> *mut c_void {
    const HOW: &str =
        " was loaded with RTLD_DEEPBIND, which hides the cards from the libraries that it brings";
    static NEXT: Next = Next::new("dlopen\0", "\0");
    on_load!(NEXT.address());
    // SAFETY: the caller promises a C string.
    let name = unsafe { file_name(*path) };
    if let Some(soname) = gpu::stand_in_for(name) {
        *path = soname.as_ptr();
    } else if flags & libc::RTLD_DEEPBIND != 0 {
        if name.starts_with(b"libibverbs") || name.starts_with(b"libfabric") {
            say(format_args!("{}{HOW}; load it without that flag", String::from_utf8_lossy(name)));
        } else {
            note(name, HOW);
        }
    }
    NEXT.address()
}
