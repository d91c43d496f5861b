//! Whether Open MPI's settings keep it off the cards.

use std::path::{Path, PathBuf};
use std::{env, fs};

use softefa_fabric::topology::hostname::OPEN_MPI_5_NEEDS_AN_INTERFACE;
use softefa_os::interfaces;

use super::command_line::{CommandLine, excludes};
use super::linkage::Linkage;
use super::verdict::{Grade, Verdict};

const VARIABLE: &str = "OMPI_MCA_mtl";

/// `grade` is that of a setting with which no data would cross a card.
pub fn examine(library: &Path, linkage: &Linkage, command: CommandLine, grade: Grade) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    if let Some((value, source)) = setting(library, command).filter(|(value, _)| excludes(value, "ofi")) {
        let remedy = "give mpirun `--mca pml cm --mca mtl ofi`";
        verdicts.push((
            grade,
            format!("Open MPI will not use the card, since {source} sets mtl to {value}; {remedy}"),
        ));
    }
    // Open MPI 5 has replaced this library with a program of its own.
    if linkage.find("libopen-rte").is_none() && interfaces::has_only_loopback() {
        verdicts.push((Grade::Warning, OPEN_MPI_5_NEEDS_AN_INTERFACE.into()));
    }
    verdicts
}

/// Returns the value of `mtl`, and where it is set.
fn setting(library: &Path, command: CommandLine) -> Option<(String, String)> {
    let library = library.canonicalize().ok()?;
    let prefix =
        library.ancestors().find(|path| path.ends_with("lib") || path.ends_with("lib64"))?.parent()?;
    let user = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    let mut system = vec![prefix.join("etc/openmpi-mca-params.conf")];
    // Debian moves the system's file.
    if prefix == "/usr" {
        system.push("/etc/openmpi/openmpi-mca-params.conf".into());
    }
    let in_file =
        |path: PathBuf| Some((setting_in(&fs::read_to_string(&path).ok()?)?, path.display().to_string()));
    let in_option = command.given("mtl").map(|value| (value, "the command".into()));
    let in_variable = || command.variable(VARIABLE).map(|value| (value, VARIABLE.into()));
    in_option.or_else(in_variable).or_else(|| user.into_iter().chain(system).find_map(in_file))
}

fn setting_in(text: &str) -> Option<String> {
    text.lines()
        .rev()
        .find_map(|line| line.split_once('=').filter(|(key, _)| key.trim() == "mtl"))
        .map(|(_, value)| value.trim().into())
}
