//! Builds the preloaded library and the CUDA stand-in, which the command embeds and must never link.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Everything that the two libraries are built from.
const INPUTS: [&str; 8] =
    ["Cargo.toml", "Cargo.lock", "cuda", "device-model", "fabric", "os", "rdma-core-shim", "verbs"];

fn main() {
    let target_dir = PathBuf::from(variable("OUT_DIR")).join("shim");
    let built = target_dir.join(variable("TARGET")).join("shim");
    let [shim, cuda] = ["libsoftefa_shim.so", "libsoftefa_cuda.so"].map(|name| built.join(name));
    if cfg!(clippy) {
        // Clippy makes no program and has an output directory of its own, so empty files will do.
        println!("cargo::rerun-if-changed=build.rs");
        fs::create_dir_all(&built).expect("cannot make the output directory");
        for library in [&shim, &cuda] {
            fs::write(library, []).expect("cannot write to the output directory");
        }
    } else {
        build_libraries(&target_dir);
    }

    let mut digest = DefaultHasher::new();
    digest.write(&fs::read(&shim).expect("cannot read the shim"));
    println!("cargo::rustc-env=SOFTEFA_SHIM_PATH={}", shim.display());
    println!("cargo::rustc-env=SOFTEFA_CUDA_PATH={}", cuda.display());
    println!("cargo::rustc-env=SOFTEFA_SHIM_DIGEST={:016x}", digest.finish());
}

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets it for build scripts")
}

/// The libraries are always optimised, because a debug data path is too slow to be of use.
fn build_libraries(target_dir: &Path) {
    for input in INPUTS {
        println!("cargo::rerun-if-changed={input}");
    }
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", "softefa-rdma-core-shim", "--package", "softefa-cuda"])
        .args(["--profile", "shim"])
        .args(["--target", &variable("TARGET"), "--target-dir"])
        .arg(target_dir)
        // The outer build holds the lock on its own build directory.
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "the shim did not build");
}
