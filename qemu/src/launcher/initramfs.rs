//! The guest's first files. Its init is this very program, so that any root will do.

use std::env;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::channel;
use crate::channel::{Job, LIBRARIES, LOADER};
use crate::image::modules::Module;
use crate::image::{Arch, Root};

pub const FILE: &str = "initramfs";
const ARM64_VARIABLE: &str = "SOFTEFA_ARM64_PROGRAM";
/// The packages for x86-64 have softefa for arm64 here, below their prefix.
const ARM64_IN_PACKAGE: &str = "libexec/softefa/softefa-arm64";
/// No build of softefa needs more of these.
const USUAL_LIBRARIES: [&str; 7] = [
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
];
/// An ELF header has `e_machine` at this offset.
const E_MACHINE: usize = 18;

/// A library's name in the guest, and its file. The loader's name is a whole path.
type Library = (String, PathBuf);

/// Returns the build of softefa that an arm64 guest runs on an x86-64 host.
pub fn arm64_program() -> Result<Vec<u8>> {
    let given = env::var_os(ARM64_VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from);
    let packaged = || Some(env::current_exe().ok()?.parent()?.parent()?.join(ARM64_IN_PACKAGE));
    let path = given.or_else(packaged).unwrap_or_default();
    let read = || {
        let bytes = fs::read(&path)?;
        let machine = bytes.get(E_MACHINE..).and_then(<[u8]>::first_chunk);
        ensure!(machine == Some(&libc::EM_AARCH64.to_le_bytes()), "it is not an arm64 program");
        Ok(bytes)
    };
    read().with_context(|| {
        format!(
            "--arch arm64 needs this softefa built for arm64; install a package that `make dist` made, or \
             set {ARM64_VARIABLE}: cannot use {}",
            path.display()
        )
    })
}

/// A `foreign_init` takes the place of this program, and gets its libraries from `debian`.
pub fn write(job: &Job, modules: &[Module], foreign_init: Option<&[u8]>, debian: &Root) -> Result<()> {
    let mut archive = Archive(BufWriter::new(File::create(FILE)?));
    let own = format!("/proc/{}/exe", std::process::id());
    let libraries = match foreign_init {
        Some(init) => archive.add(channel::INIT.as_ref(), init).map(|()| arm64_libraries(debian))?,
        None => archive.add(channel::INIT.as_ref(), &fs::read(&own)?).and_then(|()| libraries_of(&own))?,
    };
    for (name, path) in libraries {
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        archive.add(&Path::new(LIBRARIES).join(&name), &bytes)?;
        if name.starts_with('/') {
            archive.add(&Path::new(LIBRARIES).join(LOADER), &bytes)?;
        }
    }
    archive.add(channel::JOB.as_ref(), &postcard::to_stdvec(job)?)?;
    for module in modules {
        archive.add(&channel::module_path(&module.name), &module.bytes)?;
    }
    Ok(cpio::newc::trailer(archive.0)?.flush()?)
}

fn libraries_of(program: &str) -> Result<Vec<Library>> {
    // The loader lists each library as `NAME => PATH (ADDRESS)`, and itself as `PATH (ADDRESS)`.
    let listing =
        String::from_utf8(Command::new(program).env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout)?;
    let lines = listing.lines().filter_map(|line| Some(line.trim().rsplit_once(" (")?.0));
    let libraries = lines.map(|line| line.split_once(" => ").unwrap_or((line, line)));
    Ok(libraries
        .filter(|(_, path)| path.starts_with('/'))
        .map(|(name, path)| (name.into(), path.into()))
        .collect())
}

fn arm64_libraries(debian: &Root) -> Vec<Library> {
    let (directory, loader) = (debian.path().join(Arch::Arm64.libraries()), Arch::Arm64.loader());
    let libraries = USUAL_LIBRARIES.map(|name| (name.into(), directory.join(name)));
    libraries.into_iter().chain([(format!("/lib/{loader}"), directory.join(loader))]).collect()
}

struct Archive(BufWriter<File>);

impl Archive {
    fn add(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let mut name = PathBuf::new();
        for part in path.strip_prefix("/")? {
            name.push(part);
            let (kind, bytes) = if name == path.strip_prefix("/")? {
                (libc::S_IFREG, bytes)
            } else {
                (libc::S_IFDIR, &[][..])
            };
            let mut entry = cpio::NewcBuilder::new(&name.to_string_lossy())
                .mode(kind | 0o755)
                .write(&mut self.0, bytes.len().try_into()?);
            entry.write_all(bytes)?;
            entry.finish()?;
        }
        Ok(())
    }
}
