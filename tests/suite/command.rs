//! These cases test `softefa run` and `softefa pair` themselves.

use crate::sandbox::{self, Outcome};
use crate::scenarios;
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "command",
        cases![
            the_exit_status_is_the_commands,
            input_and_output_pass_through_untouched,
            a_signal_is_forwarded,
            a_timeout_ends_even_those_that_resist,
            nothing_is_left_behind,
            the_users_own_preload_is_kept,
            ranks_are_dealt_over_the_nodes,
            two_runs_meet_in_a_fabric_directory,
            the_node_has_a_sysfs_and_a_character_device,
            the_summary_and_the_report_say_what_crossed,
            errors_are_counted_and_logged_with_their_cause,
            a_fall_back_to_shared_memory_is_noticed,
            a_pair_fails_with_whichever_side_fails,
            bad_input_gets_one_line,
            a_refused_run_keeps_the_earlier_report,
            a_process_that_cannot_reach_its_hub_says_so
        ],
    );
}

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, script)
}

fn script(words: &str) -> Outcome {
    sandbox::script(Stack::Host, words)
}

/// Runs the command, and then fails if it has left a file or a process. It prints the command's status.
fn leaves_nothing(command: &str) -> Outcome {
    script(&format!("command/leaves_nothing.sh {command}")).succeeded()
}

#[track_caller]
fn refused(script: &str, cause: &str) {
    let outcome = run(script).exited(125).said(cause);
    assert_eq!((outcome.stderr.lines().count(), &*outcome.stdout), (1, ""), "{}", outcome.stderr);
}

fn the_exit_status_is_the_commands() {
    run("softefa run -- sh -c 'exit 7'").exited(7);
    run("softefa run -- sh -c 'kill -SEGV $$'").exited(139);
    run("trap '' CHLD; exec softefa run -- sh -c 'exit 7'").exited(7);
    run("softefa run -- no-such-program").exited(127).said("not found");
    run("softefa run -- /etc/passwd").exited(126);
}

fn input_and_output_pass_through_untouched() {
    let outcome = run("printf 'a\\tb' | softefa run cat -").succeeded();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("a\tb", ""));
}

fn a_signal_is_forwarded() {
    script("command/signal.sh").exited(9);
}

