//! `--disk`: boots the user's own image, with its serial console on our streams.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Ending;
use super::vm::{ChildProcess, Machine};
use crate::Arch;

/// This is `QCOW_MAGIC` in QEMU's `block/qcow2.h`.
const QCOW2: &[u8] = b"QFI\xfb";

pub fn boot(machine: &Machine, image: &Path) -> Result<Ending> {
    let mut magic = Vec::new();
    File::open(image)
        .and_then(|it| it.take(4).read_to_end(&mut magic))
        .with_context(|| format!("cannot read {}", image.display()))?;
    let format = if magic == QCOW2 { "qcow2" } else { "raw" };
    let file = image.to_str().context("the image's path is not text")?.replace(',', ",,");
    let mut qemu = machine.command();
    // The guest's writes go to a temporary file. EC2's disks are NVMe too.
    qemu.args(["-drive", &format!("file.filename={file},format={format},if=none,id=disk,snapshot=on")])
        .env("TMPDIR", ".");
    qemu.args(["-device", "nvme,drive=disk,serial=softefa,bootindex=0"]);
    match machine.spec.arch {
        // The firmware then prints on the serial console too.
        Arch::X86_64 => qemu.args(["-machine", "graphics=off"]),
        Arch::Arm64 => qemu.arg("-bios").arg(machine.qemu.uefi_for_arm64()),
    };
    let status =
        ChildProcess::run_in_foreground(qemu.args(machine.card_options())).context("cannot start QEMU")?;
    ensure!(status.success(), "QEMU ended with {status}");
    Ok(Ending::Exited(0))
}
