//! Builds a small kernel with the tools that find bugs, from Debian's source or from the user's.
//!
//! The build stays in the cache, so one that was interrupted goes on, and an edit costs only what it touches.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use softefa_fabric::telemetry::fingerprint;
use softefa_os::stderr::say;

use super::apt::{Apt, BACKPORTS, STABLE};
use super::cache::lock;
use super::kernel::{Headers, Kernel, Source, series_of};
use super::toolchain::{Toolchain, build_tools, require_plain, run_step};
use super::{Arch, Cache, Root, output_of};

const CONFIG: &str = include_str!("debug.config");
const MORE_FOR_ARM64: &str = include_str!("debug-arm64.config");
const DRIVER: &str = "drivers/infiniband/hw/efa";
/// The build directory has this file once the kernel is whole.
const FINISHED: &str = "finished";
/// The kernel has only brief debug information, which is quicker to build, and modules have all of it.
const MODULE_SETTINGS: &[&str] = &["CFLAGS_MODULE=-femit-struct-debug-detailed=any -fvar-tracking"];
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

pub fn find(choice: &Source, arch: Arch, cache: &Cache, tools: &Root) -> Result<Kernel> {
    let source = match choice {
        Source::Latest => debian_source("linux-source-latest.1", BACKPORTS, cache, tools)?,
        Source::Stable => debian_source("linux-source-6.12.1", STABLE, cache, tools)?,
        Source::Tree(path) => path.into(),
    };
    ensure!(source.join(DRIVER).is_dir(), "{} is not Linux's source, which has {DRIVER}", source.display());
    ensure!(
        !source.join(".config").exists(),
        "{} has been built in place; boot its image with --kernel, or run `make mrproper` there",
        source.display()
    );
    require_plain(&source)?;
    let build_tools = build_tools(cache, arch)?;
    let toolchain = Toolchain::debian(&build_tools, &build_tools.path().join("usr"), arch);
    let config = [CONFIG, arch.choose("", MORE_FOR_ARM64)].concat();
    let name =
        arch.built_entry(&format!("kernel-debug-{:016x}", fingerprint((source.canonicalize()?, &config))));
    let tree = cache.entry(&name, |draft| Ok(fs::write(draft.join("wanted.config"), config)?))?;
    let headers = Headers { tree, toolchain, settings: MODULE_SETTINGS };
    // With KASAN, the vmlinux of some versions cannot be booted directly.
    let image = headers.tree.join(arch.choose("arch/x86/boot/bzImage", "arch/arm64/boot/Image"));
    let _lock = lock(&headers.tree)?;
    if matches!(choice, Source::Tree(_)) || !headers.tree.join(FINISHED).exists() {
        build(&source, &headers, &image, tools)?;
    }
    let modules = Some(headers.tree.join("installed/lib/modules").join(release_of(&headers.tree)?));
    let symbols = headers.tree.join("vmlinux");
    Ok(Kernel { image, symbols, modules, headers: Some(headers), is_debug: true })
}

fn release_of(tree: &Path) -> Result<String> {
    Ok(fs::read_to_string(tree.join("include/config/kernel.release"))?.trim().into())
}

fn debian_source(entry: &str, suite: &str, cache: &Cache, tools: &Root) -> Result<PathBuf> {
    let fill = |draft: &Path| {
        say("preparing Linux's source");
        let apt = Apt::new(draft, &[Arch::HOST])?;
        let series =
            series_of(&apt.field(&format!("linux-image-{}/{suite}", Arch::HOST.in_debian()), "Version")?);
        let package = tempfile::tempdir_in(draft)?;
        apt.unpack(&[&format!("linux-source-{series}/{suite}")], package.path())?;
        let mut xz = tools.command("usr/bin/xz");
        xz.args(["-dc", "-T0"]).arg(package.path().join(format!("usr/src/linux-source-{series}.tar.xz")));
        let mut xz = xz.stdout(Stdio::piped()).spawn()?;
        tar::Archive::new(xz.stdout.as_mut().expect("it is piped")).unpack(draft)?;
        drop(xz.stdout.take());
        xz.wait()?;
        Ok(fs::rename(draft.join(format!("linux-source-{series}")), draft.join("linux"))?)
    };
    Ok(cache.entry(entry, fill).context("cannot get Linux's source")?.join("linux"))
}

fn build(
    source: &Path,
    Headers { tree, toolchain, settings }: &Headers,
    image: &Path,
    tools: &Root,
) -> Result<()> {
    let make = || -> Result<Command> {
        let mut make = toolchain.make(source)?;
        make.arg(format!("O={}", tree.display())).args(*settings);
        Ok(make)
    };
    if !tree.join(".config").exists() {
        say(format_args!("building a debug kernel in {}; this happens once", tree.display()));
        let wanted = format!("KCONFIG_ALLCONFIG={}", tree.join("wanted.config").display());
        run_step(make()?.args(["-s", &wanted, "allnoconfig"])).context("make cannot configure it")?;
    }
    // Counting the lines of the whole kernel would slow it down.
    let objects = fs::read_dir(source.join(DRIVER))?.flatten().map(|it| PathBuf::from(it.file_name()));
    let profiled = objects.filter(|it| it.extension().is_some_and(|it| it == "c"));
    let profiled = profiled.map(|it| format!("GCOV_PROFILE_{}=y", it.with_extension("o").display()));
    run_with_progress(make()?.args(profiled).args(image.file_name()).arg("modules"))?;

    let (release, installed) = (release_of(tree)?, tree.join("installed"));
    let modules = installed.join("lib/modules").join(&release);
    fs::create_dir_all(&modules)?;
    let mut built = Vec::new();
    for object in fs::read_to_string(tree.join("modules.order"))?.lines() {
        let module = tree.join(object).with_extension("ko");
        let copy = modules.join(module.file_name().unwrap_or_default());
        fs::copy(&module, &copy)?;
        built.push(copy);
    }
    // An edited `.config` may have dropped a module, or built it in.
    for file in fs::read_dir(&modules)?.flatten().map(|it| it.path()) {
        if file.extension().is_some_and(|it| it == "ko") && !built.contains(&file) {
            fs::remove_file(file)?;
        }
    }
    for list in ["modules.builtin", "modules.builtin.modinfo"] {
        fs::copy(tree.join(list), modules.join(list))?;
    }
    output_of(tools.command("usr/sbin/depmod").arg("--basedir").arg(installed).arg(release))?;
    Ok(fs::write(tree.join(FINISHED), "")?)
}

fn run_with_progress(make: &mut Command) -> Result<()> {
    let mut child = make.stdout(Stdio::piped()).spawn().context("cannot run make")?;
    let lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n').map_while(Result::ok);
    let mut shown_at = Instant::now();
    for (_, count) in lines.filter(|line| line.starts_with(b"  CC ")).zip(1..) {
        if shown_at.elapsed() > PROGRESS_INTERVAL {
            say(format_args!("  compiled {count} files, of about 1400 in a whole build"));
            shown_at = Instant::now();
        }
    }
    ensure!(child.wait()?.success(), "make failed");
    Ok(())
}
