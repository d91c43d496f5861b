//! The rows of the table say what is measured, and beside which peer.

use crate::cases::Case;
use crate::is_rehearsal;
use crate::stack::Stack::{Conda, Debian13};

pub struct Row {
    pub name: String,
    pub unit: &'static str,
    pub ours: Case,
    pub peer: Option<(&'static str, Case)>,
}

fn beside(name: &str, unit: &'static str, ours: Case, peer: (&'static str, Case)) -> Row {
    Row { name: name.into(), unit, ours, peer: Some(peer) }
}

fn alone(name: &str, unit: &'static str, ours: Case) -> Row {
    Row { name: name.into(), unit, ours, peer: None }
}

const MILLION: u64 = 1_000_000;
const MIB: u64 = 1 << 20;

pub fn all() -> Vec<Row> {
    let small = |stack, route| Case::fi_pingpong(stack, route, 8, MILLION);
    let large = |route| Case::fi_pingpong(Debian13, route, MIB, 10_000).in_gigabytes_per_second();
    let tcp = || ("tcp", Case::fi_pingpong(Debian13, "tcp", 8, 50_000));
    let latency = || Case::perftest("ib_send_lat", 200_000);
    let over_tcp = |name, operation, ranks, size, count| {
        let case = |is_ours| Case::mpi(operation, ranks, size, count, is_ours);
        beside(name, "µs", case(true), ("tcp", case(false)))
    };
    let in_guest = |name, unit, program, size, column| {
        let case = |is_ours| Case::in_guest(program, size, 2000, is_ours).column(column);
        beside(name, unit, case(true), ("Soft-RoCE", case(false)))
    };
    let crowded = |name, crowd| {
        beside(name, "µs", Case::crowd(crowd, MILLION), ("none", Case::crowd([0, 1, 0], MILLION)))
    };
    let files = |launcher| Case::timed(launcher, "tar -cf /tmp/files -C /usr include share/doc", 5);
    let mut rows = vec![
        beside(
            "efa-direct, 8 B, libfabric 2.1",
            "µs",
            small(Debian13, "efa-direct"),
            ("shm", small(Debian13, "shm")),
        ),
        beside(
            "efa-direct, 8 B, libfabric 2.6",
            "µs",
            small(Conda, "efa-direct"),
            ("shm", small(Conda, "shm")),
        ),
        beside("efa fabric, 8 B", "µs", small(Debian13, "efa"), tcp()),
        over_tcp("Open MPI, 8 B", "pingpong", 2, 8, 100_000),
        beside("efa fabric, 1 MiB", "GB/s", large("efa"), ("shm", large("shm"))),
        beside(
            "Open MPI, 1 MiB",
            "GB/s",
            Case::mpi("pingpong", 2, MIB, 3000, true).in_gigabytes_per_second(),
            ("shm", large("shm")),
        ),
        beside("ib_send_lat, 99th percentile", "µs", latency().column(7), ("median", latency())),
        alone("ib_send_bw, 8 B", "million/s", Case::perftest("ib_send_bw -N", 2 * MILLION)),
        beside("background thread only", "µs", Case::perftest("ib_send_lat", 2000).thread_only(), tcp()),
        beside("completion events", "µs", Case::perftest("ib_send_lat -e", 10_000), tcp()),
        over_tcp("allreduce, 8 nodes, 8 B", "allreduce", 8, 8, 3000),
        over_tcp("allreduce, 8 nodes, 1 MiB", "allreduce", 8, MIB, 100),
        in_guest("guest, ib_send_lat", "µs", "ib_send_lat", 8, 4),
        in_guest("guest, ib_write_bw, 64 KiB", "MiB/s", "ib_write_bw", 64 << 10, 3),
        crowded("beside 250 idle QPs", [250, 1, 0]),
        crowded("beside 32 open cards", [0, 32, 0]),
        crowded("beside 100,000 regions", [0, 1, 100_000]),
        alone("idle, 32 cards with a QP each", "% of a core", Case::crowd([0, 32, 0], 0)),
        alone("`softefa run -- true`", "ms", Case::timed("", "softefa run -- true", 20)),
        beside("tar of many small files", "ms", files("softefa run --"), ("plain", files(""))),
    ];
    for route in ["io_uring", "fallback"] {
        let large = |route| Case::between_hosts(route, MIB, 1500).in_gigabytes_per_second();
        let small = |route| Case::between_hosts(route, 8, 30_000);
        rows.push(beside(&format!("two hosts, {route}, 1 MiB"), "GB/s", large(route), ("tcp", large("tcp"))));
        rows.push(beside(&format!("two hosts, {route}, 8 B"), "µs", small(route), ("tcp", small("tcp"))));
    }
    let sizes: &[u64] = if is_rehearsal() { &[8] } else { &[8, 16, 32, 64] };
    for &ranks in sizes {
        let case = Case::mpi("alltoall", ranks, 64 << 10, 5, true).column(1);
        rows.push(alone(&format!("all-to-all of 64 KiB, {ranks} nodes"), "MiB", case));
    }
    rows.extend(costs_of_a_write());
    rows.extend(large_fabrics());
    rows
}

