//! Builds the preloaded library and the CUDA stand-in, which the command embeds and must never link.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Everything that the two libraries are built from.
const INPUTS: [&str; 8] =
    ["Cargo.toml", "Cargo.lock", "cuda", "device-model", "fabric", "os", "rdma-core-shim", "verbs"];

/// These libraries lead to the CUDA stand-in under NVIDIA's other sonames. A runtime comes with its version.
const STUBS: [(&str, Option<u32>); 5] = [
    ("libcudart.so.13", Some(13_000)),
    ("libcudart.so.12", Some(12_090)),
    ("libcudart.so.11.0", Some(11_080)),
    ("libnvidia-ml.so.1", None),
    ("libgdrapi.so.2", None),
];
const PRELOAD: &str = "softefa-gpus.so";

fn main() {
    let target_dir = PathBuf::from(variable("OUT_DIR")).join("shim");
    let built = target_dir.join(variable("TARGET")).join("shim");
    let [shim, cuda] = ["libsoftefa_shim.so", "libsoftefa_cuda.so"].map(|name| built.join(name));
    if cfg!(clippy) {
        // Clippy makes no program and has an output directory of its own, so empty files will do.
        println!("cargo::rerun-if-changed=build.rs");
        fs::create_dir_all(&built).expect("cannot make the output directory");
        let stubs = STUBS.iter().map(|(name, _)| *name).chain([PRELOAD]);
        for library in [shim.clone(), cuda].into_iter().chain(stubs.map(|name| built.join(name))) {
            fs::write(library, []).expect("cannot write to the output directory");
        }
    } else {
        build_libraries(&target_dir);
        link_stubs(&cuda);
        link_preload(&cuda);
    }

    let mut digest = DefaultHasher::new();
    digest.write(&fs::read(&shim).expect("cannot read the shim"));
    println!("cargo::rustc-env=SOFTEFA_SHIM_PATH={}", shim.display());
    println!("cargo::rustc-env=SOFTEFA_LIBRARIES={}", built.display());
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

fn compiler() -> Command {
    cc::Build::new().warnings(false).debug(false).get_compiler().to_command()
}

fn run_beside(stand_in: &Path, command: &mut Command) {
    let status = command.current_dir(stand_in.parent().expect("it is in a directory")).status();
    assert!(status.is_ok_and(|it| it.success()), "{command:?} has failed");
}

fn link_stubs(stand_in: &Path) {
    let nothing = ["-xc", "/dev/null", "-xnone"].map(String::from);
    for (name, version) in STUBS {
        let mut arguments = nothing.to_vec();
        if let Some(version) = version {
            // NVIDIA's runtime gives its symbols the version of its soname.
            let script = stand_in.with_file_name(format!("{name}.map"));
            fs::write(&script, format!("{name} {{ *; }};")).expect("cannot write to the output directory");
            arguments = vec![
                format!("{}/cuda/src/runtime.c", variable("CARGO_MANIFEST_DIR")),
                format!("-DVERSION={version}"),
                format!("-Wl,--version-script={}", script.display()),
                "-lc".into(),
            ];
        }
        arguments.push(stand_in.display().to_string());
        let mut link = compiler();
        link.args(["-shared", "-nostdlib", "-s", "-o", name, &format!("-Wl,-soname,{name}")]);
        run_beside(stand_in, link.arg("-Wl,-rpath,$ORIGIN,--no-as-needed,-z,noexecstack").args(arguments));
    }
}

/// glibc puts the libraries of an auxiliary filter before all that a program needs. musl, under which they
/// could not run, ignores them.
fn link_preload(stand_in: &Path) {
    run_beside(stand_in, compiler().args(["-c", "-xc", "/dev/null", "-o", "nothing.o"]));
    // Zig's compiler does not pass `--auxiliary` on, so packaging/build.sh names the linker behind it.
    let (mut link, prefix) = match env::var_os("SOFTEFA_ZIG") {
        Some(zig) => (Command::new(zig), ""),
        None => (compiler(), "-Wl,"),
    };
    link.arg(if prefix.is_empty() { "ld.lld" } else { "-nostdlib" }).args([
        "-shared",
        "-s",
        "-o",
        PRELOAD,
        "nothing.o",
    ]);
    let names = STUBS.iter().map(|(name, _)| *name).chain(["libcuda.so.1"]);
    link.args(names.map(|name| format!("{prefix}--auxiliary=$ORIGIN/{name}")));
    run_beside(stand_in, link.arg(format!("{prefix}-soname={PRELOAD}")));
}
