//! `cargo install` gives one file that needs nothing from the checkout.

use std::process::Command;

use crate::stack::Stack;
use crate::{Suite, Tier, sandbox};

pub fn add(suite: &mut Suite) {
    suite.add(Tier::Quick, Stack::Host, "cargo_install_gives_one_self_contained_file", || {
        let root = tempfile::tempdir().unwrap();
        let mut install = Command::new("timeout");
        install.args([
            "900",
            env!("CARGO"),
            "install",
            "--quiet",
            "--locked",
            "--path",
            env!("CARGO_MANIFEST_DIR"),
            "--root",
        ]);
        assert!(install.arg(root.path()).status().unwrap().success());
        assert_eq!(root.path().join("bin").read_dir().unwrap().count(), 1);
        sandbox::stage(&root.path().join("bin/softefa"), "installed");
        sandbox::run(Stack::Host, "installed pair --require-traffic -- fi_pingpong -p efa -e rdm -c")
            .succeeded();
    });
}
