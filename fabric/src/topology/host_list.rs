//! The hosts that the options of an MPI launcher name.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use super::NodeName;

/// The options with these names take a list of hosts, and a file of them.
const LISTS: [&str; 4] = ["H", "host", "hosts", "hostlist"];
const FILES: [&str; 3] = ["f", "hostfile", "machinefile"];

/// Returns each word of the lists and files of hosts that could be a node's name.
pub fn named_by(options: &[OsString]) -> Vec<NodeName> {
    let options: Vec<_> =
        options.iter().filter_map(|it| it.to_str()).flat_map(|it| it.splitn(2, '=')).collect();
    let lists: Vec<_> = options.windows(2).filter_map(|pair| list_in(pair[0], pair[1])).collect();
    let entries = lists.iter().flat_map(|list| list.lines()).filter_map(|line| line.split('#').next());
    entries.flat_map(|it| it.split([',', ':', ' ', '\t'])).filter_map(|word| word.parse().ok()).collect()
}

pub fn is_in(options: &[OsString]) -> bool {
    let mut names = options.iter().filter_map(|it| name_of(it.to_str()?.split('=').next()?));
    names.any(|it| LISTS.contains(&it) || FILES.contains(&it))
}

fn name_of(option: &str) -> Option<&str> {
    Some(option.strip_prefix('-')?.trim_start_matches('-'))
}

fn list_in(option: &str, value: &str) -> Option<String> {
    match name_of(option)? {
        name if LISTS.contains(&name) => Some(value.into()),
        // Reading a pipe would leave nothing for the launcher.
        name if FILES.contains(&name) && Path::new(value).is_file() => fs::read_to_string(value).ok(),
        _ => None,
    }
}
