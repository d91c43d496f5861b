//! Builds modules with Debian's compiler and kernel headers, neither of which is installed.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use super::cache::lock;
use super::kernel::Headers;
use super::root::{LIBRARIES, LOADER};
use super::{Kernel, Root};

const TARGET: &str = "x86_64-linux-gnu";
const BINUTILS: [&str; 8] = ["ar", "as", "ld", "nm", "objcopy", "objdump", "readelf", "strip"];

/// Writes a script that runs `program` with the libraries of the root that the build names.
fn write_wrapper(path: &Path, program: &str) -> io::Result<()> {
    let libraries = format!("\"$TOOLS/{LIBRARIES}\"");
    fs::write(
        path,
        format!("#!/bin/sh\nexec {libraries}/{LOADER} --library-path {libraries} {program} \"$@\"\n"),
    )?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// Makes the unpacked headers work from wherever they are, on any host.
pub fn adapt_headers(usr: &Path, release: &str) -> Result<()> {
    let abi = release.trim_end_matches("-amd64");
    let makefile = usr.join(format!("src/linux-headers-{release}/Makefile"));
    let text = fs::read_to_string(&makefile)?.replace("/usr/src/", "$(HEADERS)/src/");
    fs::write(makefile, text)?;
    wrap_programs(&usr.join(format!("lib/linux-kbuild-{abi}")))?;

    let tools = usr.join("toolchain");
    fs::create_dir(&tools)?;
    for name in BINUTILS {
        for alias in [name, &format!("{TARGET}-{name}")] {
            write_wrapper(&tools.join(alias), &format!("\"$TOOLS/usr/bin/{TARGET}-{name}\""))?;
        }
    }
    write_wrapper(&tools.join("make"), "\"$TOOLS/usr/bin/make\"")?;
    write_wrapper(&tools.join("cc1"), &format!("\"$TOOLS/usr/libexec/gcc/{TARGET}/14/cc1\""))?;
    Ok(write_wrapper(&tools.join("gcc"), "\"$TOOLS/usr/bin/gcc\" -B \"$HEADERS/toolchain\"")?)
}

fn wrap_programs(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()? {
        let path = entry.path();
        let kind = entry.file_type()?;
        let mut magic = [0; 4];
        if kind.is_dir() {
            wrap_programs(&path)?;
        } else if kind.is_file() && fs::File::open(&path)?.read(&mut magic)? > 0 && magic == *b"\x7fELF" {
            fs::rename(&path, directory.join(format!("{}.elf", entry.file_name().display())))?;
            // Some find their siblings by their own name.
            write_wrapper(&path, "--argv0 \"$0\" \"$0.elf\"")?;
        }
    }
    Ok(())
}

/// Builds in `source` itself, as `make M=` does, and returns the modules in kbuild's order.
pub fn build_modules(kernel: &Kernel, tools: &Root, source: &Path) -> Result<Vec<PathBuf>> {
    let (mut make, headers) =
        match kernel.headers.as_ref().context("the kernel's build directory was not found")? {
            Headers::Own(tree) => (Command::new("make"), tree.clone()),
            Headers::Debian { usr, release } => {
                let toolchain = usr.join("toolchain");
                let path = env::var_os("PATH").unwrap_or_default();
                let mut make = Command::new(toolchain.join("make"));
                make.env("PATH", env::join_paths([toolchain].into_iter().chain(env::split_paths(&path)))?);
                make.env("TOOLS", tools.path()).env("HEADERS", usr).args([
                    "MAKE=make",
                    "CC=gcc",
                    "CONFIG_DEBUG_INFO_BTF_MODULES=",
                    "CONFIG_PAHOLE_VERSION=0",
                ]);
                (make, usr.join(format!("src/linux-headers-{release}")))
            }
        };
    for path in [source, &headers] {
        let is_plain = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "/._-+@~".contains(c));
        ensure!(
            path.to_str().is_some_and(is_plain),
            "kbuild cannot work with the spaces or signs in {}",
            path.display()
        );
    }
    ensure!(
        ["Kbuild", "Makefile"].iter().any(|name| source.join(name).exists()),
        "it has no Kbuild or Makefile"
    );

    let _lock = lock(source)?;
    make.arg("-sC")
        .arg(headers)
        .arg(format!("-j{}", thread::available_parallelism()?))
        .env_remove("MAKEFLAGS");
    make.arg(format!("M={}", source.display())).args(["CONFIG_INFINIBAND_EFA=m", "modules"]);
    let status = make.stdin(Stdio::null()).stdout(io::stderr()).status().context("cannot run make")?;
    ensure!(status.success(), "make failed");
    let order = fs::read_to_string(source.join("modules.order")).unwrap_or_default();
    ensure!(!order.trim().is_empty(), "its Makefile has nothing in obj-m");
    Ok(order.lines().map(|object| source.join(object).with_extension("ko")).collect())
}
