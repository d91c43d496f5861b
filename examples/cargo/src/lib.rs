//! These tests check a card's counters. `runner.sh` runs each one on `node0` of its own fabric, so
//! the counters show only that test's traffic.

#![cfg(test)]

use std::process::Command;

/// Reads a counter of this node's card from sysfs, as a program would on EC2.
fn counter(name: &str) -> u64 {
    let path = format!("/sys/class/infiniband/rdmap79s0/ports/1/hw_counters/{name}");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// The nested `softefa pair` joins this test's fabric. Its server, which receives, runs on `node0`.
fn receive_100_messages(size: u64) {
    let sender = format!("ib_send_bw -c SRD -x 0 -F -n 100 -s {size} -p {}", 20_000 + size);
    assert!(Command::new("softefa").args(["pair", "--"]).args(sender.split(' ')).status().unwrap().success());
}

#[test]
fn small_messages() {
    receive_100_messages(64);
    assert_eq!(counter("recv_bytes"), 6400);
}

#[test]
fn large_messages() {
    receive_100_messages(4096);
    assert_eq!(counter("recv_bytes"), 409_600);
}
