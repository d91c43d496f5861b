//! Each way of installing gives a command that needs nothing from the checkout.

use std::process::Command;
use std::sync::Once;

use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases, sandbox};

const MAIN_JOB: &str = "pair --require-traffic -- fi_pingpong -p efa -e rdm -c";
const KINDS: [&str; 4] = ["tarball", "deb", "rpm", "wheel"];

/// Runs as the developer does, in the checkout. `$0` is the directory that sandboxes see as `/mnt`.
fn build(script: &str) {
    let mut shell = Command::new("timeout");
    shell.args(["1800", "bash", "-euc", script]).arg(sandbox::stage_directory());
    shell.env("CARGO", env!("CARGO")).env("SOFTEFA", env!("CARGO_BIN_EXE_softefa"));
    shell.env("STACKS", stack::directory()).current_dir(env!("CARGO_MANIFEST_DIR"));
    assert!(shell.status().unwrap().success());
}

/// Packs the command under test into `/mnt/dist`.
pub fn make_packages() {
    static MADE: Once = Once::new();
    MADE.call_once_force(|_| {
        build(r#"PATH=$STACKS/linters/bin:$PATH packaging/dist.sh "$SOFTEFA" "$0/dist""#)
    });
}

/// Does what `make dist` does, into `/mnt/release`, and unpacks each tarball into a folder with its machine's name.
pub fn make_release() {
    static MADE: Once = Once::new();
    MADE.call_once_force(|_| {
        build(
            r#"PATH=$STACKS/cross/bin:$PATH packaging/release.sh "$0/release" "$STACKS"
            for machine in x86_64 aarch64; do
                tar -xf "$0"/release/*-$machine-linux.tar.gz --one-top-level="$0/$machine" --strip-components=1
            done"#,
        )
    });
}

pub fn add(suite: &mut Suite) {
    suite.add(Tier::Quick, Stack::Host, "install::from_each_package", || {
        make_packages();
        from_each_package("/mnt/dist", 4);
    });
    suite.add_all(Tier::Quick, Stack::Host, "install", cases![guests_find_debian_from_ubuntu]);
    suite.add_all(Tier::Quick, Stack::Conda, "install", cases![the_workflows_and_the_action_pass_actionlint]);
    suite.add(Tier::Full, Stack::Host, "install::from_each_package_of_a_release", || {
        make_release();
        from_each_package("/mnt/release", 10);
    });
    suite.add_all(Tier::Full, Stack::Host, "install", cases![from_a_git_url]);
    suite.add_all(Tier::Full, Stack::Conda, "install", cases![a_release_needs_only_glibc_2_17]);
}

fn from_each_package(directory: &str, count: usize) {
    let checked =
        sandbox::run(Stack::Host, &format!("cd {directory}; sha256sum --check SHA256SUMS")).succeeded();
    assert_eq!(checked.stdout.lines().count(), count);
    for kind in KINDS {
        let outcome =
            sandbox::script(Stack::Host, &format!("install/package.sh {directory} {kind} {MAIN_JOB}"));
        let outcome = outcome.succeeded().said("node1 -> node0");
        if kind != "wheel" {
            outcome.printed("complete -").printed(r"require\-traffic");
        }
    }
}

/// Both tools clone the last commit. They share a build directory, so the second compiles only softefa itself.
fn from_a_git_url() {
    build(
        r#"export CARGO_TARGET_DIR=$PWD/target/installed
        $CARGO install --quiet --locked --git "file://$PWD" --root "$0/cargo" softefa
        /usr/bin/python3 -m venv "$0/pip"
        "$0/pip/bin/pip" install -q --no-index --find-links "$STACKS/python-wheels" "git+file://$PWD""#,
    );
    assert_eq!(sandbox::stage_directory().join("cargo/bin").read_dir().unwrap().count(), 1);
    for tool in ["cargo", "pip"] {
        sandbox::run(Stack::Host, &format!("/mnt/{tool}/bin/softefa {MAIN_JOB}")).succeeded();
    }
    let moved = "import softefa\nwith softefa.Fabric() as it: it.node(1).run(['ibv_devinfo'])";
    sandbox::run(Stack::Host, &format!("PATH=/usr/bin /mnt/pip/bin/python -c \"{moved}\""))
        .succeeded()
        .printed("rdmap79s0");
}

/// Builds a program for glibc 2.17, and returns its path.
pub fn build_for_old_glibc(machine: &str, name: &str, arguments: &str) -> String {
    let (program, zig) =
        (format!("/mnt/built/{name}-{machine}"), stack::directory().join("cross/bin/python-zig"));
    let compiler = format!("{} cc -target {machine}-linux-gnu.2.17 -O1 -D_GNU_SOURCE", zig.display());
    sandbox::run(Stack::Host, &format!("cd /mnt/programs; {compiler} {arguments} -o {program}")).succeeded();
    program
}

fn a_release_needs_only_glibc_2_17() {
    make_release();
    let probe = build_for_old_glibc("x86_64", "old-libc", "old_libc.c -ldl");
    let conda = stack::conda_prefix();
    let libraries =
        format!("-I{conda}/include -L{conda}/lib -Wl,-rpath,{conda}/lib -libverbs -lefa -pthread");
    let bugs = build_for_old_glibc(
        "x86_64",
        "bugs",
        &format!("-DRDMA_CORE=65 bugs.c scenarios/endpoint.c {libraries}"),
    );
    let run = |words: &str| sandbox::script(Stack::Conda, &format!("install/on_old_glibc.sh {words}"));
    run(&format!("--gpus --instance p5.4xlarge -- {probe}")).succeeded().printed("glibc 2.17");
    run(&format!("--check --chaos --require-traffic -- {bugs} out_of_bounds fixed")).succeeded();
    run(&format!("-- {bugs} out_of_bounds")).said("run 96 bytes past the end of");
}

fn guests_find_debian_from_ubuntu() {
    let outcome = sandbox::script(Stack::Host, "install/ubuntu.sh").exited(125);
    outcome.said("cannot read Debian's package lists from file:/out/far/debian/");
}

fn the_workflows_and_the_action_pass_actionlint() {
    build(r#"mkdir -p "$0/workflows/.git"; cp -r action.yml .github "$0/workflows""#);
    let lint = "cd /mnt/workflows; actionlint .github/workflows/*.yml /mnt/examples/github-actions/*.yml";
    sandbox::run(Stack::Conda, lint).succeeded();
}