fn a_timeout_ends_even_those_that_resist() {
    leaves_nothing(r#"softefa run --timeout 0.5 -- sh -c 'trap "" TERM; setsid sleep 999 & sleep 999'"#)
        .printed("status 124")
        .said("timed out");
}

fn nothing_is_left_behind() {
    leaves_nothing("softefa run -- sh -c 'setsid sleep 999 & ibv_devinfo'").printed("status 0\n");
    script("command/killed_pair.sh").succeeded();
}

fn the_users_own_preload_is_kept() {
    let outcome =
        run("LD_PRELOAD=libm.so.6 softefa run -- softefa run -- sh -c 'echo $LD_PRELOAD; ibv_devices'")
            .succeeded();
    assert_eq!(
        outcome.printed("libm.so.6:/tmp/").printed("rdmap79s0").stdout.matches("libsoftefa").count(),
        1
    );
}

fn ranks_are_dealt_over_the_nodes() {
    let outcome = run("softefa run --nodes 2 -- $SCRIPTS/command/ranks.sh").succeeded();
    let nodes: String = outcome.stdout.lines().filter_map(|gid| gid.chars().last()).collect();
    assert_eq!(nodes, "0101010");
}

fn two_runs_meet_in_a_fabric_directory() {
    let outcome = script(&format!("command/two_runs.sh 'a fabric: {}'", "x".repeat(120))).succeeded();
    assert_eq!(outcome.bytes("right", "left", &["send"]), 6400);
}

fn the_node_has_a_sysfs_and_a_character_device() {
    run("softefa run -- $SCRIPTS/command/sysfs.sh")
        .succeeded()
        .printed("crw-rw-rw-")
        .printed("231, 192")
        .printed("/sys/bus/pci/drivers/efa\n")
        .printed("submitted_cmds:2\n");
}

fn the_summary_and_the_report_say_what_crossed() {
    let outcome =
        run("softefa pair --report report.json -- ib_send_bw -c SRD -x 0 -F -s 4096 -n 256").succeeded();
    let report = outcome.said("softefa: node1 -> node0: 256 sends (1.0 MiB)\n").report();
    assert_eq!((&report["format_version"], &report["exit_status"]), (&1.into(), &0.into()));
    assert_eq!(report["cards"][0]["counters"]["recv_bytes"], 1 << 20);
    assert_eq!(report["cards"][1]["counters"]["send_wrs"], 256);
    assert_eq!(run("softefa pair --quiet -- ib_send_bw -c SRD -x 0 -F -s 64 -n 5").succeeded().stderr, "");
}

fn errors_are_counted_and_logged_with_their_cause() {
    let program = scenarios::program(Stack::Host);
    let scenario = format!("{program} ones_own_rkey_is_not_the_peers");
    let outcome = run(&format!("SOFTEFA_LOG=info softefa run --report report.json -- {scenario}"));
    let outcome = outcome.succeeded().said("names no MR").said("error[unknown-key] node0");
    assert_eq!(outcome.report()["cards"][0]["errors"][0]["vendor_err"], 7);
}

fn a_fall_back_to_shared_memory_is_noticed() {
    let both_on_one_node = "--node a --node a -- fi_pingpong -p efa -e rdm";
    run(&format!("softefa pair {both_on_one_node}"))
        .succeeded()
        .said("2 queue pairs made, but nothing crossed a card");
    run(&format!("softefa pair --require-traffic {both_on_one_node}"))
        .exited(125)
        .said("no card carried data");
    run("softefa run --require-traffic -- sh -c 'exit 3'").exited(3);
}

fn a_pair_fails_with_whichever_side_fails() {
    run("softefa pair -- sh -c 'exit 4'").exited(4).said("before it listened");
    run("softefa pair -- true").exited(125).said("before it listened");
    leaves_nothing("softefa pair -- sh -c '[ $# = 0 ] && exec ib_send_bw -c SRD -x 0; exit 5' sh")
        .printed("status 5");
}

fn bad_input_gets_one_line() {
    refused("softefa run --timout 2 -- true", "a similar argument exists: '--timeout'");
    refused("softefa run --nodes 0 -- true", "1..=8192");
    refused("softefa run --nodes 8193 -- true", "1..=8192");
    refused("softefa run --timeout soon -- true", "positive number of seconds");
    refused("softefa run --node $'../\\e[2J\\n' -- true", "a node's name has");
    refused("softefa run", "no command to run");
    refused("softefa fault", "fault needs a subcommand");
    refused("softefa serve --fabric /proc/self", "No such file");
    refused("mkdir gone; cd gone; rmdir ../gone; softefa serve --fabric .", "No such file");
    refused("softefa walk", "unrecognized subcommand");
    refused("softefa run --fabric /usr/fabric -- true", "give --fabric a directory that you can write to");
    refused("softefa run --fabric /usr -- true", "give --fabric a directory that you can write to");
    refused("softefa run --fabric /etc/passwd -- true", "Not a directory");
    refused("softefa run --report /usr/report.json -- echo ran", "give --report a file");
    refused("SOFTEFA_PROGRESS=fast softefa run -- true", "`callers` or `thread`");
}

fn a_refused_run_keeps_the_earlier_report() {
    run("echo earlier >report.json; softefa run --report report.json --fabric /usr true || cat report.json")
        .printed("earlier");
}

fn a_process_that_cannot_reach_its_hub_says_so() {
    run("softefa run -- env SOFTEFA_FABRIC=/tmp/gone ibv_devinfo")
        .said("this process has no EFA card: no hub answers in /tmp/gone");
}
