//! A card's files look like the kernel's, and reach programs that the shim cannot enter.

use std::collections::{BTreeMap, BTreeSet};

use crate::sandbox;
use crate::stack::Stack;
use crate::{Suite, Tier, cases, scenarios};

const TRAFFIC: &str = "a_sender_without_a_handle_is_named_by_its_gid";

pub fn add(suite: &mut Suite) {
    let cases: &[(_, fn())] = cases![
        the_shims_tree_differs_from_the_kernels_only_as_listed,
        a_static_program_reads_a_counter_that_moves,
        every_way_to_the_files_works_once_they_are_mounted,
        a_system_without_user_namespaces_is_named,
    ];
    suite.add_all(Tier::Quick, Stack::Host, "mounts", cases);
    suite.add_all(Tier::Quick, Stack::Docker, "mounts", cases![a_static_program_in_a_container_does_too]);
}

/// Maps each path to its mode and its text.
fn tree(subcommand: &str) -> BTreeMap<String, [String; 2]> {
    let outcome =
        sandbox::run(Stack::Host, &format!("softefa {subcommand} -- python3 /mnt/programs/list_sysfs.py"))
            .succeeded();
    let entry = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
        [path, mode, text] => (path.into(), [mode.into(), text.into()]),
        _ => panic!("{line}"),
    };
    outcome.stdout.lines().map(entry).collect()
}

fn the_shims_tree_differs_from_the_kernels_only_as_listed() {
    let (kernel, shim) = (tree("vm --share /mnt"), tree("run"));
    let mut differences: Vec<_> =
        shim.keys().filter(|it| !kernel.contains_key(*it)).map(|it| ("added", it)).collect();
    for (path, [mode, text]) in &kernel {
        let kinds = match shim.get(path) {
            None => vec![("missing", true)],
            Some(own) => vec![("mode", own[0] != *mode), ("text", own[1] != *text)],
        };
        differences.extend(kinds.into_iter().filter(|it| it.1).map(|(kind, _)| (kind, path)));
    }
    let lines = include_str!("../pinned/sysfs.txt").lines().filter(|line| !line.starts_with('#'));
    let lines = lines.filter_map(|line| line.split_once(' '));
    let listed: BTreeSet<_> =
        lines.flat_map(|(kind, ends)| ends.split(' ').map(move |end| (kind, end))).collect();
    let covers =
        |end: &str, path: &str| path.ends_with(end) || end.ends_with('/') && format!("{path}/").contains(end);
    differences.retain(|&(kind, path)| !listed.iter().any(|it| it.0 == kind && covers(it.1, path)));
    let unlisted = differences
        .iter()
        .map(|(kind, path)| format!("{kind} {path}: {:?} {:?}\n", kernel.get(*path), shim.get(*path)));
    assert_eq!(unlisted.collect::<String>(), "");
    assert!(shim.len() > 100 && shim.contains_key("PCI/infiniband/NAME/ports/1/state"));
}

fn moves_a_counter(outcome: sandbox::Outcome) -> sandbox::Outcome {
    outcome.succeeded().printed("before: 0\n").printed("after: ")
}

fn a_static_program_reads_a_counter_that_moves() {
    let program = scenarios::program(Stack::Host);
    let command = format!("softefa run --require-traffic -- $SCRIPTS/mounts/counter.sh {program} {TRAFFIC}");
    moves_a_counter(sandbox::run(Stack::Host, &command)).said("only its children can open the cards");
}

fn a_static_program_in_a_container_does_too() {
    let program = scenarios::program(Stack::Debian13);
    let script = format!("exec \"$SCRIPTS\"/containers/mounted.sh /mnt/built/{program} {TRAFFIC}");
    moves_a_counter(sandbox::run_beside_docker(&script))
        .printed("/sys/class/mem/null/dev /dev/infiniband: uverbs0 /sys/class/net/: eth0 lo");
}

fn every_way_to_the_files_works_once_they_are_mounted() {
    let program = sandbox::build(Stack::Host, "ways_to_sysfs", "gcc ways_to_sysfs.c");
    let missed = |options| {
        let command = format!(
            "softefa run {options} -- sh -ec '{program}; grep -q ^efa /proc/modules; ibv_devinfo >&2'"
        );
        sandbox::run(Stack::Host, &command).succeeded().stdout
    };
    assert_eq!(missed(""), "glob\nnftw\na raw system call\na relative path\n");
    assert_eq!(missed("--mount --instance p5en.48xlarge"), "");
}

fn a_system_without_user_namespaces_is_named() {
    let run = |words| {
        let confine = "echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps=-all --inh-caps=-all \"$@\"";
        let command =
            format!("unshare --user --map-current-user --keep-caps sh -c '{confine}' - softefa run {words}");
        sandbox::run(Stack::Host, &command).said("this system allows no user namespace")
    };
    run("--mount -- true").exited(125);
    run("-- busybox echo it runs").succeeded().printed("it runs");
}
