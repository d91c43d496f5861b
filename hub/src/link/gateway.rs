//! The thread that keeps the links up, and moves everything over them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags};
use softefa_fabric::ring::{Urgency, WakeOn};
use softefa_fabric::topology::{HostId, MAX_HOSTS, Peer, ProcessId};
use softefa_os::stderr::say;

use super::LinkError;
use super::connection::{Connection, Outbox};
use super::dialer::Dialer;
use super::handshake::{Authenticated, Side};
use super::io_backend::IoBackend;
use super::message::Message;
use super::relay::{Outboxes, Relay};
use super::session::{LinkSession, LinkState};
use crate::config::Links;
use crate::registry::remote_hosts::RemoteHosts;
use crate::state::{GatewayParts, HubState};

/// The gateway stays awake this long after its last work, because waking it takes two threads' turns.
const LINGER: Duration = Duration::from_micros(300);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// A change is printed only if it lasts this long. Two hosts that call each other drop one connection.
const NEWS_INTERVAL: Duration = Duration::from_millis(100);
const WAITS_INTERVAL: Duration = Duration::from_millis(500);

struct Link {
    connection: Connection,
    session: LinkSession,
    /// The host with the lower id made this link, so both hosts keep it if there are two.
    is_preferred: bool,
}

#[derive(Default)]
struct LinkTable(BTreeMap<HostId, Link>);

impl Outboxes for LinkTable {
    fn to(&mut self, host: HostId) -> Option<&mut Outbox> {
        let link = self.0.get_mut(&host).filter(|link| link.session.is_linked())?;
        Some(&mut link.connection.outbox)
    }
}

pub(crate) struct Gateway {
    hub: Arc<HubState>,
    own: HostId,
    dialer: Dialer,
    backend: IoBackend,
    relay: Relay,
    links: LinkTable,
    /// These hosts' links have ended. Each has its address and the reason.
    lost: BTreeMap<HostId, (String, String)>,
    revision_sent: u64,
    questions_sent: u64,
    waits_sent_at: Instant,
    printed: (Vec<Peer>, Instant),
    is_quiet: bool,
}

impl Gateway {
    pub fn new(links: &Links, hub: Arc<HubState>, parts: GatewayParts) -> io::Result<Self> {
        let own = parts.routes.own_host();
        let mut gateway = Self {
            own,
            dialer: Dialer::new(links, own, hub.gateway.clone())?,
            backend: IoBackend::new(),
            relay: Relay::new(parts),
            hub,
            links: LinkTable::default(),
            lost: BTreeMap::new(),
            revision_sent: 0,
            questions_sent: 0,
            waits_sent_at: Instant::now(),
            printed: (Vec::new(), Instant::now()),
            is_quiet: links.is_quiet,
        };
        gateway.sync_control();
        Ok(gateway)
    }

    pub fn run(mut self) {
        let (mut worked_at, mut synced_at) = (Instant::now(), Instant::now());
        while !self.hub.is_stopping() {
            let now = Instant::now();
            if self.hub.gateway.was_woken() || now - synced_at >= LONGEST_SLEEP {
                self.sync_control();
                synced_at = now;
            }
            if self.step(now) {
                worked_at = Instant::now();
            } else if now - worked_at >= LINGER {
                self.sleep();
                continue;
            }
            // The program that has just been given something may share this core.
            thread::yield_now();
        }
        for (&host, Link { connection, .. }) in &mut self.links.0 {
            connection.outbox.post(&Message::report(self.hub.registry().report_for(host)), &[]);
            connection.outbox.post(&Message::Goodbye, &[]);
        }
        self.step(Instant::now());
    }

    fn step(&mut self, now: Instant) -> bool {
        let mut worked = self.relay.collect(&mut self.links);
        let mut transfers: Vec<_> =
            self.links.0.values_mut().flat_map(|it| it.connection.transfers(now)).collect();
        let mut results = self.backend.transfer(&mut transfers).into_iter();
        for host in self.links.0.keys().copied().collect::<Vec<_>>() {
            let results = [(); 2].map(|()| results.next().expect("each link has two"));
            match self.read_link(host, now, results) {
                Ok(moved) => worked |= moved,
                Err(error) => self.close(host, &error),
            }
        }
        self.relay.kick(Urgency::Ordinary);
        worked
    }

    fn sleep(&mut self) {
        self.relay.kick(Urgency::Stalled);
        self.relay.wakers.of(ProcessId::GATEWAY).prepare_to_wait(WakeOn::Any);
        if !self.relay.collect(&mut self.links) {
            let interest = |it: &Connection| {
                if it.has_unsent() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
            };
            let mut fds: Vec<_> = self
                .links
                .0
                .values()
                .map(|it| PollFd::new(&it.connection.socket, interest(&it.connection)))
                .collect();
            fds.push(PollFd::new(&*self.hub.gateway, PollFlags::IN));
            let _ = rustix::event::poll(&mut fds, LONGEST_SLEEP.try_into().ok().as_ref());
            self.hub.gateway.drain();
        }
        self.relay.wakers.of(ProcessId::GATEWAY).mark_awake();
    }

    fn read_link(
        &mut self,
        host: HostId,
        now: Instant,
        results: [io::Result<usize>; 2],
    ) -> Result<bool, LinkError> {
        let link = self.links.0.get_mut(&host).expect("only `close` removes it");
        let moved = link.connection.transferred(now, results)?;
        let Connection { inbox, outbox, .. } = &mut link.connection;
        link.session.read(host, inbox, outbox, &mut self.relay, &self.hub)?;
        Ok(moved)
    }

