//! Fabrics of several hosts: in network namespaces, or on loopback where no link is cut.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, scenarios};

fn on_three_hosts(stack: Stack, script: &str) -> Outcome {
    sandbox::run(stack, &format!("bash /mnt/programs/hosts.sh \"$(cat <<'END'\n{script}\nEND\n)\""))
}

/// `one` and `two` start hubs with those fabrics, and `await_line` waits for one of them to say something.
fn on_loopback(stack: Stack, script: &str) -> Outcome {
    let functions = r#"head -c 32 /dev/urandom | base64 > key; cp key key2; touch {one,two}.log; trap 'cat *.log >&2' EXIT
        one() { exec softefa serve --fabric one --listen 127.0.0.1:7001 --key-file key "$@" 2>> one.log; }
        two() { exec ${UNDER:-} softefa serve --fabric two --peer localhost:7001 --key-file key2 "$@" 2>> two.log; }
        await_line() { until grep -qs "$2" $1.log; do sleep 0.05; done; }
        await_link() { softefa status --fabric two --wait 60 > /dev/null; await_line one 'linked with'; }"#;
    sandbox::run(stack, &format!("{functions}\n{script}"))
}

const PING_PONG: &str = "program='fi_pingpong -p efa -e rdm -c -S 100000 -I 100'
    softefa run --fabric one --node a -- $program & server=$!
    until ss -Hltn | grep -q 47592; do sleep 0.05; done
    softefa run --fabric two --node b --require-traffic --report report.json -- $program 127.0.0.1; wait $server";

/// Those with a partner on another node, and so here on another host.
const SCENARIOS: [&str; 10] = [
    "two_processes_flood_each_other",
    "endless_rnr_delays_no_other_queue_pair",
    "a_killed_parent_is_gone_though_its_child_lives",
    "a_stopped_peer_answers_when_it_resumes",
    "two_sleepers_never_miss_a_wakeup",
    "a_one_way_block_delivers_once_and_fails_the_sender",
    "a_blocked_destination_holds_up_no_other",
    "a_stopped_peer_outlasts_the_time_out",
    "a_peer_killed_during_a_transfer_gives_8_and_then_9",
    "a_process_that_scribbles_on_all_it_shares_harms_only_its_own_traffic",
];

pub fn add_scenarios(suite: &mut Suite) {
    for name in SCENARIOS {
        suite.add(Tier::Quick, Stack::Debian13, &format!("links::{name}"), move || {
            let program = scenarios::program(Stack::Debian13);
            let script = format!(
                "one & two & await_link; PARTNER_FABRIC=$PWD/two softefa run --fabric one -- {program} {name}
                 softefa status --fabric two --json > report.json"
            );
            let cards = &on_loopback(Stack::Debian13, &script).succeeded().report()["cards"];
            assert!(
                cards[0]["node"] == "node1" && cards[0]["counters"]["rx_pkts"].as_u64() > Some(0),
                "{cards}"
            );
        });
    }
    suite.add(
        Tier::Quick,
        Stack::Conda,
        "links::mpi_on_three_hosts_survives_a_cut_and_a_heal",
        mpi_through_a_cut,
    );
}

