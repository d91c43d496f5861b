//! Holds our sizes, offsets and constants against the headers that `make setup` has installed.
//!
//! A test lists C expressions beside our values for them, and the C compiler checks each as a static
//! assertion. There is one test file for each ABI.

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/stack.rs"]
pub mod stack;

use std::fmt::{Display, Write};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A C file of static assertions.
pub struct Headers {
    source: String,
    include_directories: Vec<PathBuf>,
    assertions: usize,
}

impl Headers {
    /// `preamble` includes the headers. They are looked for in `directories`, which are relative to the
    /// stacks' directory, and then in the Debian 13 root.
    pub fn new(directories: &[impl AsRef<Path>], preamble: &str) -> Self {
        let include_directories: Vec<_> = directories.iter().map(|it| stack::directory().join(it)).collect();
        for directory in &include_directories {
            assert!(directory.is_dir(), "{} is missing; run `make setup`", directory.display());
        }
        Self { source: format!("#include <stddef.h>\n{preamble}\n"), include_directories, assertions: 0 }
    }

    /// Asserts that a constant C expression has our value.
    pub fn value(&mut self, expression: &str, ours: impl Display) {
        let message = format!("{expression} is {ours} in softefa");
        let condition = format!("(unsigned long long)({expression}) == (unsigned long long){ours}ULL");
        writeln!(self.source, "_Static_assert({condition}, {message:?});").unwrap();
        self.assertions += 1;
    }

    /// Returns the compiler's complaints if any assertion fails.
    pub fn compile(self) -> Result<(), String> {
        assert!(self.assertions > 0, "nothing was asserted");
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        fs::write(&file, self.source).unwrap();
        let mut gcc = Command::new("timeout");
        gcc.args(["120", "gcc", "-fsyntax-only", "-w", "-fno-diagnostics-show-caret", "--sysroot"]);
        gcc.arg(stack::Stack::Debian13.root());
        for directory in &self.include_directories {
            gcc.arg("-I").arg(directory);
        }
        let output = gcc.arg(file.path()).output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
    }

    #[track_caller]
    pub fn check(self) {
        if let Err(complaints) = self.compile() {
            panic!("{complaints}");
        }
    }
}

/// Returns the folder of the newest guest kernel, with Linux's headers and the source of `efa.ko`.
pub fn latest_kernel() -> PathBuf {
    entry_that_starts_with(&stack::directory().join("guests"), "kernel-latest.", "")
}

/// Returns the `include/uapi` folder of that kernel.
pub fn latest_uapi() -> PathBuf {
    entry_that_starts_with(&latest_kernel().join("usr/src"), "linux-headers-", "-common").join("include/uapi")
}

fn entry_that_starts_with(parent: &Path, prefix: &str, suffix: &str) -> PathBuf {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let found = entries.filter(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with(prefix) && name.ends_with(suffix) && entry.path().is_dir()
    });
    let newest = found.map(|entry| entry.path()).max();
    newest.unwrap_or_else(|| panic!("{} has no {prefix}*; run `make setup`", parent.display()))
}

/// Asserts the offset and size of each listed field of one of our structures.
///
/// A field has its C name, unless `= "name"` follows it. [`layout!`] checks the size of the whole too.
#[macro_export]
macro_rules! fields {
    ($headers:expr, $ours:ty, $theirs:literal, [$($field:ident $(= $name:literal)?),* $(,)?]) => {$({
        let name = *[stringify!($field), $($name)?].last().unwrap();
        $headers.value(&format!("offsetof({}, {name})", $theirs), std::mem::offset_of!($ours, $field));
        let size = $crate::size_of_field(|it: &$ours| &raw const it.$field);
        $headers.value(&format!("sizeof((({} *)0)->{name})", $theirs), size);
    })*};
}

/// Asserts the size of one of our structures, and what [`fields!`] does.
#[macro_export]
macro_rules! layout {
    ($headers:expr, $ours:ty, $theirs:literal, $fields:tt) => {
        $headers.value(concat!("sizeof(", $theirs, ")"), size_of::<$ours>());
        $crate::fields!($headers, $ours, $theirs, $fields);
    };
}

#[doc(hidden)]
pub fn size_of_field<S, F>(_: fn(&S) -> *const F) -> usize {
    size_of::<F>()
}
