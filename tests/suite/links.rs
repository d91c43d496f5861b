//! These cases link the hubs of several hosts: in network namespaces, or on loopback where no link is cut.

use crate::sandbox::{self, Outcome};
use crate::scenarios::Property;
use crate::stack::Stack;
use crate::{Suite, Tier, cases, findings, scenarios};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "links",
        cases![
            a_cut_link_gives_13_and_then_heals,
            both_hosts_count_the_same_traffic_under_chaos_that_one_asked_for,
            links_fall_back_where_io_uring_is_blocked,
            a_wrong_key_is_refused_on_both_sides,
            a_key_is_the_same_however_it_was_saved,
            another_version_or_protocol_is_refused_by_name,
            a_node_name_is_used_once,
            a_host_that_is_killed_may_come_back_with_its_names,
            a_rule_holds_once_on_every_host_and_is_cleared_from_any,
            zones_reach_across_hosts,
            nothing_listens_unless_asked,
            bad_options_are_refused_with_their_cause
        ],
    );
    for scenario in scenarios::all().into_iter().filter(|scenario| scenario.has(Property::AcrossLink)) {
        let name = scenario.name;
        suite.add(Tier::Quick, Stack::Debian13, &format!("links::{name}"), || across_a_link(name));
    }
    suite.add_all(
        Tier::Quick,
        Stack::Debian13,
        "links",
        cases![a_guest_reaches_another_host, keys_and_qp_numbers_differ_between_hosts],
    );
    suite.add_all(
        Tier::Quick,
        Stack::Conda,
        "links",
        cases![
            mpi_on_three_hosts_survives_a_cut_and_a_heal,
            a_host_sees_the_findings_and_counters_of_another,
            a_run_covers_its_processes_on_another_host
        ],
    );
}

fn script(words: &str) -> Outcome {
    sandbox::script(Stack::Host, words)
}

fn on_three_hosts(stack: Stack, words: &str) -> Outcome {
    sandbox::script(stack, &format!("links/three_hosts.sh $SCRIPTS/{words}"))
}

fn across_a_link(scenario: &str) {
    let program = scenarios::program(Stack::Debian13);
    let outcome = sandbox::script(Stack::Debian13, &format!("links/scenario.sh {program} {scenario}"));
    let cards = &outcome.succeeded().report()["cards"];
    assert!(cards[0]["node"] == "node1" && cards[0]["counters"]["rx_pkts"].as_u64() > Some(0), "{cards}");
}

fn mpi_on_three_hosts_survives_a_cut_and_a_heal() {
    let program = sandbox::build(Stack::Conda, "mpi_until", "OMPI_CC=gcc mpicc mpi_until.c");
    let outcome = on_three_hosts(Stack::Conda, &format!("links/mpi_through_a_cut.sh {program}"))
        .succeeded()
        .said("it has gone silent");
    for (from, to) in [("gpu1", "gpu2"), ("gpu2", "gpu1"), ("gpu1", "gpu3"), ("gpu3", "gpu1")] {
        assert!(outcome.bytes(from, to, &["send", "read", "write"]) > 4 << 20, "from {from} to {to}");
    }
}

fn a_cut_link_gives_13_and_then_heals() {
    let compile = format!(
        "gcc -DRDMA_CORE={} cut_link.c scenarios/endpoint.c -libverbs -lefa",
        Stack::Host.rdma_core()
    );
    let program = sandbox::build(Stack::Host, "cut_link", &compile);
    let outcome = on_three_hosts(Stack::Host, &format!("links/cut.sh {program}"))
        .succeeded()
        .said("error[peer-unresponsive] node0")
        .said("the link to the peer's host is cut");
    assert_eq!(outcome.bytes("node0", "far", &["read"]), 2 << 20);
}

fn both_hosts_count_the_same_traffic_under_chaos_that_one_asked_for() {
    let outcome = script("links/chaos.sh").succeeded();
    let other: serde_json::Value =
        serde_json::from_str(&outcome.stdout[outcome.stdout.find('{').unwrap()..]).unwrap();
    let pair = |report: &serde_json::Value, from| {
        report["traffic"].as_array().unwrap().iter().find(|it| it["from"] == from).cloned()
    };
    let report = outcome.report();
    assert!(outcome.bytes("b", "a", &["send", "read"]) >= 10_000_000);
    assert_eq!([pair(&report, "a"), pair(&report, "b")], [pair(&other, "a"), pair(&other, "b")]);
    assert!(report["cards"][0]["counters"]["retrans_pkts"].as_u64() > Some(0));
    assert_eq!(report["cards"][0], other["cards"][1]);
    assert_eq!(
        (&other["peers"][0]["linked"], &other["nodes"][1]["host"]),
        (&true.into(), &"127.0.0.1".into())
    );
}

