//! These cases test captures, traces, files for CI, `top`, and iproute2's `rdma`.

use crate::sandbox::{self, Outcome};
use crate::stack::{self, Stack};
use crate::{Suite, Tier, cases, explore, scenarios};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "seeing",
        cases![
            tshark_finds_the_packets_that_the_counters_give,
            a_capture_has_an_ack_for_each_packet,
            a_capture_counts_what_it_drops,
            rdma_lists_links_counters_and_resources,
            top_shows_traffic_and_findings_and_names_stay_text
        ],
    );
    let cases: &[(_, fn())] = cases![
        a_trace_has_each_request_with_an_arrow_to_its_receive,
        a_trace_marks_rules_findings_and_crashes,
        a_trace_counts_what_it_drops,
        ci_gets_findings_and_bugs_at_their_lines_and_names_stay_text
    ];
    suite.add_all(Tier::Quick, Stack::Debian13, "seeing", cases);
    suite.add_all(Tier::Full, Stack::Host, "seeing", cases![guests_are_traced_too]);
}

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, script)
}

fn script(words: &str) -> Outcome {
    sandbox::script(Stack::Host, words)
}

fn tshark_finds_the_packets_that_the_counters_give() {
    let outcome = script("seeing/tshark.sh")
        .succeeded()
        .printed("HANDSHAKE")
        .printed("EAGER_MSGRTM")
        .printed("never arrives");
    let rows: Vec<Vec<_>> = outcome.stdout.lines().map(|line| line.split('\t').collect()).collect();
    assert_eq!(rows.len() as u64, outcome.total("tx_pkts"));
    assert_eq!(rows.iter().map(|row| row[0].parse::<u64>().unwrap()).sum::<u64>(), outcome.total("tx_bytes"));
    assert!(rows.iter().all(|row| !row[1].starts_with('-') && row[3].is_empty()));
}

fn a_capture_has_an_ack_for_each_packet() {
    let outcome = run(
        "softefa pair --capture out.pcapng --report report.json -- ib_send_bw -c SRD -x 0 -F -s 64 -n 500 >&2
        softefa dissector > softefa.lua; tshark -X lua_script:softefa.lua -r out.pcapng -Y softefa_ack",
    );
    let outcome = outcome.succeeded().printed("ACK for ");
    assert_eq!(outcome.stdout.lines().count() as u64, outcome.total("tx_pkts"));
}

fn a_capture_counts_what_it_drops() {
    let outcome = script("seeing/full_spool.sh").succeeded();
    // A send that finds no receive is sent again, so there may be more packets than messages.
    let (sent, kept) = (outcome.total("tx_pkts"), outcome.stdout.lines().count() as u64);
    assert!(kept > 0);
    outcome.said(&format!("the capture lacks {} of {sent} packets", sent - kept));
    run("softefa run --capture /nowhere/x -- true")
        .exited(125)
        .said("give --capture a file that you can write");
}

fn rdma_lists_links_counters_and_resources() {
    let outcome =
        script("seeing/rdma.sh").succeeded().printed("link rdmap79s0/1 state ACTIVE physical_state LINK_UP");
    let outcome =
        outcome.printed("pd 1 cq 2 qp 1 cm_id 0 mr 1 ctx 1").printed("lqpn 40960 type").printed("state RTR");
    let outcome = outcome.printed("comm ib_send_bw").printed("mrlen 8192").printed("cqe 512 users 1");
    assert!(
        outcome.stdout.contains(" rx_pkts ") && !outcome.stdout.contains(" rx_pkts 0"),
        "{}",
        outcome.stdout
    );
}

fn top_shows_traffic_and_findings_and_names_stay_text() {
    let program = scenarios::program(Stack::Host);
    let finding = r#"error[unknown-key] node2 (\u{1b}[2Jevil" "#;
    script(&format!("seeing/top.sh {program}")).succeeded().printed(finding).said(finding).said("ib_send_bw");
    run("softefa top").exited(125).said("top needs a terminal");
}

/// Runs softefa, whatever its status, and then prints the events of its trace.
fn trace(stack: Stack, subcommand: &str, words: &str) -> Outcome {
    let script = format!(
        "softefa {subcommand} --trace trace --report report.json {words} >&2 || true
        PYTHONPATH={}/perfetto python3 /mnt/programs/read_trace.py trace",
        stack::directory().display()
    );
    sandbox::run(stack, &script).succeeded()
}

fn count(outcome: &Outcome, start: &str, part: &str) -> u64 {
    outcome.stdout.lines().filter(|line| line.starts_with(start) && line.contains(part)).count() as u64
}

fn a_trace_has_each_request_with_an_arrow_to_its_receive() {
    let outcome =
        trace(Stack::Debian13, "pair", "--chaos --seed 1 -- ib_send_bw -c SRD -x 0 -F -s 1024 -n 400");
    let outcome = outcome.printed("mark node0/admin commands: CREATE_QP");
    assert_eq!(count(&outcome, "slice node1/QP ", "send 1.0 KiB"), 400);
    assert_eq!(count(&outcome, "arrow node1/QP ", "-> node0/QP "), 400);
    let retransmissions = count(&outcome, "mark", "retransmission");
    assert!(retransmissions > 0 && retransmissions == outcome.total("retrans_pkts"));
}

fn a_trace_marks_rules_findings_and_crashes() {
    let words =
        format!("--fault admin=reg_mr,fail,nth=3 -- {} does_not_check_a_registration", explore::planted());
    trace(Stack::Debian13, "run", &words)
        .printed("rules and findings: rule admin=reg_mr,fail,nth=3")
        .printed("admin commands: REG_MR failed")
        .printed("rules and findings: error[injected-fault]")
        .printed("rules and findings: SIGSEGV")
        .said("in does_not_check_a_registration (planted.c:");
}

fn a_trace_counts_what_it_drops() {
    let outcome = trace(Stack::Debian13, "pair", "-- ib_send_bw -c SRD -x 0 -F -s 8 -n 200000");
    assert!((1..200000).contains(&count(&outcome, "slice", "send")));
    outcome.printed("events did not fit").said("the trace is full");
}

fn guests_are_traced_too() {
    let outcome = trace(Stack::Host, "pair --vm", "-- ib_send_bw -c SRD -x 0 -F -s 1024 -n 50");
    assert_eq!(count(&outcome, "arrow node1/QP ", "-> node0/QP "), 50);
}

fn ci_gets_findings_and_bugs_at_their_lines_and_names_stay_text() {
    let name = r"<&\n::stop::%0A\u{1b}";
    for (arguments, case) in [
        ("does_not_check_a_registration explore", "crash in does_not_check_a_registration < main [failure]"),
        (
            "deregisters_while_requests_are_on_their_way run --check --fault status=9,nth=1 --fault delay=1s",
            "[failure] misuse[early-deregistration]",
        ),
    ] {
        let outcome =
            sandbox::script(Stack::Debian13, &format!("seeing/junit.sh {} {arguments}", explore::planted()));
        let outcome = outcome.succeeded().printed(case).printed(name).said("::error file=programs/");
        let outcome = outcome.said(&name.replace('%', "%25"));
        assert!(
            !outcome.stderr.contains("\n::stop") && !outcome.stderr.contains('\x1b'),
            "{}",
            outcome.stderr
        );
    }
}
