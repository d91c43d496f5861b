//! These cases test captures, `top`, and iproute2's `rdma`.

use crate::sandbox::{self, Outcome};
use crate::scenarios;
use crate::stack::Stack;
use crate::{Suite, Tier, cases};

pub fn add(suite: &mut Suite) {
    suite.add_all(
        Tier::Quick,
        Stack::Host,
        "seeing",
        cases![
            tshark_finds_the_packets_that_the_counters_give,
            a_capture_counts_what_it_drops,
            rdma_lists_links_counters_and_resources,
            top_shows_traffic_and_findings_and_names_stay_text
        ],
    );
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

fn a_capture_counts_what_it_drops() {
    let outcome = script("seeing/full_spool.sh").succeeded().printed("32768");
    // A send that finds no receive is sent again, so there may be more packets than messages.
    let sent = outcome.total("tx_pkts");
    outcome.said(&format!("the capture lacks {} of {sent} packets", sent - 32768));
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