fn costs_of_a_write() -> Vec<Row> {
    let many = if is_rehearsal() { 8 } else { 256 };
    let write = |options, case, number| Case::writes(options, case, number, 2 * MILLION);
    let alone_with = |options| write(options, "idle_peers", 0);
    let one_qp = || ("one QP", write("", "busy_qps", 1));
    let asleep = |name, options, case| alone(name, "% of a core", Case::scale(options, case, 8));
    vec![
        alone("write, instructions", "instructions", Case::instructions("")),
        beside(
            "write, instructions beside a rule for commands",
            "instructions",
            Case::instructions("--fault admin=create_cq,fail,after=1000"),
            ("no rule", Case::instructions("")),
        ),
        alone("write, allocations", "calls", Case::scale("", "count_allocations 100", MIB)),
        beside("write, beside 256 idle peers", "ns", write("", "idle_peers", many), ("none", alone_with(""))),
        beside("write, 250 busy QPs with channels", "ns", write("", "busy_qps", 250), one_qp()),
        beside("write, 32 busy cards", "ns", write("--cards 32", "busy_cards", 32), one_qp()),
        beside("write, two threads", "million/s", write("", "threads", 2), ("one", write("", "threads", 1))),
        beside(
            "write, under 256 rules",
            "ns",
            alone_with("--fault=loss=1%,from=other{1..256}"),
            ("one", alone_with("--fault=loss=1%,from=other1")),
        ),
        alone("write, refused by a full queue", "ns", write("", "full_queue", 0)),
        asleep("asleep, packets delayed", "--fault delay=1500ms", "asleep_with_packets_delayed"),
        asleep("asleep, a send without a receive", "", "asleep_without_receives 1"),
        asleep("asleep, 250 sends without receives", "", "asleep_without_receives 250"),
    ]
}

fn large_fabrics() -> Vec<Row> {
    let nodes: u64 = if is_rehearsal() { 8 } else { 256 };
    let all_to_all =
        |nodes, size| Case::scale("", &format!("all_to_all {nodes} {size}"), nodes * (nodes - 1) * size);
    let cluster = format!("--nodes {nodes} --instance p5.48xlarge");
    vec![
        beside(
            "256 nodes, all-to-all of 8 B",
            "µs of CPU",
            all_to_all(nodes, 8),
            ("64 nodes", all_to_all(nodes / 4, 8)),
        ),
        alone("256 nodes, all-to-all of 64 KiB", "MiB", all_to_all(nodes, 64 << 10).column(1)),
        alone(
            "256 nodes, start with 8,192 cards",
            "ms",
            Case::timed("", &format!("softefa run {cluster} -- true"), 1),
        ),
        alone(
            "256 nodes, ring on 32 rails",
            "s",
            Case::scale(&cluster, &format!("ring_on_every_rail {nodes} 32"), nodes * 32 * 4096),
        ),
    ]
}