fn links_fall_back_where_io_uring_is_blocked() {
    let filter = sandbox::build(Stack::Host, "without_io_uring", "gcc without_io_uring.c");
    let outcome = script(&format!("links/without_io_uring.sh {filter}"))
        .succeeded()
        .said("io_uring is not available")
        .printed("rings: 1\nrings: 0");
    assert!(outcome.bytes("b", "a", &["send", "read"]) >= 10_000_000);
}

fn a_wrong_key_is_refused_on_both_sides() {
    script("links/wrong_key.sh")
        .exited(125)
        .said("refused 127.0.0.1: it has a different key; give every host the same --key-file")
        .said("no link with localhost:7001: it has a different key");
}

fn a_key_is_the_same_however_it_was_saved() {
    script("links/saved_key.sh").succeeded();
}

fn another_version_or_protocol_is_refused_by_name() {
    script("links/other_protocol.sh")
        .succeeded()
        .said("refused 127.0.0.1: it speaks link protocol 99, and this softefa speaks 5")
        .said("no link with localhost:7001: it speaks link protocol 99");
}

fn a_node_name_is_used_once() {
    script("links/same_node_name.sh").exited(125).said("the node node0 is on the host localhost:7001");
}

fn a_host_that_is_killed_may_come_back_with_its_names() {
    assert!(script("links/killed_host.sh").succeeded().bytes("b", "a", &["send", "read"]) >= 10_000_000);
}

fn a_rule_holds_once_on_every_host_and_is_cleared_from_any() {
    assert_eq!(script("links/rules.sh").succeeded().stdout, "delay=1us\nblock\n");
    script("links/cleared_while_cut.sh").succeeded();
}

fn zones_reach_across_hosts() {
    let outcome = script("links/zones.sh").said("error[unknown-destination]");
    assert_ne!(outcome.status, 0);
}

fn a_host_sees_the_findings_and_counters_of_another() {
    let bugs = findings::bugs_program(Stack::Conda);
    let outcome = sandbox::script(Stack::Conda, &format!("links/one_view.sh {bugs} unmapped_memory"))
        .exited(125)
        .said("--check fails the run");
    let status = outcome.report();
    assert_eq!([&status["findings"][0]["kind"], &status["findings"][0]["node"]], ["unmapped-memory", "b"]);
    assert!(outcome.total("tx_pkts") > 0 && outcome.bytes("b", "b", &["send", "read", "write"]) > 0);
}

fn a_run_covers_its_processes_on_another_host() {
    let bugs = findings::bugs_program(Stack::Conda);
    let run = |words: &str| {
        sandbox::script(Stack::Conda, &format!("links/one_run.sh '--check --require-traffic' {words}"))
    };
    run(&format!("{bugs} unmapped_memory")).exited(125).said("misuse[unmapped-memory] b").said("(bugs.c:");
    assert!(run(&format!("{bugs} unmapped_memory fixed")).succeeded().total("tx_pkts") > 0);
    run("true").exited(125).said("no card carried data");
}

fn keys_and_qp_numbers_differ_between_hosts() {
    let numbers = sandbox::script(Stack::Debian13, "links/numbers.sh").succeeded().stdout;
    assert_eq!(numbers.lines().collect::<std::collections::HashSet<_>>().len(), 4, "{numbers}");
}

fn a_guest_reaches_another_host() {
    let outcome =
        sandbox::script(Stack::Debian13, "links/guest.sh fi_pingpong -p efa -e rdm -c -I 10").succeeded();
    assert!(outcome.bytes("b", "a", &["send"]) > 50_000 && outcome.bytes("a", "b", &["send"]) > 50_000);
}

fn nothing_listens_unless_asked() {
    assert_eq!(script("links/listeners.sh").succeeded().stdout, "");
}

fn bad_options_are_refused_with_their_cause() {
    for (options, message) in [
        ("--listen 127.0.0.1:7001", "--key-file"),
        ("--key-file key", "--listen"),
        ("--peer somewhere --key-file key", "give a host and a port"),
        ("--peer ::1:7001 --key-file key", "give a host and a port"),
        ("--peer 127.0.0.1:7001 --key-file /dev/null", "a key has 32 to 4096 bytes"),
        ("--peer 127.0.0.1:7001 --key-file /dev/zero", "a key has 32 to 4096 bytes"),
        ("--peer 127.0.0.1:7001 --key-file absent", "cannot use absent as the key: No such file"),
        ("--peer 127.0.0.1:{7001..7065} --key-file key", "room for 64 hosts"),
        ("--listen 192.0.2.1:7001 --key-file key", "cannot listen on 192.0.2.1:7001"),
    ] {
        let command = format!("head -c 32 /dev/urandom | base64 > key; softefa serve {options}");
        sandbox::run(Stack::Host, &command).exited(125).said(message);
    }
}
