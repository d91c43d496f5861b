//! `serve --metrics` gives Prometheus what `status` shows.

use crate::sandbox::{self, Outcome};
use crate::stack::Stack;
use crate::{Suite, Tier, cases, findings};

pub fn add(suite: &mut Suite) {
    suite.add_all(Tier::Quick, Stack::Debian13, "metrics", cases![they_are_those_of_status_for_one_host]);
    suite.add_all(Tier::Full, Stack::Kubernetes, "metrics", cases![promtool_accepts_them]);
}

fn scrape() -> Outcome {
    let bugs = findings::bugs_program(Stack::Debian13);
    sandbox::script(Stack::Debian13, &format!("links/metrics.sh {bugs} out_of_bounds")).succeeded()
}

fn they_are_those_of_status_for_one_host() {
    let outcome = scrape();
    let (sent, status) = (outcome.bytes("b", "a", &["send"]), outcome.report());
    let card = status["cards"].as_array().unwrap().iter().find(|it| it["node"] == "a").unwrap();
    let received = &card["counters"]["rx_bytes"];
    assert!(sent > 0 && received.as_u64() >= Some(sent) && !outcome.stdout.contains("node=\"b\""));
    outcome
        .printed(&format!("softefa_traffic_bytes_total{{from=\"b\",operation=\"send\",to=\"a\"}} {sent}\n"))
        .printed(&format!("softefa_card_rx_bytes_total{{device=\"rdmap79s0\",node=\"a\"}} {received}\n"))
        .printed("softefa_card_errors_total{")
        .printed("node=\"a\",severity=\"error\"} 1\n")
        .printed("softefa_link_up{peer=\"127.0.0.1\"} 1\n");
}

fn promtool_accepts_them() {
    std::fs::write(sandbox::stage_directory().join("metrics.txt"), scrape().stdout).unwrap();
    sandbox::run(
        Stack::Kubernetes,
        "grep -q softefa_ /mnt/metrics.txt; promtool check metrics </mnt/metrics.txt",
    )
    .succeeded();
}
