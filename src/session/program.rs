//! Whether the shim can enter a program, from its file alone.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use az::Az;
use elf::ElfStream;
use elf::abi::{EM_AARCH64, EM_X86_64, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use nix::libc::{PATH_MAX, S_ISGID, S_ISUID};
use rustix::process::{getgid, getuid};
use softefa_os::stderr::say;

#[derive(Debug, PartialEq, Eq, strum::Display)]
pub enum Obstacle {
    #[strum(to_string = "is linked statically; link it with libc dynamically, or use `softefa vm`")]
    Static,
    #[strum(to_string = "is a Go program that makes its system calls without libc; use `softefa vm`")]
    Go,
    #[strum(to_string = "uses musl; build it with glibc, or use `softefa vm`")]
    Musl,
    #[strum(to_string = "gains privileges, so the loader ignores LD_PRELOAD; run a plain copy of it")]
    Privileged,
    #[strum(to_string = "is for another architecture than this softefa and its shim")]
    Architecture,
}

impl Obstacle {
    /// Says whether the program could still read a card's files, if they were mounted.
    pub fn yields_to_mounts(&self) -> bool {
        matches!(self, Self::Static | Self::Go | Self::Musl)
    }
}

pub struct Program {
    /// For a script, this is its interpreter.
    pub path: PathBuf,
    pub loader: Result<PathBuf, Obstacle>,
}

/// Finds a program as `execvp` would.
pub fn find_on_path(name: &OsStr) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(is_program);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|directory| directory.join(name)).find(is_program)
}

impl Program {
    /// Returns `None` if the program is missing, unreadable or of an unknown kind.
    pub fn inspect(name: &OsStr) -> Option<Self> {
        let path = std::iter::successors(find_on_path(name), |path| interpreter_of(path)).take(5).last()?;
        let loader = if gains_privileges(&path) { Err(Obstacle::Privileged) } else { loader_of(&path)? };
        Some(Self { path, loader })
    }
}

/// Only cudart itself names both. softefa's stand-in can replace it only if it is a library of its own.
pub fn has_static_cudart(path: &Path) -> bool {
    file_contains(path, &["cuGetExportTable", "cudaErrorStubLibrary"])
}

pub fn file_contains(path: &Path, texts: &[&str]) -> bool {
    let has = |bytes: &[u8], text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    std::fs::read(path).is_ok_and(|bytes| texts.iter().all(|text| has(&bytes, text)))
}

/// Go's own code makes system calls directly, even in a program that is linked with libc.
pub fn is_go(path: &Path) -> bool {
    let elf = File::open(path).ok().and_then(|file| ElfStream::<AnyEndian, _>::open_stream(file).ok());
    elf.is_some_and(|mut elf| matches!(elf.section_header_by_name(".go.buildinfo"), Ok(Some(_))))
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = [0; 256];
    let length = File::open(script).ok()?.read_at(&mut start, 0).ok()?;
    let line = start[..length].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words =
        line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty() && !word.starts_with(b"-"));
    find_on_path(OsStr::from_bytes(words.find(|word| !word.ends_with(b"/env"))?))
}

fn gains_privileges(path: &Path) -> bool {
    let Ok(file) = path.metadata() else { return false };
    let has_capabilities = rustix::fs::getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
    file.mode() & S_ISUID != 0 && file.uid() != getuid().as_raw()
        || file.mode() & S_ISGID != 0 && file.gid() != getgid().as_raw()
        || has_capabilities && !getuid().is_root()
}

fn loader_of(path: &Path) -> Option<Result<PathBuf, Obstacle>> {
    let file = File::open(path).ok()?;
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let machine = if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 };
    if (elf.ehdr.class, elf.ehdr.e_machine) != (Class::ELF64, machine) {
        return Some(Err(Obstacle::Architecture));
    }
    let Some(segment) = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP) else {
        // The loader itself has none either.
        return path
            .file_name()
            .filter(|name| !name.as_bytes().starts_with(b"ld-linux"))
            .map(|_| Err(if is_go(path) { Obstacle::Go } else { Obstacle::Static }));
    };
    let mut name = vec![0; segment.p_filesz.clamp(1, PATH_MAX as u64).az::<usize>() - 1];
    file.read_exact_at(&mut name, segment.p_offset).ok()?;
    let loader = PathBuf::from(OsStr::from_bytes(&name));
    Some(if loader.to_string_lossy().contains("musl") { Err(Obstacle::Musl) } else { Ok(loader) })
}

/// Warns if the shim cannot be preloaded into the program. `is_mounted` says that the cards' files will be.
pub fn warn_if_closed_to_the_shim(name: &OsStr, is_mounted: bool) {
    if let Some(Program { path, loader: Err(obstacle) }) = Program::inspect(name) {
        let verb = if is_mounted && obstacle.yields_to_mounts() { "open" } else { "see" };
        say(format_args!("warning: only its children can {verb} the cards: {} {obstacle}", path.display()));
    }
}
