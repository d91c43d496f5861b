//! What a guest is made of, unpacked from Debian's packages on first use and then cached.

mod apt;
mod cache;
mod kernel;
pub mod modules;
mod root;
mod toolchain;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub use self::cache::Cache;
pub use self::kernel::{Kernel, KernelChoice};
pub use self::root::{Qemu, Root};
pub use self::toolchain::build_modules;

/// Runs a helper to its end, and gives its stdout. If it fails, the error has its last words.
fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", last_words(&output.stderr).unwrap_or(output.status.to_string()));
    Ok(output.stdout)
}

fn last_words(stderr: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(stderr);
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(3)..].join("; "))
}

/// What follows `marker` in a binary file, up to a NUL or a space.
fn word_after<'a>(bytes: &'a [u8], marker: &str) -> Option<&'a str> {
    let rest = &bytes[memchr::memmem::find(bytes, marker.as_bytes())? + marker.len()..];
    str::from_utf8(&rest[..memchr::memchr2(0, b' ', rest)?]).ok()
}
