//! What a guest is made of, unpacked from Debian's packages on first use and then cached.

mod apt;
mod arch;
mod cache;
mod debug_kernel;
mod kernel;
mod mirror;
mod module_build;
pub mod modules;
mod root;
mod toolchain;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub use self::arch::Arch;
pub use self::cache::{Cache, lock};
pub use self::kernel::{Kernel, KernelChoice, Source};
pub use self::module_build::build_modules;
pub use self::root::{Qemu, Root};
pub use self::toolchain::compiler_root;

/// Runs a program to its end, and returns its stdout. If it fails, the error has the end of its stderr.
pub fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", last_lines(&output.stderr).unwrap_or(output.status.to_string()));
    Ok(output.stdout)
}

fn last_lines(stderr: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(stderr);
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(3)..].join("; "))
}

/// Returns what follows `marker` in a binary file, up to a NUL or a space.
fn word_after<'a>(bytes: &'a [u8], marker: &str) -> Option<&'a str> {
    let rest = &bytes[memchr::memmem::find(bytes, marker.as_bytes())? + marker.len()..];
    str::from_utf8(&rest[..memchr::memchr2(0, b' ', rest)?]).ok()
}
