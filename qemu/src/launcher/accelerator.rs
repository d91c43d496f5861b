//! Whether KVM works. In some virtual machines `/dev/kvm` opens, and guests then hang.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use serde::{Deserialize, Serialize};

use crate::image::{Arch, Cache, Kernel, Qemu};

/// If a boot takes longer than this, KVM is no better than emulation.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    /// Chooses by a trial boot, whose result is cached until the host boots again.
    pub(super) fn best(cache: &Cache, arch: Arch, qemu: &Qemu, kernel: &Kernel, is_stock: bool) -> Self {
        if arch.is_foreign() || File::options().read(true).write(true).open("/dev/kvm").is_err() {
            return Self::Tcg;
        }
        let file = cache.path().join("accelerator");
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let known = fs::read_to_string(&file).ok().and_then(|text| text.strip_prefix(&boot)?.parse().ok());
        known.unwrap_or_else(|| {
            let best = if boots_under_kvm(qemu, kernel).unwrap_or(false) { Self::Kvm } else { Self::Tcg };
            tracing::info!("a trial boot chose {best}");
            // Any other kernel may have failed the trial by itself.
            if is_stock || matches!(best, Self::Kvm) {
                let _ = fs::write(file, format!("{boot}{best}"));
            }
            best
        })
    }
}

/// With no root to mount, a kernel that has come all the way panics.
fn boots_under_kvm(qemu: &Qemu, kernel: &Kernel) -> io::Result<bool> {
    let (output, writer) = io::pipe()?;
    let mut command = qemu.command();
    command.args("-accel kvm -cpu max -smp 2 -m 512 -nodefaults -display none -serial stdio".split(' '));
    command.args(["-machine", Arch::HOST.machine(), "-kernel"]).arg(&kernel.image);
    command.args([
        "-append",
        &format!("{} {} quiet", Arch::HOST.console(), Arch::HOST.choose(super::vm::X86_OPTIONS, "")),
    ]);
    let mut trial = super::vm::ChildProcess::spawn(
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer),
    )?;
    drop(command);
    let (sender, verdict) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = BufReader::new(output).lines().map_while(Result::ok);
        let last = lines.find(|line| line.contains("Kernel panic") || line.contains("KVM internal error"));
        sender.send(last.is_some_and(|line| line.contains("Unable to mount root")))
    });
    let works = verdict.recv_timeout(TRIAL_TIMEOUT).unwrap_or(false);
    trial.kill();
    Ok(works)
}
