//! The sandbox runs shell commands on a stack: not as root, with a time limit, and with their own
//! network, processes, `/tmp` and `/dev/shm`.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, PoisonError};

use serde_json::Value;
use tempfile::TempDir;

use crate::stack::{self, Stack};

const TIME_LIMIT_SECONDS: &str = "600";
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const NOBODY: &str = "65534";

/// The command and the sources are copied here, where any user can read them. A sandbox sees it as `/mnt`.
static STAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    let stage = stack::directory().join(format!("stage-{}", std::process::id()));
    let _ = fs::remove_dir_all(&stage);
    for directory in ["", "bin", "built"] {
        make_directory(&stage.join(directory), if directory == "built" { 0o777 } else { 0o755 });
    }
    stage_command(Path::new(env!("CARGO_BIN_EXE_softefa")), &stage.join("bin/softefa"));
    for sources in
        ["tests/programs", "tests/scripts", "tests/python", "tests/released", "examples", "docs", "packaging"]
    {
        stage_sources(&Path::new(SOURCE).join(sources), &stage);
    }
    stage
});

fn make_directory(path: &Path, mode: u32) {
    fs::create_dir(path).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn stage_sources(from: &Path, stage: &Path) {
    let copy = stage.join(from.file_name().unwrap());
    assert!(Command::new("cp").arg("-r").arg(from).arg(&copy).status().unwrap().success());
    assert!(Command::new("chmod").args(["-R", "a+rX"]).arg(&copy).status().unwrap().success());
}

fn stage_command(from: &Path, to: &Path) {
    fs::copy(from, to).unwrap();
    fs::set_permissions(to, Permissions::from_mode(0o755)).unwrap();
}

/// Puts a program on the sandbox's PATH.
pub fn stage(program: &Path, name: &str) {
    stage_command(program, &STAGE.join("bin").join(name));
}

/// Stages another build of the command, and returns the directory that has it in the sandbox.
#[allow(dead_code, reason = "only the benchmarks compare builds")]
pub fn stage_baseline(program: &Path) -> &'static str {
    make_directory(&STAGE.join("baseline"), 0o755);
    stage_command(program, &STAGE.join("baseline/softefa"));
    "/mnt/baseline"
}

pub fn stage_directory() -> &'static Path {
    &STAGE
}

pub fn clean_up() {
    let _ = fs::remove_dir_all(stack::directory().join(format!("stage-{}", std::process::id())));
}

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// This is what the script left in `/out/report.json`.
    report: Option<String>,
}

fn output_directory() -> TempDir {
    let out = tempfile::tempdir_in(&*STAGE).unwrap();
    fs::set_permissions(out.path(), Permissions::from_mode(0o777)).unwrap();
    out
}

