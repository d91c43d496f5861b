//! Whether Open MPI's settings keep it off libfabric.

use std::path::{Path, PathBuf};
use std::{env, fs};

const VARIABLE: &str = "OMPI_MCA_mtl";

/// Returns the setting that excludes OFI, and where it is made. `prefix` is where Open MPI is installed.
pub fn exclusion(prefix: &Path) -> Option<(String, String)> {
    let user = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    let mut system = vec![prefix.join("etc/openmpi-mca-params.conf")];
    // Debian moves the system's file.
    if prefix == "/usr" {
        system.push("/etc/openmpi/openmpi-mca-params.conf".into());
    }
    let in_file =
        |path: PathBuf| Some((setting_in(&fs::read_to_string(&path).ok()?)?, path.display().to_string()));
    let in_variable = env::var(VARIABLE).ok().map(|value| (value, VARIABLE.into()));
    in_variable
        .or_else(|| user.into_iter().chain(system).find_map(in_file))
        .filter(|(value, _)| excludes_ofi(value))
}

fn setting_in(text: &str) -> Option<String> {
    text.lines()
        .rev()
        .find_map(|line| line.split_once('=').filter(|(key, _)| key.trim() == "mtl"))
        .map(|(_, value)| value.trim().into())
}

/// A list names the components to use, or after `^` those to leave out.
fn excludes_ofi(list: &str) -> bool {
    let names_it = list.trim_start_matches('^').split(',').any(|name| name.trim() == "ofi");
    !list.is_empty() && names_it == list.starts_with('^')
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_excludes_by_naming_or_by_leaving_out() {
        assert_eq!(
            ["^ofi", "^psm,ofi", "psm2", "ofi", "^psm", ""].map(super::excludes_ofi),
            [true, true, true, false, false, false]
        );
    }
}
