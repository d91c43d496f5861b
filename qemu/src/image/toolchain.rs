//! Debian's compiler and build tools, run from the cache and not installed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use softefa_os::stderr::say;

use super::apt::{Apt, STABLE};
use super::{Arch, Cache, Root};

const TOOLS: [&str; 9] = ["ar", "as", "gcov", "ld", "nm", "objcopy", "objdump", "readelf", "strip"];
const BUILD_PACKAGES: [&str; 9] =
    ["base-files", "bc", "bison", "cmake", "flex", "gcc", "libc6-dev", "libelf-dev", "make"];
/// Every `make` gets these settings, even one that a project's own script starts.
const MAKE_SETTINGS: &str = "MAKE=make CC=gcc HOSTCC=hostcc HOSTPKG_CONFIG=false \
                             CONFIG_DEBUG_INFO_BTF_MODULES= CONFIG_PAHOLE_VERSION=0";

#[derive(Clone)]
pub enum Toolchain {
    Host,
    /// The programs are in `root`, and the scripts that start them in `usr/toolchain`.
    Debian {
        root: PathBuf,
        usr: PathBuf,
        target: Arch,
    },
}

impl Toolchain {
    pub fn debian(tools: &Root, usr: &Path, target: Arch) -> Self {
        Self::Debian { root: tools.path().into(), usr: usr.into(), target }
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).env_remove("MAKEFLAGS");
        if let Self::Debian { root, usr, target } = self {
            let mut path = OsString::from(usr.join("toolchain"));
            path.extend([":".into(), env::var_os("PATH").unwrap_or_default()]);
            command.env("PATH", path).env("TOOLS", root).env("HEADERS", usr);
            // These are for the user's own builds.
            for name in ["ARCH", "CROSS_COMPILE", "LLVM", "KBUILD_OUTPUT", "KCONFIG_CONFIG"] {
                command.env_remove(name);
            }
            if target.is_foreign() {
                command.env("ARCH", target.to_string());
            }
            // CMake empties `MAKEFLAGS`.
            command.env("GNUMAKEFLAGS", format!("-- {MAKE_SETTINGS}"));
            command.env("M4", usr.join("toolchain/m4")).env("BISON_PKGDATADIR", root.join("usr/share/bison"));
        }
        command
    }

    /// Returns a `make` that works in `directory`, on all cores.
    pub fn make(&self, directory: &Path) -> Result<Command> {
        require_plain(directory)?;
        let mut make = self.command("make");
        make.arg("-C").arg(directory).arg(format!("-j{}", thread::available_parallelism()?));
        Ok(make)
    }
}

/// Returns the root that has the compiler and binutils for `target`.
pub fn compiler_root(cache: &Cache, target: Arch) -> Result<Root> {
    if target.is_foreign() { build_tools(cache, target) } else { Root::for_guests(cache, target) }
}

/// Returns the tools for a whole kernel and for CMake. A module needs only those of [`compiler_root`].
pub fn build_tools(cache: &Cache, target: Arch) -> Result<Root> {
    let fill = |draft: &Path| {
        say(format_args!("preparing the tools that build kernels and CMake projects for {target}"));
        let compiler = format!("gcc-{}", target.triplet().replace('_', "-"));
        let packages = [&BUILD_PACKAGES[..], &[&compiler]].concat();
        Apt::new(draft, &[Arch::HOST])?.unpack_with_dependencies(STABLE, &packages, draft)?;
        let scripts = draft.join("usr/toolchain");
        write_compiler(&scripts, target)?;
        write_compiler(&scripts.join("host"), Arch::HOST)?;
        for name in ["bc", "bison", "flex", "m4"] {
            write_wrapper(&scripts.join(name), &format!("\"$TOOLS/usr/bin/{name}\""))?;
        }
        // The programs that kbuild makes for itself need the root's C library too.
        let (libraries, loader) = (format!("\"$TOOLS/{}\"", Arch::HOST.libraries()), Arch::HOST.loader());
        Ok(write_script(
            &scripts.join("hostcc"),
            &format!(
                "\"${{0%/*}}/host/gcc\" --sysroot=\"$TOOLS\" -fno-use-linker-plugin \
                 -Wl,--dynamic-linker={libraries}/{loader} \
                 -Wl,--disable-new-dtags,-rpath={libraries},-rpath-link={libraries}"
            ),
        )?)
    };
    cache
        .entry(&target.built_entry("build-tools.1"), fill)
        .map(Root)
        .context("cannot prepare the build tools")
}

pub fn require_plain(path: &Path) -> Result<()> {
    let is_plain = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "/._-+@~".contains(c));
    ensure!(
        path.to_str().is_some_and(is_plain),
        "kbuild cannot work with the spaces or signs in {}",
        path.display()
    );
    Ok(())
}

/// Runs a step of a build, whose messages go to stderr.
pub fn run_step(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.stdout(io::stderr()).status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}

fn write_script(path: &Path, command: &str) -> io::Result<()> {
    fs::write(path, format!("#!/bin/sh\nexec {command} \"$@\"\n"))?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// Writes a script that runs `program` with the libraries of the root that the build names.
fn write_wrapper(path: &Path, program: &str) -> io::Result<()> {
    let libraries = format!("\"$TOOLS/{}\"", Arch::HOST.libraries());
    write_script(path, &format!("{libraries}/{} --library-path {libraries} {program}", Arch::HOST.loader()))
}

fn write_compiler(scripts: &Path, target: Arch) -> io::Result<()> {
    let triplet = target.triplet();
    fs::create_dir(scripts)?;
    for name in TOOLS {
        for alias in [name, &format!("{triplet}-{name}")] {
            write_wrapper(&scripts.join(alias), &format!("\"$TOOLS/usr/bin/{triplet}-{name}\""))?;
        }
    }
    let gcc = if target.is_foreign() { "gcc-cross" } else { "gcc" };
    for name in ["cc1", "collect2"] {
        write_wrapper(&scripts.join(name), &format!("\"$TOOLS/usr/libexec/{gcc}/{triplet}/14/{name}\""))?;
    }
    write_wrapper(&scripts.join("make"), "\"$TOOLS/usr/bin/make\"")?;
    write_wrapper(&scripts.join("gcc"), &format!("\"$TOOLS/usr/bin/{triplet}-gcc\" -B \"${{0%/*}}\""))
}

/// Makes the unpacked headers work from wherever they are, on any host.
pub fn adapt_headers(usr: &Path, release: &str, abi: &str, target: Arch) -> Result<()> {
    let makefile = usr.join(format!("src/linux-headers-{release}/Makefile"));
    let text = fs::read_to_string(&makefile)?.replace("/usr/src/", "$(HEADERS)/src/");
    fs::write(makefile, text)?;
    wrap_programs(&usr.join(format!("lib/linux-kbuild-{abi}")))?;
    Ok(write_compiler(&usr.join("toolchain"), target)?)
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