fn mpi_through_a_cut() {
    let program = sandbox::build(Stack::Conda, "mpi_until", "OMPI_CC=gcc mpicc mpi_until.c");
    let script = format!(
        r#"for host in 3 1 2; do serve $host --fault timeout=10min & on $host softefa status --wait 0.5 > /dev/null 2>&1 || true; done
        for host in 1 2 3; do on $host softefa status --wait 60; done
        cat > agent <<'AGENT'
#!/bin/bash
on ${{1##*.}} softefa run --quiet --node gpu${{1##*.}} -- bash -c "${{*:2}}"
AGENT
        chmod +x agent; export SHELL=/bin/bash
        nsenter --target $(cat host1.pid) --net --uts env SOFTEFA_FABRIC=$PWD/host1 softefa run --node gpu1 --report report.json -- \
            mpirun --host 10.1.0.1:2,10.1.0.2:2,10.1.0.3:2 --bind-to none --prtemca plm_ssh_agent $PWD/agent \
            --prtemca plm_ssh_no_tree_spawn 1 --prtemca prte_if_include eth1 --mca pml cm --mca mtl ofi --mca btl self \
            setpriv --ambient-caps=-all --inh-caps=-all {program} > rounds & job=$!
        await_rounds() {{ goal=$(( $(wc -l < rounds) + 40 )); until (( $(wc -l < rounds) > goal )); do kill -0 $job; sleep 0.1; done; }}
        sleep 0.1; await_rounds; cut_off 3
        until on 1 softefa status | grep 'no link with 10.2.0.3'; do sleep 0.1; done
        until on 3 softefa status | grep 'no link with 10.2.0.1'; do sleep 0.1; done
        heal 3; await_rounds; touch stop; wait $job"#
    );
    let outcome = on_three_hosts(Stack::Conda, &script).succeeded().said("it has gone silent");
    for (from, to) in [("gpu1", "gpu2"), ("gpu2", "gpu1"), ("gpu1", "gpu3"), ("gpu3", "gpu1")] {
        assert!(outcome.bytes(from, to, &["send", "read", "write"]) > 4 << 20, "from {from} to {to}");
    }
}

crate::cases! {
    "links",

    fn a_cut_link_gives_13_and_then_heals() {
        let compile = format!("gcc -DRDMA_CORE={} cut_link.c scenarios/endpoint.c -libverbs -lefa", Stack::Host.rdma_core());
        let program = sandbox::build(Stack::Host, "cut_link", &compile);
        let script = format!(
            "for host in 1 2 3; do serve $host & done; for host in 1 2; do on $host softefa status --wait 60; done
             PARTNER_FABRIC=$PWD/host2 softefa run --fabric host1 --report report.json -- {program}"
        );
        let outcome = on_three_hosts(Stack::Host, &script).succeeded().said("error[peer-unresponsive] node0");
        assert_eq!(outcome.bytes("node0", "far", &["read"]), 2 << 20);
    }

    fn both_hosts_count_the_same_traffic_under_chaos_that_one_asked_for() {
        let script = format!("two & sleep 0.3; one --chaos & await_link; {PING_PONG}\nsoftefa status --fabric one --json");
        let outcome = on_loopback(Stack::Host, &script).succeeded();
        let other: serde_json::Value = serde_json::from_str(&outcome.stdout[outcome.stdout.find('{').unwrap()..]).unwrap();
        let pair = |report: &serde_json::Value, from| report["traffic"].as_array().unwrap().iter().find(|it| it["from"] == from).cloned();
        let report = outcome.report();
        assert!(outcome.bytes("b", "a", &["send", "read"]) >= 10_000_000);
        assert_eq!([pair(&report, "a"), pair(&report, "b")], [pair(&other, "a"), pair(&other, "b")]);
        assert!(report["cards"][0]["counters"]["retrans_pkts"].as_u64() > Some(0));
        assert_ne!(report["cards"][0]["gid"], other["cards"][0]["gid"]);
        assert_eq!((&other["peers"][0]["linked"], &other["nodes"][1]["host"]), (&true.into(), &"127.0.0.1".into()));
    }

    fn links_fall_back_where_io_uring_is_blocked() {
        let filter = sandbox::build(Stack::Host, "without_io_uring", "gcc without_io_uring.c");
        let script = format!("one & first=$!; UNDER={filter} two & second=$!; await_link; {PING_PONG}
            for hub in $first $second; do echo rings: $(ls -l /proc/$hub/fd | grep -c io_uring); done");
        let outcome = on_loopback(Stack::Host, &script).succeeded().said("io_uring is not available").printed("rings: 1\nrings: 0");
        assert!(outcome.bytes("b", "a", &["send", "read"]) >= 10_000_000);
    }

    fn a_wrong_key_is_refused_on_both_sides() {
        let script = "head -c 32 /dev/urandom > key2; one & two & await_line one 'different key'; await_line two 'different key'
            softefa status --fabric two --wait 0.5";
        on_loopback(Stack::Host, script)
            .exited(125)
            .said("refused 127.0.0.1: it has a different key; give every host the same --key-file")
            .said("no link with localhost:7001: it has a different key");
    }

    fn a_key_is_the_same_however_it_was_saved() {
        on_loopback(Stack::Host, r#"printf '\xef\xbb\xbf%s\r\n\r\n' "$(cat key)" > key2; one & two & await_link"#).succeeded();
    }

    fn another_version_or_protocol_is_refused_by_name() {
        let script = r#"one & softefa status --fabric one --wait 60
            for hello in 'softefa\n\x63\0\0\0' 'GET / HTTP/1.0\r\n'; do exec 3<>/dev/tcp/127.0.0.1/7001; printf "$hello" >&3; head -c 12 <&3 | od -c; done
            await_line one 'link protocol 99'; await_line one 'does not speak'; kill $!; wait
            python3 -c "import socket, time
server = socket.create_server(('127.0.0.1', 7001))
while peer := server.accept()[0]: peer.send(b'softefa\n\x63\0\0\0'); time.sleep(0.3)" &
            two & await_line two 'link protocol 99'"#;
        on_loopback(Stack::Host, script)
            .succeeded()
            .said("refused 127.0.0.1: it speaks link protocol 99, and this softefa speaks 1")
            .said("no link with localhost:7001: it speaks link protocol 99");
    }

    fn a_node_name_is_used_once() {
        let script = "one --nodes 1 & two --nodes 2 & for hub in one two; do await_line $hub 'two hosts have a node named node0'; done
            kill $!; wait $!; two & await_link; softefa run --fabric two -- true";
        on_loopback(Stack::Host, script).exited(125).said("the node node0 is on the host localhost:7001");
    }

    fn a_host_that_is_killed_may_come_back_with_its_names() {
        let script = format!("one & for life in 1 2; do two & second=$!; await_link; {PING_PONG}\nkill -9 $second; wait $second || true; done");
        assert!(on_loopback(Stack::Host, &script).succeeded().bytes("b", "a", &["send", "read"]) >= 10_000_000);
    }

    fn a_rule_holds_once_on_every_host_and_is_cleared_from_any() {
        let script = "one --fault delay=1us & two --fault delay=1us & await_link; softefa fault add --fabric one block > /dev/null
            softefa fault list --fabric two | cut -d' ' -f3; softefa fault clear --fabric two; softefa fault list --fabric one; softefa fault list --fabric two";
        assert_eq!(on_loopback(Stack::Host, script).succeeded().stdout, "delay=1us\nblock\n");
    }

    fn zones_reach_across_hosts() {
        let script = format!(r#"for it in a b; do printf '[[node]]\nname = "%s"\nzone = "%s"' $it $it > $it.toml; done
            one --config a.toml & two --config b.toml & await_link; {PING_PONG}"#);
        let outcome = on_loopback(Stack::Host, &script).said("error[unknown-destination]");
        assert_ne!(outcome.status, 0);
    }

    fn nothing_listens_unless_asked() {
        let script = "two & softefa serve & softefa status --wait 60 > /dev/null; await_line two 'no link'; ss -Hltun";
        assert_eq!(on_loopback(Stack::Host, script).succeeded().stdout, "");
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
            on_loopback(Stack::Host, &format!("softefa serve {options}")).exited(125).said(message);
        }
    }
}
