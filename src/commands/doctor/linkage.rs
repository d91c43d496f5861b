//! Which libraries a program uses, from its file and its loader.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::session::program::{Program, file_contains};

#[derive(Default)]
pub struct Linkage {
    pub program: PathBuf,
    pub libraries: Vec<PathBuf>,
    /// These are the loader's reasons why the program cannot start.
    pub errors: Vec<String>,
}

impl Linkage {
    /// Returns `None` if there is no such program, or the shim cannot enter it.
    pub fn of(name: &OsStr) -> Option<Self> {
        let Program { path, loader } = Program::inspect(name)?;
        Self::under(&loader.ok()?, path, &[])
    }

    /// Asks a loader about a program or a library. A `library_path` replaces `LD_LIBRARY_PATH`.
    pub fn under(loader: &Path, path: PathBuf, library_path: &[PathBuf]) -> Option<Self> {
        let mut command = Command::new(loader);
        if !library_path.is_empty() {
            command.arg("--library-path").arg(std::env::join_paths(library_path).ok()?);
        }
        // Unlike `--list`, this goes on after a library that is missing.
        let output =
            command.env("LD_TRACE_LOADED_OBJECTS", "1").arg(path.canonicalize().ok()?).output().ok()?;
        let [listing, complaints] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        let library_in = |line: &str| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into());
        let errors = complaints
            .lines()
            .chain(listing.lines().map(str::trim))
            .filter(|it| it.contains("not found") || it.contains("error while"));
        Some(Self {
            program: path,
            libraries: listing.lines().filter_map(library_in).collect(),
            errors: errors.map(|line| line.split_once(": ").map_or(line, |(_, why)| why).into()).collect(),
        })
    }

    pub fn find(&self, stem: &str) -> Option<&Path> {
        let prefix = format!("{stem}.so");
        let is_it =
            |path: &&Path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&prefix));
        self.libraries.iter().map(PathBuf::as_path).find(is_it)
    }

    pub fn mpi(&self) -> Option<&Path> {
        self.find("libmpi").or_else(|| self.find("libmpich"))
    }

    /// An MPI may load libfabric as a plugin.
    pub fn uses_libfabric(&self) -> bool {
        self.mpi().is_some() || self.links_or_names("libfabric")
    }

    /// UCX loads libibverbs as a plugin.
    pub fn uses_libibverbs(&self) -> bool {
        self.uses_libfabric() || self.find("libuct").is_some() || self.links_or_names("libibverbs")
    }

    /// A program that calls `dlopen` has the library's name in its file.
    fn links_or_names(&self, stem: &str) -> bool {
        self.find(stem).is_some() || file_contains(&self.program, &[&format!("{stem}.so")])
    }

    /// Returns the copy of a library that the program would load, or else a name for the loader to look up.
    pub fn library(&self, stem: &str) -> PathBuf {
        let name = format!("{stem}.so.1");
        let beside_mpi = || Some(self.mpi()?.with_file_name(&name)).filter(|path| path.exists());
        self.find(stem).map(Into::into).or_else(beside_mpi).unwrap_or(name.into())
    }
}
