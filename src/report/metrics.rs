//! One host's counters, findings and links, in Prometheus's text format. Each host gives only its own, so sums
//! over a cluster are right. Users build dashboards on these: add metrics, and change none.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use softefa_fabric::control::Client;
use softefa_fabric::telemetry::Relevance;

use super::{Report, Traffic};

#[derive(Default)]
struct Metrics {
    registry: Registry,
    counters: HashMap<String, IntCounterVec>,
}

impl Metrics {
    fn count(&mut self, name: &str, help: &str, labels: &[(&str, &str)], amount: u64) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        if !self.counters.contains_key(name) {
            let counters = IntCounterVec::new(Opts::new(format!("softefa_{name}_total"), help), &keys)?;
            self.registry.register(Box::new(counters.clone()))?;
            self.counters.insert(name.into(), counters);
        }
        self.counters[name].with_label_values(&values).inc_by(amount);
        Ok(())
    }

    fn gauge(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl Iterator<Item = (String, i64)>,
    ) -> Result<()> {
        let gauges = IntGaugeVec::new(Opts::new(format!("softefa_{name}"), help), &[label])?;
        values.for_each(|(key, value)| gauges.with_label_values(&[key]).set(value));
        Ok(self.registry.register(Box::new(gauges))?)
    }
}

pub fn text(client: &mut Client) -> Result<String> {
    let (stats, mut metrics) = (client.snapshot()?, Metrics::default());
    let own: HashSet<_> = stats.iter().filter(|it| it.card.host.is_none()).map(|it| &it.card.node).collect();
    let Report { cards, traffic, .. } = Report::new(&stats, |card| card.host.is_none() && !card.is_removed);
    for card in &cards {
        let labels = [("node", card.node.as_str()), ("device", &card.device)];
        for (name, &count) in &card.counters {
            metrics.count(
                &format!("card_{name}"),
                &format!("The card's hw_counter {name}."),
                &labels,
                count,
            )?;
        }
        for error in &card.errors {
            let code = error.vendor_err.to_string();
            let labels = [labels[0], labels[1], ("vendor_err", &code)];
            metrics.count("card_errors", "Completions that have failed.", &labels, error.completions)?;
        }
    }
    for Traffic { from, to, send, read, write } in traffic.iter().filter(|it| own.contains(&it.to)) {
        for (operation, volume) in [("send", send), ("read", read), ("write", write)] {
            let labels = [("from", from.as_str()), ("to", to.as_str()), ("operation", operation)];
            metrics.count("traffic_bytes", "Bytes of requests that took effect.", &labels, volume.bytes)?;
            metrics.count("traffic_operations", "Requests that took effect.", &labels, volume.operations)?;
        }
    }
    for finding in client.findings()? {
        if own.contains(&finding.node) && finding.group.relevance == Relevance::Always {
            let [kind, severity] =
                [finding.group.kind.to_string(), finding.group.kind.severity().to_string()];
            let labels = [("node", finding.node.as_str()), ("kind", &kind), ("severity", &severity)];
            metrics.count("findings", "Findings that are not routine.", &labels, finding.count)?;
        }
    }
    let links = client.peers()?.into_iter().map(|it| (it.address, it.problem.is_none().into()));
    metrics.gauge("link_up", "Whether the link to another host is up.", "peer", links)?;
    let nodes = client.nodes()?.into_iter().filter(|it| it.host.is_none());
    let processes = nodes.map(|it| (it.name.to_string(), it.processes.cast_signed() as i64));
    metrics.gauge(
        "node_processes",
        "Processes that have one of the node's cards open.",
        "node",
        processes,
    )?;
    Ok(TextEncoder.encode_to_string(&metrics.registry.gather())?)
}
