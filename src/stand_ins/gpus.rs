//! `--gpus`: writes the stand-ins for NVIDIA's software into a directory, and leads programs to them.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use softefa_fabric::control::Client;
use softefa_fabric::topology::NodeName;
use softefa_os::public_files::write_public_file;

use super::nvidia_smi;
use crate::scratch::Scratch;

/// This library loads all the others, so that they win over any that an RPATH would find.
pub const PRELOAD: &str = "lib/softefa-gpus.so";
const STAND_IN: &str = "libcuda.so.1";

macro_rules! built {
    ($name:literal) => {
        ($name, include_bytes!(concat!(env!("SOFTEFA_LIBRARIES"), "/", $name)))
    };
}

const LIBRARIES: [(&str, &[u8]); 7] = [
    (STAND_IN, built!("libsoftefa_cuda.so").1),
    built!("softefa-gpus.so"),
    built!("libcudart.so.11.0"),
    built!("libcudart.so.12"),
    built!("libcudart.so.13"),
    built!("libnvidia-ml.so.1"),
    built!("libgdrapi.so.2"),
];
/// A linker looks for these names.
const LINKS: [&str; 4] = ["libcuda.so", "libcudart.so", "libnvidia-ml.so", "libgdrapi.so"];

fn install_libraries(directory: &Path) -> io::Result<()> {
    let directory = directory.join("lib");
    LIBRARIES.iter().try_for_each(|(name, bytes)| write_public_file(&directory.join(name), bytes))?;
    let mut missing = LINKS.iter().map(|name| directory.join(name)).filter(|link| !link.exists());
    missing.try_for_each(|link| symlink(STAND_IN, link))
}

pub fn install_for_run(scratch: &Scratch) -> Result<()> {
    scratch.stand_in_for(nvidia_smi::NAME)?;
    install_libraries(scratch.path()).context("cannot write the stand-in for CUDA")
}

pub fn smi_in(directory: &Path) -> PathBuf {
    directory.join("bin").join(nvidia_smi::NAME)
}

/// A container cannot follow a link to this program, so it gets a copy.
pub fn install_for_containers(directory: &Path) -> io::Result<()> {
    install_libraries(directory)?;
    write_public_file(&smi_in(directory), fs::read("/proc/self/exe")?)?;
    fs::set_permissions(smi_in(directory), fs::Permissions::from_mode(0o555))
}

pub fn has_gpus(client: &mut Client, node: &NodeName) -> Result<bool> {
    Ok(client.instance(node)?.gpus().next().is_some())
}

pub fn require_some(is_met: bool) -> Result<()> {
    ensure!(is_met, "--gpus needs an instance type that has some, such as --instance p5en.48xlarge");
    Ok(())
}
