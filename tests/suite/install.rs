//! Each way of installing gives a command that needs nothing from the checkout.

use std::path::Path;
use std::process::Command;

use crate::stack::Stack;
use crate::{Suite, Tier, cases, sandbox};

const MAIN_JOB: &str = "pair --require-traffic -- fi_pingpong -p efa -e rdm -c";

/// Runs as the developer does, in the checkout.
fn build(script: &str, directory: &Path) {
    let mut shell = Command::new("timeout");
    shell
        .args(["1200", "bash", "-euc", script])
        .arg(directory)
        .env("CARGO", env!("CARGO"))
        .env("SOFTEFA", env!("CARGO_BIN_EXE_softefa"));
    assert!(shell.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
}

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "install",
        cases![from_the_tarball_and_the_deb, the_shim_needs_no_glibc_after_2_34],
    );
    suite.add_all(Tier::Full, Stack::Host, "install", cases![from_a_git_url]);
}

fn from_a_git_url() {
    let root = tempfile::tempdir().unwrap();
    build(r#"$CARGO install --quiet --locked --git "file://$PWD" --root "$0" softefa"#, root.path());
    assert_eq!(root.path().join("bin").read_dir().unwrap().count(), 1);
    sandbox::stage(&root.path().join("bin/softefa"), "installed");
    sandbox::run(Stack::Host, &format!("installed {MAIN_JOB}")).succeeded();
}

fn from_the_tarball_and_the_deb() {
    build(r#"packaging/dist.sh "$SOFTEFA" "$0/dist""#, sandbox::stage_directory());
    for package in ["tarball", "deb"] {
        sandbox::script(Stack::Debian13, &format!("install/package.sh {package} {MAIN_JOB}"))
            .succeeded()
            .printed("complete -")
            .printed(r"require\-traffic");
    }
}

fn the_shim_needs_no_glibc_after_2_34() {
    let script = "softefa run -- sh -c 'objdump -T $LD_PRELOAD' \
        | grep -o 'GLIBC_2[.][0-9]*' | cut -d. -f2 | sort -n | tail -n 1";
    assert!(sandbox::run(Stack::Host, script).succeeded().stdout.trim().parse::<u32>().unwrap() <= 34);
}
