//! A guest's GPUs: ivshmem devices, and the module that exports their memory.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::{fs, io};

use rustix::fs::MemfdFlags;

use crate::server::GPU_MEMORY_NAME;

/// Each GPU has this much memory. A card behind an IOMMU maps all of it for each MR.
const MEMORY_BYTES: u64 = 256 << 20;

/// Writes the module's source under the current directory, and returns its folder.
pub fn module_source() -> io::Result<PathBuf> {
    let directory = std::path::absolute("gpu-module")?;
    fs::create_dir(&directory)?;
    fs::write(directory.join("softefa_gpu.c"), include_str!("../../guest-gpu/softefa_gpu.c"))?;
    fs::write(directory.join("Kbuild"), "obj-m := softefa_gpu.o\n")?;
    Ok(directory)
}

/// Returns QEMU's options for a GPU, and the descriptor that QEMU must inherit.
pub fn device(index: usize) -> io::Result<([String; 4], OwnedFd)> {
    let memory = rustix::fs::memfd_create(GPU_MEMORY_NAME, MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&memory, MEMORY_BYTES)?;
    let backend = format!(
        "memory-backend-file,id=gpu{index},mem-path=/proc/self/fd/{},size={MEMORY_BYTES},share=on",
        memory.as_raw_fd()
    );
    Ok((["-object".into(), backend, "-device".into(), format!("ivshmem-plain,memdev=gpu{index}")], memory))
}