/// Runs outside any sandbox, since a container engine must find the paths, or make namespaces of its own.
/// softefa itself still runs without root.
pub fn run_beside_docker(script: &str) -> Outcome {
    let (out, wrappers) = (output_directory(), output_directory());
    let unprivileged = if rustix::process::geteuid().is_root() {
        format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups")
    } else {
        "".into()
    };
    let wrapper = wrappers.path().join("softefa");
    fs::write(&wrapper, format!("#!/bin/sh\nexec {unprivileged} '{}/bin/softefa' \"$@\"\n", STAGE.display()))
        .unwrap();
    fs::set_permissions(wrapper, Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("timeout");
    command
        .args(["-k", "30", TIME_LIMIT_SECONDS, "bash", "-euo", "pipefail", "-c", script])
        .current_dir(out.path());
    command.env("PATH", format!("{}:{}", wrappers.path().display(), std::env::var("PATH").unwrap()));
    command.env("SOURCE", SOURCE).env("STAGE", &*STAGE).env("STACKS", stack::directory());
    command.env("SCRIPTS", STAGE.join("scripts"));
    outcome_of(&mut command, script, out.path())
}

/// Runs a file of `tests/scripts`. `words` is its path there and its arguments, as a shell would read them.
pub fn script(stack: Stack, words: &str) -> Outcome {
    run(stack, &format!("exec $SCRIPTS/{words}"))
}

/// Runs a line of bash, in which `$SCRIPTS` is the copy of `tests/scripts`.
pub fn run(stack: Stack, script: &str) -> Outcome {
    run_with(stack, &[], script)
}

/// Does what [`run`] does, with more options for bubblewrap.
pub fn run_with(stack: Stack, options: &[&str], script: &str) -> Outcome {
    let out = output_directory();
    let stacks = stack::directory();
    let conda = stack.prefix().map_or(String::new(), |prefix| prefix + "/bin:");

    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", TIME_LIMIT_SECONDS, "bwrap"]);
    command.args([
        "--unshare-net",
        "--unshare-pid",
        "--unshare-ipc",
        "--unshare-uts",
        "--hostname",
        "localhost",
        "--die-with-parent",
    ]);
    for directory in ["usr", "etc", "bin", "sbin", "lib", "lib64"] {
        command.arg("--ro-bind").arg(stack.root().join(directory)).arg(format!("/{directory}"));
    }
    command.args(["--ro-bind", "/sys", "/sys", "--proc", "/proc", "--dev", "/dev"]);
    for directory in ["/tmp", "/dev/shm"] {
        command.args(["--perms", "1777", "--tmpfs", directory]);
    }
    for parent in stacks.ancestors().collect::<Vec<_>>().into_iter().rev().skip(1) {
        command.args(["--perms", "0755", "--dir"]).arg(parent);
    }
    command.arg("--ro-bind").args([&stacks, &stacks]);
    command
        .arg("--bind")
        .arg(&*STAGE)
        .arg("/mnt")
        .arg("--bind")
        .arg(out.path())
        .args(["/out", "--chdir", "/out"]);
    command.args(options);
    if rustix::process::geteuid().is_root() {
        command.args([
            "/usr/bin/setpriv",
            "--reuid",
            NOBODY,
            "--regid",
            NOBODY,
            "--clear-groups",
            "--inh-caps=-all",
            "--bounding-set=-all",
        ]);
    }
    command.args([
        "/usr/bin/env",
        "-i",
        "HOME=/tmp",
        "LC_ALL=C",
        "SCRIPTS=/mnt/scripts",
        &format!("SOFTEFA_CACHE={}/guests", stacks.display()),
        &format!("PATH=/mnt/bin:/mnt/built:{conda}/usr/bin:/usr/sbin"),
    ]);
    command.args(["bash", "-c", &format!("set -euo pipefail; [ $UID != 0 ]\n{script}")]);
    outcome_of(&mut command, script, out.path())
}

fn outcome_of(command: &mut Command, script: &str, out: &Path) -> Outcome {
    let output = command.stdin(Stdio::null()).output().expect("cannot run bwrap; run `make setup`");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome {
        status: output.status.code().unwrap_or_else(|| {
            panic!("over the time limit: {script}\n{}\n{}", text(&output.stdout), text(&output.stderr))
        }),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
        report: fs::read_to_string(out.join("report.json")).ok(),
    }
}

/// Builds a program once for each stack, and gives its name. `compile` lacks only the output file.
pub fn build(stack: Stack, name: &str, compile: &str) -> String {
    static BUILT: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    let program = format!("{name}-{stack}");
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains(&program) {
        let conda = if let Some(prefix) = stack.prefix() {
            format!("-I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib")
        } else {
            String::new()
        };
        let flags = "-O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE";
        run(stack, &format!("cd /mnt/programs; {compile} {flags} {conda} -o /mnt/built/{program}"))
            .succeeded();
        built.insert(program.clone());
    }
    program
}

/// Builds the program in `tests/programs/scale`, which the benchmarks use too.
pub fn scale_program(stack: Stack) -> String {
    let sources = "scale/*.c scenarios/endpoint.c";
    build(
        stack,
        "scale",
        &format!("gcc -DRDMA_CORE={} {sources} -libverbs -lefa -pthread", stack.rdma_core()),
    )
}

impl Outcome {
    #[track_caller]
    pub fn exited(self, status: i32) -> Self {
        assert_eq!(
            self.status, status,
            "exit status\n--- stdout\n{}\n--- stderr\n{}",
            self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0)
    }

    #[track_caller]
    pub fn printed(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text),
            "stdout lacks {text:?}:\n{}\n--- stderr\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn said(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "stderr lacks {text:?}:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        serde_json::from_str(self.report.as_deref().expect("there is no report")).unwrap()
    }

    /// Returns the sum of a counter over all cards.
    pub fn total(&self, counter: &str) -> u64 {
        let report = self.report();
        let cards = report["cards"].as_array().unwrap();
        cards.iter().map(|card| card["counters"][counter].as_u64().unwrap()).sum()
    }

    /// Returns the bytes that the node `from` moved by these operations on the node `to`.
    pub fn bytes(&self, from: &str, to: &str, operations: &[&str]) -> u64 {
        let report = self.report();
        let pair = report["traffic"]
            .as_array()
            .unwrap()
            .iter()
            .find(|pair| pair["from"] == from && pair["to"] == to);
        pair.map_or(0, |pair| {
            operations.iter().map(|&operation| pair[operation]["bytes"].as_u64().unwrap()).sum()
        })
    }
}

/// This says who moves packets, as a prefix for a script and a suffix for a case's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    pub script: &'static str,
    pub suffix: &'static str,
}

pub const CALLERS: Progress = Progress { script: "", suffix: "" };
pub const THREAD: Progress = Progress { script: "export SOFTEFA_PROGRESS=thread;", suffix: "::thread_only" };
