//! Each way of installing gives a command that needs nothing from the checkout.

use std::path::Path;
use std::process::Command;

use crate::stack::Stack;
use crate::{Suite, Tier, sandbox};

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

pub fn add_from_source(suite: &mut Suite) {
    suite.add(Tier::Full, Stack::Host, "install::from_a_git_url", || {
        let root = tempfile::tempdir().unwrap();
        build(r#"$CARGO install --quiet --locked --git "file://$PWD" --root "$0" softefa"#, root.path());
        assert_eq!(root.path().join("bin").read_dir().unwrap().count(), 1);
        sandbox::stage(&root.path().join("bin/softefa"), "installed");
        sandbox::run(Stack::Host, &format!("installed {MAIN_JOB}")).succeeded();
    });
}

crate::cases! {
    "install",

    fn from_the_tarball_and_the_deb() {
        build(r#"packaging/dist.sh "$SOFTEFA" "$0/dist""#, sandbox::stage_directory());
        for unpack in ["mkdir usr; tar -xf /mnt/dist/*.tar.gz -C usr --strip-components=1", "dpkg-deb -x /mnt/dist/*.deb deb; cd deb"] {
            let script = format!(
                "{unpack}; usr/bin/softefa {MAIN_JOB}
                 . usr/share/bash-completion/completions/softefa; complete -p softefa; zcat usr/share/man/man1/softefa-run.1.gz"
            );
            sandbox::run(Stack::Debian13, &script).succeeded().printed("complete -").printed(r"require\-traffic");
        }
    }

    fn the_shim_needs_no_glibc_after_2_34() {
        let script = "softefa run -- sh -c 'objdump -T $LD_PRELOAD' | grep -o 'GLIBC_2[.][0-9]*' | cut -d. -f2 | sort -n | tail -n 1";
        assert!(sandbox::run(Stack::Host, script).succeeded().stdout.trim().parse::<u32>().unwrap() <= 34);
    }
}
