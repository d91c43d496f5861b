//! Debian roots: the guests' own, whose tools the host borrows, and one for QEMU.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use softefa_os::stderr::say;

use super::apt::{Apt, BACKPORTS, STABLE};
use super::{Arch, Cache, output_of};

const PACKAGES: &str = "?essential busybox iproute2 kmod mawk netbase pciutils procps \
    ibverbs-providers ibverbs-utils libfabric-bin libibverbs-dev librdmacm-dev perftest python3-pyverbs \
    gcc libc6-dev libdw1t64 libelf1t64 make virtiofsd xz-utils zstd";
/// The packages' scripts or a full init system would have made these links.
const LINKS: [(&str, &str); 7] = [
    ("usr/bin/awk", "mawk"),
    ("usr/bin/cc", "gcc"),
    ("usr/bin/which", "which.debianutils"),
    ("usr/bin/ping", "busybox"),
    ("usr/bin/vi", "busybox"),
    ("usr/sbin/reboot", "../bin/busybox"),
    ("usr/sbin/poweroff", "../bin/busybox"),
];

#[derive(Clone)]
pub struct Root(pub(super) PathBuf);

impl Root {
    pub fn for_guests(cache: &Cache, arch: Arch) -> Result<Self> {
        let tools = arch.is_foreign().then(|| Self::for_guests(cache, Arch::HOST)).transpose()?;
        let fill = |draft: &Path| {
            let place = cache.path().display();
            say(format_args!("preparing a Debian 13 root for {arch} in {place}; this happens once"));
            let packages: Vec<_> = PACKAGES.split_whitespace().collect();
            Apt::new(draft, &[arch])?.unpack_with_dependencies(STABLE, &packages, draft)?;
            let root = Self(draft.into());
            root.configure(tools.as_ref().unwrap_or(&root))
        };
        cache.entry(&arch.entry("debian13.1"), fill).map(Self).context("cannot prepare the guests' root")
    }

    fn configure(&self, tools: &Self) -> Result<()> {
        for (link, target) in LINKS {
            symlink(target, self.0.join(link))?;
        }
        for name in ["passwd", "group"] {
            fs::copy(
                self.0.join(format!("usr/share/base-passwd/{name}.master")),
                self.0.join("etc").join(name),
            )?;
        }
        // An emulated CPU takes many seconds to compile what Python imports.
        let mut python = tools.command("usr/bin/python3");
        python.env("PYTHONHOME", tools.0.join("usr")).env_remove("PYTHONPYCACHEPREFIX").args([
            "-m",
            "compileall",
            "-qq",
        ]);
        output_of(python.arg(self.0.join("usr/lib/python3.13"))).map(drop)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Runs a program of the root on the host, through the root's own loader and libraries.
    pub fn command(&self, program: &str) -> Command {
        let libraries = self.0.join(Arch::HOST.libraries());
        let mut command = Command::new(libraries.join(Arch::HOST.loader()));
        command.arg("--library-path").args([libraries, self.0.join(program)]);
        command
    }

    /// Returns the contents of a file that xz or zstd has packed.
    pub fn decompress(&self, file: &Path) -> Result<Vec<u8>> {
        let tool = if file.extension() == Some(OsStr::new("xz")) { "usr/bin/xz" } else { "usr/bin/zstd" };
        output_of(self.command(tool).arg("-dc").arg(file))
            .with_context(|| format!("cannot unpack {}", file.display()))
    }
}

pub struct Qemu {
    program: &'static str,
    /// This is `None` for the host's own QEMU.
    backport: Option<Root>,
}

impl Qemu {
    pub fn find(cache: &Cache, arch: Arch) -> Result<Self> {
        let program = arch.choose("qemu-system-x86_64", "qemu-system-aarch64");
        let devices = output_of(Command::new(program).args(["-device", "help"])).unwrap_or_default();
        if String::from_utf8_lossy(&devices).contains("\"vfio-user-pci\"") {
            return Ok(Self { program, backport: None });
        }
        let fill = |draft: &Path| {
            say("preparing QEMU, since this machine has none with vfio-user");
            let packages =
                arch.choose::<&[_]>(&["qemu-system-x86"], &["qemu-system-arm", "qemu-efi-aarch64"]);
            Apt::new(draft, &[Arch::HOST])?.unpack_with_dependencies(BACKPORTS, packages, draft)
        };
        let root = cache.entry(&arch.built_entry("qemu.1"), fill).context("cannot prepare QEMU")?;
        Ok(Self { program, backport: Some(Root(root)) })
    }

    pub fn command(&self) -> Command {
        let Some(root) = &self.backport else { return Command::new(self.program) };
        let mut command = root.command(&format!("usr/bin/{}", self.program));
        command.env("QEMU_MODULE_DIR", root.0.join(Arch::HOST.libraries()).join("qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(root.0.join(firmware));
        }
        command
    }

    pub fn uefi_for_arm64(&self) -> PathBuf {
        self.backport
            .as_ref()
            .map_or(Path::new("/"), Root::path)
            .join("usr/share/qemu-efi-aarch64/QEMU_EFI.fd")
    }
}
