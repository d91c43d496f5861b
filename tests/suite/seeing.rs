//! Captures, `top`, and iproute2's `rdma`.

use crate::sandbox::{self, Outcome};
use crate::scenarios;
use crate::stack::Stack;

fn run(script: &str) -> Outcome {
    sandbox::run(Stack::Host, script)
}

const TSHARK: &str =
    "softefa dissector > softefa.lua; tshark -X lua_script:softefa.lua -r out.pcapng -T fields";

/// A server that has made its objects, and waits for a client.
const WAITING: &str =
    "softefa serve --fabric fab & hub=$!; export SOFTEFA_FABRIC=fab; softefa status --wait 30 > /dev/null
    softefa run -- ib_send_bw -c SRD -x 0 -F -s 4096 -D 500 > /dev/null &
    until ss -Hltn | grep -q 18515; do sleep 0.1; done
    softefa run --node node1 -- ib_send_bw -c SRD -x 0 -F -s 4096 -D 500 localhost > /dev/null &
    until softefa status | grep -c 'node1 -> node0' > /dev/null; do sleep 0.1; done";

crate::cases! {
    "seeing",

    fn tshark_finds_the_packets_that_the_counters_give() {
        let outcome = run(&format!(
            "softefa pair --fault loss=5% --capture out.pcapng --report report.json -- fi_pingpong -p efa -e rdm -I 10 >&2
             {TSHARK} -e softefa.length -e frame.time_delta -e _ws.col.Info -e _ws.expert"
        ));
        let outcome = outcome.succeeded().printed("HANDSHAKE").printed("EAGER_MSGRTM").printed("never arrives");
        let total = |name| outcome.report()["cards"].as_array().unwrap().iter().map(|card| card["counters"][name].as_u64().unwrap()).sum::<u64>();
        let rows: Vec<Vec<_>> = outcome.stdout.lines().map(|line| line.split('\t').collect()).collect();
        assert_eq!(rows.len() as u64, total("tx_pkts"));
        assert_eq!(rows.iter().map(|row| row[0].parse::<u64>().unwrap()).sum::<u64>(), total("tx_bytes"));
        assert!(rows.iter().all(|row| !row[1].starts_with('-') && row[3].is_empty()));
    }

    fn a_capture_counts_what_it_drops() {
        // The file size limit stops the spool, as a full disk would.
        let script = "softefa pair --capture out.pcapng --report report.json -- bash -c 'trap \"\" XFSZ; ulimit -f 8192; exec ib_send_bw -c SRD -x 0 -F -s 8 -n 50000 $1' - >&2
                      capinfos -cM out.pcapng";
        let outcome = run(script).succeeded().printed("32768");
        // A send that finds no receive is sent again, so there may be more packets than messages.
        let sent: u64 = outcome.report()["cards"].as_array().unwrap().iter().map(|card| card["counters"]["tx_pkts"].as_u64().unwrap()).sum();
        outcome.said(&format!("the capture lacks {} of {sent} packets", sent - 32768));
        run("softefa run --capture /nowhere/x -- true").exited(125).said("give --capture a file that you can write");
    }

    fn rdma_lists_links_counters_and_resources() {
        let script = format!(
            "{WAITING}
             for words in link 'statistic show' resource 'resource show '{{qp,cq,mr,pd,ctx,cm_id}} 'resource show qp link rdmap79s0/1 lqpn 256'; do
                 softefa run -- rdma $words
             done"
        );
        let outcome = run(&script).succeeded().printed("link rdmap79s0/1 state ACTIVE physical_state LINK_UP");
        let outcome = outcome.printed("pd 1 cq 2 qp 1 cm_id 0 mr 1 ctx 1").printed("lqpn 256 type").printed("state RTR");
        let outcome = outcome.printed("comm ib_send_bw").printed("mrlen 8192").printed("cqe 512 users 1");
        assert!(outcome.stdout.contains(" rx_pkts ") && !outcome.stdout.contains(" rx_pkts 0"), "{}", outcome.stdout);
    }

    fn top_shows_traffic_and_findings_and_names_stay_text() {
        let script = format!(
            r#"{WAITING}
               cp /mnt/built/{} $'\e[2Jevil"'; softefa run --node node2 -- ./*evil* ones_own_rkey_is_not_the_peers 2> /dev/null
               softefa status --json | python3 -c 'import json, sys; assert "\x1b[2Jevil\"" in [it["program"] for it in json.load(sys.stdin)["findings"]]'
               softefa status
               SHELL=/bin/sh tmux new-session -d -x 140 -y 30 'softefa top; echo $? > ended'
               until tmux capture-pane -p | grep -E 'node1 +node0 +[0-9.]+ .iB'; do sleep 0.2; done
               tmux capture-pane -p >&2; tmux send-keys q
               until [ -s ended ]; do sleep 0.1; done; [ $(cat ended) = 0 ]"#,
            scenarios::program(Stack::Host)
        );
        let finding = r#"error[unknown-key] node2 (\u{1b}[2Jevil" "#;
        run(&script).succeeded().printed(finding).said(finding).said("ib_send_bw");
        run("softefa top").exited(125).said("top needs a terminal");
    }
}
