//! A guest's kernel: one of Debian's with an efa.ko built for it, or the user's own.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use softefa_os::stderr::say;

use super::apt::{Apt, BACKPORTS, STABLE};
use super::module_build::run_kbuild;
use super::toolchain::{self, Toolchain};
use super::{Arch, Cache, Root, debug_kernel, output_of, word_after};

/// This is `ELFMAG` in `elf.h`.
const ELF: &[u8] = b"\x7fELF";

// A bzImage starts with `struct boot_params` (`asm/bootparam.h`), whose `hdr` has fields at these offsets.
const SETUP_SECTS: usize = 0x1f1;
const JUMP: usize = 0x200;
const HEADER: usize = 0x202;
const KERNEL_VERSION: usize = 0x20e;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR_BYTES: usize = 512;
/// An Image has `ARM64_IMAGE_MAGIC` (`asm/image.h`) at this offset.
const ARM64_MAGIC: (usize, &[u8]) = (0x38, b"ARMd");

#[derive(Clone, Serialize, Deserialize)]
pub enum KernelChoice {
    Latest,
    /// This is the same with pages of 16 KiB, which only arm64 has.
    Latest16k,
    /// This is Linux 6.12, which Debian 13 came with.
    Stable,
    File(OsString),
    Debug(Source),
}

/// What a debug kernel is built from.
#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Latest,
    Stable,
    Tree(OsString),
}

pub struct Kernel {
    pub image: PathBuf,
    /// This file has the kernel's symbols, if any does.
    pub symbols: PathBuf,
    /// This directory has a `modules.dep`.
    pub modules: Option<PathBuf>,
    pub headers: Option<Headers>,
    /// It has KASAN, kmemleak, gcov and symbols.
    pub is_debug: bool,
}

/// What modules are built against.
pub struct Headers {
    pub tree: PathBuf,
    pub toolchain: Toolchain,
    /// These are more arguments for `make`.
    pub settings: &'static [&'static str],
}

impl Kernel {
    pub fn find(
        choice: &KernelChoice,
        arch: Arch,
        cache: &Cache,
        tools: &Root,
        guest_root: &Path,
    ) -> Result<Self> {
        let (name, suite, variant) = match choice {
            KernelChoice::Latest => ("kernel-latest.1", BACKPORTS, ""),
            KernelChoice::Latest16k => ("kernel-latest-16k.1", BACKPORTS, "-16k"),
            KernelChoice::Stable => ("kernel-6.12.1", STABLE, ""),
            KernelChoice::Debug(source) => {
                return debug_kernel::find(source, arch, cache, tools).context("cannot build a debug kernel");
            }
            KernelChoice::File(path) => {
                return Self::own(path.as_ref(), arch, guest_root)
                    .with_context(|| format!("cannot boot {}", path.display()));
            }
        };
        let compiler = toolchain::compiler_root(cache, arch)?;
        let flavour = format!("{}{variant}", arch.in_debian());
        let fill = |draft: &Path| prepare(suite, &flavour, arch, draft, tools, &compiler);
        let entry = cache.entry(&arch.built_entry(name), fill).context("cannot prepare the kernel")?;
        Self::debian(&entry, arch, &compiler)
    }

    fn debian(entry: &Path, arch: Arch, compiler: &Root) -> Result<Self> {
        let usr = entry.join("usr");
        let release = fs::read_to_string(entry.join("release"))?;
        let modules = Some(usr.join("lib/modules").join(&release));
        let tree = usr.join(format!("src/linux-headers-{release}"));
        let headers =
            Some(Headers { tree, toolchain: Toolchain::debian(compiler, &usr, arch), settings: &[] });
        let image = entry.join(arch.choose("vmlinux", "Image"));
        Ok(Self { symbols: image.clone(), image, modules, headers, is_debug: false })
    }

    /// Opens the user's kernel. Its modules may be installed beside it or above it, in the guest's root, or
    /// on the host.
    fn own(image: &Path, arch: Arch, guest_root: &Path) -> Result<Self> {
        let bytes = fs::read(image)?;
        let release = release_of(&bytes, arch).context(arch.choose(
            "it is neither a bzImage nor a vmlinux for x86-64",
            "it is not an uncompressed Image for arm64",
        ))?;
        let installed = image.ancestors().chain([guest_root]).flat_map(|prefix| {
            ["lib/modules", "usr/lib/modules"].map(|within| prefix.join(within).join(release))
        });
        let modules = image
            .parent()
            .map(PathBuf::from)
            .into_iter()
            .chain(installed)
            .find(|it| it.join("modules.dep").exists());
        let trees =
            image.ancestors().map(PathBuf::from).chain(modules.iter().map(|modules| modules.join("build")));
        let headers = trees.into_iter().find(|tree| tree.join("Module.symvers").exists());
        let headers = headers.map(|tree| Headers { tree, toolchain: Toolchain::Host, settings: &[] });
        if modules.is_none() {
            say(format_args!(
                "found no lib/modules/{release} with a modules.dep, so the kernel's drivers must be built in"
            ));
        }
        Ok(Self { image: image.into(), symbols: image.into(), modules, headers, is_debug: false })
    }

    pub fn headers(&self) -> Result<&Headers> {
        self.headers.as_ref().context("the kernel's build directory was not found")
    }
}

fn is_arm64_image(image: &[u8]) -> bool {
    image.get(ARM64_MAGIC.0..).is_some_and(|it| it.starts_with(ARM64_MAGIC.1))
}

