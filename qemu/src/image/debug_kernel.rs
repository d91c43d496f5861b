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

use super::apt::{Apt, BACKPORTS};
use super::cache::lock;
use super::kernel::{Headers, Kernel, series_of};
use super::toolchain::{Toolchain, require_plain, run_step};
use super::{Cache, Root, output_of};

const CONFIG: &str = include_str!("debug.config");
const DRIVER: &str = "drivers/infiniband/hw/efa";
/// The build directory has this file once the kernel is whole.
const FINISHED: &str = "finished";
/// The kernel has only brief debug information, which is quicker to build, and modules have all of it.
const MODULE_SETTINGS: &[&str] = &["CFLAGS_MODULE=-femit-struct-debug-detailed=any -fvar-tracking"];
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

/// `own_source` is the user's tree, which is left as it is.
pub fn find(own_source: Option<&Path>, cache: &Cache, tools: &Root) -> Result<Kernel> {
    let source = own_source.map_or_else(|| debian_source(cache, tools), |it| Ok(it.into()))?;
    ensure!(source.join(DRIVER).is_dir(), "{} is not Linux's source, which has {DRIVER}", source.display());
    ensure!(
        !source.join(".config").exists(),
        "{} has been built in place; boot its image with --kernel, or run `make mrproper` there",
        source.display()
    );
    require_plain(&source)?;
    let toolchain = Toolchain::complete(cache)?;
    let name = format!("kernel-debug-{:016x}", fingerprint((source.canonicalize()?, CONFIG)));
    let tree = cache.entry(&name, |draft| Ok(fs::write(draft.join("wanted.config"), CONFIG)?))?;
    let headers = Headers { tree, toolchain, settings: MODULE_SETTINGS };
    let _lock = lock(&headers.tree)?;
    if own_source.is_some() || !headers.tree.join(FINISHED).exists() {
        build(&source, &headers, tools)?;
    }
    let modules = Some(headers.tree.join("installed/lib/modules").join(release_of(&headers.tree)?));
    Ok(Kernel { image: headers.tree.join("vmlinux"), modules, headers: Some(headers), is_debug: true })
}

fn release_of(tree: &Path) -> Result<String> {
    Ok(fs::read_to_string(tree.join("include/config/kernel.release"))?.trim().into())
}

fn debian_source(cache: &Cache, tools: &Root) -> Result<PathBuf> {
    let fill = |draft: &Path| {
        say("preparing Linux's source");
        let apt = Apt::new(draft)?;
        let series = series_of(&apt.field(&format!("linux-image-amd64/{BACKPORTS}"), "Version")?);
        let package = tempfile::tempdir_in(draft)?;
        apt.unpack(&[&format!("linux-source-{series}/{BACKPORTS}")], package.path())?;
        let mut xz = tools.command("usr/bin/xz");
        xz.args(["-dc", "-T0"]).arg(package.path().join(format!("usr/src/linux-source-{series}.tar.xz")));
        let mut xz = xz.stdout(Stdio::piped()).spawn()?;
        tar::Archive::new(xz.stdout.as_mut().expect("it is piped")).unpack(draft)?;
        drop(xz.stdout.take());
        xz.wait()?;
        Ok(fs::rename(draft.join(format!("linux-source-{series}")), draft.join("linux"))?)
    };
    Ok(cache.entry("linux-source.1", fill).context("cannot get Linux's source")?.join("linux"))
}

fn build(source: &Path, Headers { tree, toolchain, settings }: &Headers, tools: &Root) -> Result<()> {
    let make = || -> Result<Command> {
        let mut make = toolchain.make(source)?;
        make.arg(format!("O={}", tree.display())).args(*settings);
        Ok(make)
    };
    if !tree.join(".config").exists() {
        say(format_args!("building a debug kernel in {}; this happens once", tree.display()));
        let wanted = format!("KCONFIG_ALLCONFIG={}", tree.join("wanted.config").display());
        run_step(make()?.args(["-s", &wanted, "allnoconfig"]))?;
    }
    // Counting the lines of the whole kernel would slow it down.
    let objects = fs::read_dir(source.join(DRIVER))?.flatten().map(|it| PathBuf::from(it.file_name()));
    let profiled = objects.filter(|it| it.extension().is_some_and(|it| it == "c"));
    let profiled = profiled.map(|it| format!("GCOV_PROFILE_{}=y", it.with_extension("o").display()));
    run_with_progress(make()?.args(profiled).args(["vmlinux", "modules"]))?;

    let (release, installed) = (release_of(tree)?, tree.join("installed"));
    let modules = installed.join("lib/modules").join(&release);
    fs::create_dir_all(&modules)?;
    for object in fs::read_to_string(tree.join("modules.order"))?.lines() {
        let module = tree.join(object).with_extension("ko");
        fs::copy(&module, modules.join(module.file_name().unwrap_or_default()))?;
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
