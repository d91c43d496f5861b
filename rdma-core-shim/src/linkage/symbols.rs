//! The symbols that only assembly can define: hidden ones, weak ones, and one that leaves no frame.

use std::arch::{global_asm, naked_asm};

use super::unwinder::forward;
use super::{clock_nanosleep, pthread_atfork, system_call};
use crate::bypasses::before_dlopen;

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// Defines each name for this library alone, as a jump to the function.
macro_rules! define_hidden {
    ($($name:literal => $function:path,)*) => {$(
        global_asm!(
            concat!(".pushsection .text.softefa_", $name, ", \"ax\", %progbits"),
            ".balign 4",
            concat!(".globl ", $name),
            concat!(".hidden ", $name),
            concat!($name, ": ", jump!()),
            ".popsection",
            sym $function,
        );
    )*};
}

define_hidden! {
    "fcntl" => system_call::<{ libc::SYS_fcntl }>,
    "read" => system_call::<{ libc::SYS_read }>,
    "pread64" => system_call::<{ libc::SYS_pread64 }>,
    "write" => system_call::<{ libc::SYS_write }>,
    "writev" => system_call::<{ libc::SYS_writev }>,
    "nanosleep" => system_call::<{ libc::SYS_nanosleep }>,
    "clock_nanosleep" => clock_nanosleep,
    "pthread_atfork" => pthread_atfork,
    "_Unwind_Backtrace" => forward::<0>,
    "_Unwind_GetDataRelBase" => forward::<1>,
    "_Unwind_GetIP" => forward::<2>,
    "_Unwind_GetIPInfo" => forward::<3>,
    "_Unwind_GetLanguageSpecificData" => forward::<4>,
    "_Unwind_GetRegionStart" => forward::<5>,
    "_Unwind_GetTextRelBase" => forward::<6>,
    "_Unwind_RaiseException" => forward::<7>,
    "_Unwind_Resume" => forward::<8>,
    "_Unwind_SetGR" => forward::<9>,
    "_Unwind_SetIP" => forward::<10>,
}

// musl lacks all but the first of these, which would make glibc's loader a dependency of the shim.
global_asm!(
    ".weak __tls_get_addr, __register_atfork, __sigaction, dlvsym, on_exit, lseek64, mmap64, readdir64"
);

/// The real `dlopen` searches the paths of the library that it would return to, so this must jump to it.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi",
        "push rsi",
        "push rax",
        "lea rdi, [rsp + 16]",
        "call {}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        sym before_dlopen,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x0, x1, [sp, -32]!",
        "str x30, [sp, 16]",
        "mov x0, sp",
        "bl {}",
        "mov x16, x0",
        "ldr x30, [sp, 16]",
        "ldp x0, x1, [sp], 32",
        "br x16",
        sym before_dlopen,
    );
}