    fn open(&mut self, authenticated: Authenticated, side: Side, address: String) {
        let (host, is_preferred) =
            (authenticated.host, (side == Side::Caller) == (self.own < authenticated.host));
        let is_spare = self.links.0.get(&host).is_some_and(|old| old.is_preferred && !is_preferred);
        if host != self.own && !is_spare {
            self.close(host, &LinkError::Closed);
            let mut connection = Connection::new(authenticated);
            connection.outbox.post(&Message::HostState(self.hub.registry().host_state()), &[]);
            self.links.0.insert(host, Link { connection, session: LinkSession::new(address), is_preferred });
        }
    }

    fn close(&mut self, host: HostId, error: &LinkError) {
        let Some(Link { session: LinkSession { address, state, .. }, .. }) = self.links.0.remove(&host)
        else {
            return;
        };
        self.relay.link_lost(host);
        match error {
            LinkError::Stopped => self.hub.registry().forget(host),
            _ => self.hub.registry().unlink(host),
        }
        let problem = if let LinkState::Refused(reason) = state { reason } else { error.to_string() };
        for target in self.dialer.targets.list.iter_mut().filter(|it| it.host == Some(host)) {
            target.problem.clone_from(&problem);
        }
        self.lost.retain(|_, (other, _)| *other != address);
        if self.lost.len() < MAX_HOSTS {
            self.lost.insert(host, (address, problem));
        }
        self.hub.gateway.wake();
    }

    /// Opens new connections, and tells the hub and the other hosts what has changed.
    fn sync_control(&mut self) {
        while let Some((authenticated, side, address)) = self.dialer.next_authenticated() {
            self.open(authenticated, side, address);
        }
        let unlinked = self.hub.registry().remote_hosts.unlinked();
        for (host, _) in
            unlinked.into_iter().filter(|(host, address)| self.dialer.targets.has_left(*host, address))
        {
            self.hub.registry().forget(host);
            self.lost.remove(&host);
        }
        self.dialer.start_attempts(|host| self.links.0.contains_key(&host));
        let peers = self.peers();
        self.print_changes(&peers);

        let mut registry = self.hub.registry();
        for (&host, link) in self.links.0.iter_mut().filter(|(_, link)| link.session.is_linked()) {
            for text in registry.remote_hosts.take_revoked(host) {
                link.connection.outbox.post(&Message::Revoke(text), &[]);
            }
        }
        let mut news = Vec::new();
        let RemoteHosts { revision, questions, .. } = registry.remote_hosts;
        let new_revisions = revision - std::mem::replace(&mut self.revision_sent, revision);
        let new_questions = questions - std::mem::replace(&mut self.questions_sent, questions);
        news.extend((new_questions > 0).then_some(Message::Question));
        if new_revisions > new_questions {
            news.push(Message::HostState(registry.host_state()));
        } else if new_questions > 0 {
            news.push(Message::Revision(revision));
        }
        if !self.links.0.is_empty() && self.waits_sent_at.elapsed() >= WAITS_INTERVAL {
            self.waits_sent_at = Instant::now();
            news.push(Message::waits(registry.own_waits()));
        }
        for link in self.links.0.values_mut() {
            news.iter().for_each(|message| link.connection.outbox.post(message, &[]));
        }
        let linked = self.links.0.values().filter(|link| link.session.is_linked());
        let acked_revision = linked.map(|link| link.session.acked_revision).min();
        registry.remote_hosts.peers = peers;
        if std::mem::replace(&mut registry.remote_hosts.acked_revision, acked_revision) != acked_revision {
            self.hub.server.wake();
        }
    }

    fn peers(&mut self) -> Vec<Peer> {
        let is_up = |link: &&Link| link.session.is_linked() && link.session.acked_revision > 0;
        let up: BTreeMap<_, _> = self
            .links
            .0
            .iter()
            .filter(|(_, link)| is_up(link))
            .map(|(host, link)| (*host, &link.session.address))
            .collect();
        self.lost.retain(|host, (address, _)| !up.contains_key(host) && up.values().all(|it| *it != address));

        let targets = || self.dialer.targets.list.iter();
        // A host may have addresses on which its hub does not listen, so one for each name is enough.
        let is_reached = |name: &String| {
            targets().any(|it| {
                it.name == *name && it.host.is_some_and(|host| host == self.own || up.contains_key(&host))
            })
        };
        let named = targets().filter(|it| it.host != Some(self.own)).map(|it| Peer {
            address: it.address.clone(),
            is_awaited: !is_reached(&it.name),
            problem: it.host.is_none_or(|host| !up.contains_key(&host)).then(|| it.problem.clone()),
        });
        let up = up.iter().map(|(host, address)| (host, *address, None));
        let others = up
            .chain(self.lost.iter().map(|(host, (address, problem))| (host, address, Some(problem.clone()))));
        let callers = others.filter(|(host, ..)| targets().all(|it| it.host != Some(**host)));
        named
            .chain(callers.map(|(_, address, problem)| Peer {
                address: address.clone(),
                is_awaited: false,
                problem,
            }))
            .collect()
    }

    fn print_changes(&mut self, peers: &[Peer]) {
        if !self.is_quiet && self.printed.1.elapsed() >= NEWS_INTERVAL {
            peers.iter().filter(|peer| !self.printed.0.contains(peer)).for_each(say);
            self.printed = (peers.to_vec(), Instant::now());
        }
    }
}
