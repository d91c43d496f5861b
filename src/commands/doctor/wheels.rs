//! Whether the wheels of the ML stacks that a Python program could import will find the cards and the GPUs.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::command_line::CommandLine;
use super::linkage::Linkage;
use super::verdict::{Grade, Verdict};
use crate::session::program::{Program, file_contains};

/// Lists the entries of a directory whose names start so.
fn entries(directory: &Path, start: &str) -> Vec<PathBuf> {
    let starts_so =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(start));
    crate::scratch::entries(directory).filter(starts_so).collect()
}

fn paths_in(command: CommandLine, variable: &str) -> Vec<PathBuf> {
    command.variable(variable).iter().flat_map(env::split_paths).collect()
}

struct Python {
    loader: PathBuf,
    sites: Vec<PathBuf>,
    /// The loader looks in these directories first.
    library_path: Vec<PathBuf>,
}
impl Python {
    /// Returns `None` unless `name` is Python, or a script of it.
    fn of(name: &OsStr, command: CommandLine) -> Option<Self> {
        let Program { path, loader } = Program::inspect(name)?;
        path.file_name()?.to_str()?.strip_prefix("python")?;
        let prefix = path.parent()?.parent()?;
        let versions = ["lib", "local/lib"].into_iter().flat_map(|it| entries(&prefix.join(it), "python3"));
        let own = versions.flat_map(|it| [it.join("site-packages"), it.join("dist-packages")]);
        let sites = paths_in(command, "PYTHONPATH").into_iter().chain(own).collect();
        // conda's Python has an RPATH, which holds for all that it loads.
        let rpath = prefix.join("conda-meta").exists().then(|| prefix.join("lib"));
        let library_path = rpath.into_iter().chain(paths_in(command, "LD_LIBRARY_PATH")).collect();
        Some(Self { loader: loader.ok()?, sites, library_path })
    }

    /// Finds a file or a directory by the start of each part of its path within a site.
    fn find(&self, parts: &[&str]) -> Option<PathBuf> {
        let descend =
            |found: Vec<PathBuf>, part: &&str| found.iter().flat_map(|it| entries(it, part)).collect();
        parts.iter().fold(self.sites.clone(), descend).into_iter().next()
    }

    /// Returns why a library of a wheel cannot be loaded, other than for the lack of a GPU.
    fn loading(&self, what: &str, library: PathBuf) -> (Linkage, Option<String>) {
        let linkage = Linkage::under(&self.loader, library, &self.library_path).unwrap_or_default();
        let remedy = "conda-forge has the libraries that it needs, such as rdma-core 65 and libfabric 2.6";
        let error = linkage.errors.iter().find(|error| !error.contains("libcuda"));
        let text = error.map(|error| format!("{what} cannot be loaded: {error}; {remedy}"));
        (linkage, text)
    }

    fn nixl(&self) -> Vec<String> {
        let mut texts = Vec::new();
        if let Some(plugin) = self.find(&[".nixl_cu", "plugins", "libplugin_LIBFABRIC.so"]) {
            texts.extend(self.loading("NIXL's libfabric backend", plugin).1);
            texts.push("NIXL's libfabric backend needs --gpus, even for host memory".into());
        }
        if let Some(private) = self.find(&["nixl_cu", "libibverbs-"]).filter(|it| !it.is_symlink()) {
            let name = private.file_name().unwrap_or_default();
            if !self.library_path.iter().any(|it| it.join(name).is_symlink()) {
                texts.push(format!(
                    "NIXL's UCX backend will find no card, since its own libibverbs cannot load the system's \
                     provider; make {} a link to the system's libibverbs.so.1, in a directory \
                     on LD_LIBRARY_PATH, and link the libefa.so.1 of the same release there too",
                    name.display()
                ));
            }
        }
        texts
    }

    fn mooncake(&self) -> Vec<String> {
        let Some(engine) = self.find(&["mooncake", "engine."]) else { return Vec::new() };
        let is_for_cuda = self.find(&["mooncake_transfer_engine_efa-"]).is_some();
        let (linkage, error) = self.loading("Mooncake", engine);
        let libfabric =
            linkage.find("libfabric").filter(|it| is_for_cuda && !file_contains(it, &["libcudart.so"]));
        let remedy = "preload one that has, or install mooncake-transfer-engine-efa-non-cuda";
        let lack = libfabric.map(|it| {
            format!(
                "Mooncake's wheel for CUDA needs a libfabric with CUDA, unlike {}; {remedy}",
                it.display()
            )
        });
        error.into_iter().chain(lack).collect()
    }
}

pub fn examine(command: CommandLine) -> Vec<Verdict> {
    let Some(python) = command.0.iter().find_map(|word| Python::of(word, command)) else { return Vec::new() };
    let cupy =
        python.find(&["cupy_cuda"]).map(|_| "CuPy has cudart linked in, and so cannot use --gpus".into());
    python
        .nixl()
        .into_iter()
        .chain(python.mooncake())
        .chain(cupy)
        .map(|text| (Grade::Warning, text))
        .collect()
}
