//! Builds the preloaded library and the CUDA stand-in, which the command embeds and must never link.

use std::env;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::Command;

fn main() {
    for input in ["Cargo.toml", "Cargo.lock", "cuda", "device-model", "fabric", "verbs", "rdma-core-shim"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let variable = |name| env::var(name).expect("cargo sets it for build scripts");
    let (target, target_dir) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("shim"));

    // Always optimised: a debug data path is too slow to be of use.
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", "softefa-rdma-core-shim", "--package", "softefa-cuda"])
        .args(["--profile", "shim"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        // The outer build's lock is on its build directory, and clippy checks the shim by itself.
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "the shim did not build");

    let library = target_dir.join(target).join("shim/libsoftefa_shim.so");
    let mut digest = DefaultHasher::new();
    digest.write(&std::fs::read(&library).expect("cannot read the shim"));
    println!("cargo::rustc-env=SOFTEFA_SHIM_PATH={}", library.display());
    println!("cargo::rustc-env=SOFTEFA_CUDA_PATH={}", library.with_file_name("libsoftefa_cuda.so").display());
    println!("cargo::rustc-env=SOFTEFA_SHIM_DIGEST={:016x}", digest.finish());
}
