//! The hosts that this one calls. A name may stand for several, which come and go.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use softefa_fabric::topology::{HostId, MAX_HOSTS};

/// One host that this one was told to link with.
pub(crate) struct Target {
    /// This is as the user gave it.
    pub name: String,
    /// This is the name too, unless that stands for several hosts.
    pub address: String,
    /// There are none until the name has been looked up.
    pub sockets: Vec<SocketAddr>,
    /// This host was the last to accept a call there.
    pub host: Option<HostId>,
    pub problem: String,
    /// This is `None` during an attempt.
    pub next_attempt: Option<Instant>,
}

impl Target {
    fn new(name: &str, sockets: Vec<SocketAddr>) -> Self {
        let problem = "it has not answered yet".into();
        let (name, address) = (name.into(), name.into());
        Self { name, address, sockets, host: None, problem, next_attempt: Some(Instant::now()) }
    }
}

pub(crate) struct Targets {
    pub list: Vec<Target>,
    /// A name has stood for several hosts, and so says who belongs to the fabric.
    has_roster: bool,
}

/// One address of each family is one host. More are a host each, and are taken from one family.
fn hosts_among(mut sockets: Vec<SocketAddr>) -> Vec<Vec<SocketAddr>> {
    sockets.sort();
    sockets.dedup();
    let (four, six): (Vec<_>, Vec<_>) = sockets.iter().partition(|it| it.is_ipv4());
    match if four.len() >= six.len() { four } else { six } {
        family if family.len() > 1 => family.into_iter().take(MAX_HOSTS).map(|it| vec![it]).collect(),
        _ => vec![sockets],
    }
}

impl Targets {
    pub fn new(names: &[String]) -> Self {
        Self { list: names.iter().map(|name| Target::new(name, Vec::new())).collect(), has_roster: false }
    }

    /// Takes in the result of a look-up. One that fails changes no host, since the name server may be away.
    pub fn follow(&mut self, name: &str, found: io::Result<Vec<SocketAddr>>) {
        let hosts = match found {
            Ok(sockets) => hosts_among(sockets),
            Err(error) => {
                let unknown = self.list.iter_mut().filter(|it| it.name == name && it.sockets.is_empty());
                return unknown.for_each(|target| target.problem = error.to_string());
            }
        };
        let mut earlier: Vec<_> = self.list.extract_if(.., |it| it.name == name).collect();
        for sockets in &hosts {
            let known =
                earlier.iter().position(|it| it.sockets == *sockets).map(|it| earlier.swap_remove(it));
            let address = if hosts.len() > 1 { sockets[0].to_string() } else { name.into() };
            self.list.push(Target { address, ..known.unwrap_or_else(|| Target::new(name, sockets.clone())) });
        }
        self.list.sort_by(|one, other| one.name.cmp(&other.name));
        self.has_roster |= hosts.len() > 1;
    }

    /// Says whether a host whose link is down has gone for good. It may have called us before we could call it.
    pub fn has_left(&self, host: HostId, address: &str) -> bool {
        let is_at = |it: &Target| it.sockets.iter().any(|socket| socket.ip().to_string() == address);
        self.has_roster && !self.list.iter().any(|it| it.host.map_or_else(|| is_at(it), |its| its == host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(targets: &mut Targets, found: &[&str]) -> Vec<String> {
        targets.follow("hubs:1", Ok(found.iter().map(|it| it.parse().unwrap()).collect()));
        targets.list.iter().map(|it| it.address.clone()).collect()
    }

    #[test]
    fn a_name_is_followed_as_hosts_come_and_go() {
        let targets = &mut Targets::new(&["hubs:1".into()]);
        assert_eq!(after(targets, &["[::1]:1", "10.0.0.1:1"]), ["hubs:1"]);
        assert_eq!(after(targets, &["10.0.0.2:1", "[::1]:1", "10.0.0.1:1"]), ["10.0.0.1:1", "10.0.0.2:1"]);
        (targets.list[0].host, targets.list[1].host) = (Some(HostId(1)), Some(HostId(2)));
        targets.follow("hubs:1", Err(io::ErrorKind::TimedOut.into()));
        assert_eq!(after(targets, &["10.0.0.3:1", "10.0.0.1:1"]), ["10.0.0.1:1", "10.0.0.3:1"]);
        assert_eq!(targets.list[0].host, Some(HostId(1)));
        let hosts = [(1, "10.0.0.1:1"), (2, "10.0.0.2:1"), (3, "10.0.0.3"), (4, "10.0.0.4")];
        assert_eq!(
            hosts.map(|(host, address)| targets.has_left(HostId(host), address)),
            [false, true, false, true]
        );
    }
}