fn release_of(image: &[u8], arch: Arch) -> Option<&str> {
    if arch.choose(image.starts_with(ELF), is_arm64_image(image)) {
        let mut banners = memchr::memmem::find_iter(image, "Linux version ")
            .filter_map(|at| word_after(&image[at..], "version "));
        return banners.find(|release| release.starts_with(|c: char| c.is_ascii_digit()));
    }
    let pointer = u16::from_le_bytes(*image.get(KERNEL_VERSION..)?.first_chunk()?);
    word_after(image.get(JUMP + usize::from(pointer)..)?, "")
        .filter(|_| arch == Arch::X86_64 && image[HEADER..].starts_with(b"HdrS"))
}

/// Returns the compressed vmlinux in a bzImage, without the length that ends it.
fn payload_of(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTS)?) + 1) * SECTOR_BYTES + word(PAYLOAD_OFFSET)?;
    image.get(start..start + word(PAYLOAD_LENGTH)?.checked_sub(4)?)
}

pub fn series_of(version: &str) -> String {
    version.split(['.', '-']).take(2).collect::<Vec<_>>().join(".")
}

fn prepare(
    suite: &str,
    flavour: &str,
    arch: Arch,
    draft: &Path,
    tools: &Root,
    compiler: &Root,
) -> Result<()> {
    say("preparing a kernel, with efa.ko built from its source");
    let apt = Apt::new(draft, &[arch, Arch::HOST])?;
    let meta = format!("linux-image-{flavour}/{suite}");
    let depends = apt.field(&meta, "Depends")?;
    let version = apt.field(&meta, "Version")?;
    let release = depends.split([' ', ',']).find_map(|name| name.strip_prefix("linux-image-"));
    let release = release.context("the mirror's kernel is packaged in an unknown way")?;
    let abi = release.trim_end_matches(&format!("-{flavour}"));
    let series = series_of(&version);
    // Which of these exist depends on the version.
    let names =
        ["image", "base", "binary", "modules", "headers"].map(|part| format!("linux-{part}-{release}"));
    let names = names.into_iter().chain([
        format!("linux-headers-{abi}-common"),
        format!("linux-kbuild-{abi}:{}", Arch::HOST.in_debian()),
    ]);
    let mut packages: Vec<_> = names.filter(|name| apt.field(name, "Version").is_ok()).collect();
    // A mirror may have dropped this version's source for that of a later fix.
    let mut sources =
        [format!("linux-source-{series}={version}"), format!("linux-source-{series}/{suite}")].into_iter();
    packages.push(
        sources
            .find(|name| apt.field(name, "Version").is_ok())
            .context("the mirror lacks the kernel's source")?,
    );
    apt.unpack(&packages.iter().map(String::as_str).collect::<Vec<_>>(), draft)?;
    fs::write(draft.join("release"), release)?;

    let modules = draft.join("usr/lib/modules").join(release);
    let images = [modules.join("vmlinuz"), draft.join(format!("boot/vmlinuz-{release}"))];
    let image = images.iter().find_map(|path| fs::read(path).ok()).context("its package has no vmlinuz")?;
    if arch == Arch::Arm64 {
        ensure!(is_arm64_image(&image), "its vmlinuz is not an Image");
        fs::write(draft.join("Image"), image)?;
    } else {
        // Unpacking it here saves an emulated CPU seconds at each boot.
        let packed = draft.join("vmlinux.zst");
        fs::write(&packed, payload_of(&image).context("its vmlinuz is not a bzImage")?)?;
        fs::write(draft.join("vmlinux"), tools.decompress(&packed)?)?;
        fs::remove_file(packed)?;
    }

    say(format_args!("  building efa.ko for {release}"));
    let archive = draft.join(format!("usr/src/linux-source-{series}.tar.xz"));
    let source = draft.join("efa");
    extract_directory(tools, &archive, &format!("linux-source-{series}/drivers/infiniband/hw/efa"), &source)?;
    fs::remove_file(archive)?;
    toolchain::adapt_headers(&draft.join("usr"), release, abi, arch)?;
    let build_dir = tempfile::tempdir()?;
    output_of(Command::new("cp").arg("-rT").args([&source, build_dir.path()]))?;
    fs::create_dir(modules.join("updates"))?;
    for module in run_kbuild(Kernel::debian(draft, arch, compiler)?.headers()?, build_dir.path())? {
        fs::copy(module, modules.join("updates/efa.ko"))?;
    }
    output_of(tools.command("usr/sbin/depmod").arg("--basedir").arg(draft.join("usr")).arg(release)).map(drop)
}

/// Stops at the end of the directory, which is long before the end of the archive.
fn extract_directory(tools: &Root, archive: &Path, directory: &str, into: &Path) -> Result<()> {
    let mut xz = tools
        .command("usr/bin/xz")
        .arg("-dc")
        .arg(archive)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut stream = BufReader::new(xz.stdout.take().expect("it is piped"));
    ensure!(!stream.fill_buf()?.is_empty(), "cannot unpack {}", archive.display());
    fs::create_dir(into)?;
    let mut found = false;
    for entry in tar::Archive::new(stream).entries()? {
        let mut entry = entry?;
        match entry.path()?.into_owned() {
            path if path.parent() == Some(directory.as_ref()) => {
                entry.unpack(into.join(path.file_name().unwrap_or_default()))?;
                found = true;
            }
            _ if found => break,
            _ => {}
        }
    }
    xz.wait()?;
    if !found {
        bail!("the kernel's source has no {directory}");
    }
    Ok(())
}
