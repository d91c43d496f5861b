//! Builds the user's modules, with kbuild alone or after CMake has configured them.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use softefa_fabric::telemetry::fingerprint;
use softefa_os::stderr::say;
use walkdir::WalkDir;

use super::Cache;
use super::cache::lock;
use super::kernel::Headers;
use super::toolchain::{self, require_plain, run_step};

/// amzn-drivers sets `KERNEL_DIR` to a place under `/lib/modules`, whatever it is given. This sets it back.
const KEEP_KERNEL_DIR: &str = r#"macro(softefa_keep_kernel_dir)
  set(KERNEL_DIR "${SOFTEFA_KERNEL_DIR}")
endmacro()
variable_watch(KERNEL_DIR softefa_keep_kernel_dir)
"#;

/// Returns the modules in kbuild's order.
pub fn build_modules(headers: &Headers, cache: &Cache, source: &Path) -> Result<Vec<PathBuf>> {
    let has = |name: &str| source.join(name).exists();
    if has("Kbuild") || has("Makefile") {
        return run_kbuild(headers, source);
    }
    ensure!(has("CMakeLists.txt"), "it has no Kbuild, Makefile or CMakeLists.txt");
    let mut modules = Vec::new();
    for kbuild in files_under(&configure(headers, cache, source)?).filter(|it| it.ends_with("Kbuild")) {
        modules.extend(run_kbuild(headers, kbuild.parent().expect("a file has a directory"))?);
    }
    ensure!(!modules.is_empty(), "CMake made no Kbuild file of it");
    Ok(modules)
}

/// Builds in `source` itself, as `make M=` does.
pub fn run_kbuild(headers: &Headers, source: &Path) -> Result<Vec<PathBuf>> {
    require_plain(source)?;
    let _lock = lock(source)?;
    let mut make = headers.toolchain.make(&headers.tree)?;
    // A kernel without gcov ignores the last setting.
    make.arg("-s").arg(format!("M={}", source.display())).args(["CONFIG_INFINIBAND_EFA=m", "GCOV_PROFILE=y"]);
    run_step(make.args(headers.settings).arg("modules")).context("make failed")?;
    let order = fs::read_to_string(source.join("modules.order")).unwrap_or_default();
    ensure!(!order.trim().is_empty(), "its Makefile has nothing in obj-m");
    Ok(order.lines().map(|object| source.join(object).with_extension("ko")).collect())
}

fn files_under(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = WalkDir::new(directory).sort_by_file_name().into_iter();
    let entries = entries.filter_entry(|it| it.file_name() != ".git").flatten();
    entries.filter(|it| !it.file_type().is_dir()).map(walkdir::DirEntry::into_path)
}

/// Returns the project's build directory. CMake tests the kernel for minutes, and would do so again after each
/// edit, so it runs only when the kernel or one of its own files has changed.
fn configure(headers: &Headers, cache: &Cache, source: &Path) -> Result<PathBuf> {
    let is_for_cmake = |path: &PathBuf| {
        path.ends_with("CMakeLists.txt") || path.extension().is_some_and(|it| it == "cmake" || it == "in")
    };
    let inputs = files_under(source).filter(is_for_cmake).map(fs::read).collect::<io::Result<Vec<_>>>()?;
    let kernel = fs::read(headers.tree.join("Module.symvers")).ok();
    let name = format!("cmake-{:016x}", fingerprint((source, &headers.tree, kernel, inputs)));
    let build_tools = toolchain::build_tools(cache, super::Arch::HOST)?;
    let fill = |draft: &Path| {
        say(format_args!("configuring {} with CMake; this happens once", source.display()));
        let include = draft.join("softefa.cmake");
        fs::write(&include, KEEP_KERNEL_DIR)?;
        // CMake has its own libraries, and what it starts needs the kernel's toolchain.
        let loader = build_tools.command("usr/bin/cmake");
        let mut cmake = headers.toolchain.command(loader.get_program());
        cmake.args(loader.get_args()).arg("-S").arg(source).arg("-B").arg(draft);
        cmake.args([
            "-DCMAKE_C_COMPILER=gcc",
            "-DCMAKE_C_COMPILER_FORCED=ON",
            "-DCMAKE_C_COMPILER_ID_RUN=ON",
        ]);
        for (variable, path) in [
            ("KERNEL_DIR", &headers.tree),
            ("SOFTEFA_KERNEL_DIR", &headers.tree),
            ("CMAKE_PROJECT_INCLUDE", &include),
        ] {
            cmake.arg(format!("-D{variable}={}", path.display()));
        }
        run_step(cmake.args(["--no-warn-unused-cli", "-Wno-dev"])).context("CMake cannot configure it")?;
        Ok(link_copies(source, draft)?)
    };
    cache.entry(&name, fill)
}

/// Replaces each source that CMake has copied with a link, so that kbuild sees later edits.
fn link_copies(source: &Path, build: &Path) -> io::Result<()> {
    for original in files_under(source) {
        let copy = build.join(original.strip_prefix(source).expect("it was found there"));
        if copy.is_file() && fs::read(&copy)? == fs::read(&original)? {
            fs::remove_file(&copy)?;
            symlink(original, copy)?;
        }
    }
    Ok(())
}
