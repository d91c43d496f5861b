//! The hosts that the options of an MPI launcher name.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use super::NodeName;

/// Returns each word of the lists and files of hosts that could be a node's name.
pub fn named_by(options: &[OsString]) -> Vec<NodeName> {
    let options: Vec<_> =
        options.iter().filter_map(|it| it.to_str()).flat_map(|it| it.splitn(2, '=')).collect();
    let lists: Vec<_> = options.windows(2).filter_map(|pair| list_in(pair[0], pair[1])).collect();
    let entries = lists.iter().flat_map(|list| list.lines()).filter_map(|line| line.split('#').next());
    entries.flat_map(|it| it.split([',', ':', ' ', '\t'])).filter_map(|word| word.parse().ok()).collect()
}

fn list_in(option: &str, value: &str) -> Option<String> {
    match option.strip_prefix('-')?.trim_start_matches('-') {
        "H" | "host" | "hosts" | "hostlist" => Some(value.into()),
        // Reading a pipe would leave nothing for the launcher.
        "f" | "hostfile" | "machinefile" if Path::new(value).is_file() => fs::read_to_string(value).ok(),
        _ => None,
    }
}
