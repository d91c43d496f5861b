//! The hub's sockets. It never waits for one client, which may be stopped in a debugger.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use std::thread;
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use serde::Serialize;

use super::common::{Common, Order};
use super::registry::{Denial, Registry};
use crate::Tenant;
use crate::directory::ProcessId;
use crate::protocol::{self, Reply, Request, VERSION};

/// The pause when descriptors have run out, which `poll` cannot wait for.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Stranger,
    Visitor,
    Holder,
    Member(ProcessId),
}

struct Connection {
    socket: OwnedFd,
    role: Role,
    outbox: VecDeque<(Reply, Vec<OwnedFd>)>,
    /// Those that end with it.
    rules: Vec<u64>,
    checks: bool,
    spool: Option<OwnedFd>,
    /// Its reply waits until the linked hosts have this revision of the roster. So a node or a rule is
    /// known everywhere by the time that its maker goes on.
    awaits: u64,
    closed: bool,
}

pub(super) struct Server {
    listener: OwnedFd,
    hub: Arc<Common>,
    connections: Vec<Connection>,
    /// Given up for a moment to turn a caller away, when there is no other descriptor.
    spare: Option<OwnedFd>,
}

impl Server {
    pub fn new(listener: OwnedFd, hub: Arc<Common>, gateway: Option<OwnedFd>) -> Self {
        let gateway = gateway.map(|socket| Connection::new(socket, Role::Member(ProcessId::GATEWAY)));
        Self { spare: listener.try_clone().ok(), listener, hub, connections: gateway.into_iter().collect() }
    }

    pub fn run(mut self) {
        let hub = self.hub.clone();
        loop {
            match hub.order() {
                Order::Stop => return,
                Order::StopWhenReleased if self.connections.iter().all(|c| c.role != Role::Holder) => return,
                _ => {}
            }
            let events = self.wait();
            let registry = &mut *hub.registry();
            let revision = registry.abroad.revision;
            // Departures go first: what a process held must be free for a request made after its end.
            for hung_up in [true, false] {
                for (index, events) in events.iter().enumerate() {
                    if events.contains(PollFlags::HUP) == hung_up && events.intersects(!PollFlags::OUT) {
                        while self.serve(registry, index) && hung_up {}
                    }
                }
            }
            for connection in &mut self.connections {
                connection.flush(registry, &hub);
            }
            if registry.abroad.revision != revision {
                hub.gateway.wake();
            }
            self.connections.retain(|connection| !connection.closed);
            self.accept();
        }
    }

    /// The events of each connection.
    fn wait(&self) -> Vec<PollFlags> {
        let registry = self.hub.registry();
        // A client gets no new reply until it has taken the last, which bounds its outbox.
        let interest = |c: &Connection| match c.outbox.back() {
            None => PollFlags::IN,
            Some(_) if !registry.abroad.has_heard(c.awaits) => PollFlags::empty(),
            Some((reply, _)) if reply.is_notice() => PollFlags::IN | PollFlags::OUT,
            Some(_) => PollFlags::OUT,
        };
        let mut fds: Vec<_> = self.connections.iter().map(|c| PollFd::new(&c.socket, interest(c))).collect();
        drop(registry);
        fds.extend([
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.hub.server, PollFlags::IN),
        ]);
        let _ = rustix::event::poll(&mut fds, None);
        if fds.last().is_some_and(|waker| !waker.revents().is_empty()) {
            self.hub.server.drain();
        }
        fds[..self.connections.len()].iter().map(PollFd::revents).collect()
    }

    fn accept(&mut self) {
        let accept =
            || rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        match accept() {
            Ok(socket) => self.connections.push(Connection::new(socket, Role::Stranger)),
            Err(Errno::AGAIN) => {}
            Err(error) => {
                self.spare = None;
                let refusal = Reply::Refused(format!("it cannot take another connection: {error}"));
                match accept() {
                    Ok(socket) => drop(protocol::send(socket, &refusal, &[], SendFlags::empty())),
                    Err(_) => thread::sleep(SHORTAGE_PAUSE),
                }
                self.spare = self.listener.try_clone().ok();
            }
        }
    }

    fn notify(&mut self, process: ProcessId, notice: Reply, fds: Vec<OwnedFd>) {
        if let Some(recipient) = self.connections.iter_mut().find(|c| c.role == Role::Member(process)) {
            recipient.outbox.push_back((notice, fds));
        }
    }

    /// Serves one request, and says whether there was one.
    fn serve(&mut self, registry: &mut Registry, index: usize) -> bool {
        let connection = &mut self.connections[index];
        match (protocol::receive(&connection.socket, RecvFlags::empty()), connection.role) {
            (Ok((Request::Offer { to, slots, serial }, ring)), Role::Member(from)) => {
                self.notify(to, Reply::Offer { origin: registry.origin(from), slots, serial }, ring)
            }
            (Ok((Request::Decline { to, serial }, _)), Role::Member(by)) => {
                self.notify(to, Reply::Declined { by, serial }, Vec::new())
            }
            (Ok((Request::Knock, _)), Role::Member(_)) => self.hub.gateway.end_sleep(),
            (Ok((request, fds)), _) => {
                tracing::trace!(?request);
                let is_shared = matches!(
                    request,
                    Request::Describe { .. } | Request::AddRule { .. } | Request::RemoveRules(_)
                );
                let reply = self.answer(registry, index, request, fds);
                let connection = &mut self.connections[index];
                connection.awaits = if is_shared { registry.abroad.revision } else { 0 };
                connection.outbox.push_back(reply.unwrap_or_else(|denial| match denial {
                    Denial::Exhausted(resource) => (Reply::Exhausted(resource), Vec::new()),
                    denial => (Reply::Refused(denial.to_string()), Vec::new()),
                }));
            }
            (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => return false,
            // Reported once if the peer left a message unread. What it sent is still queued.
            (Err(error), _) if error.kind() == io::ErrorKind::ConnectionReset => {}
            (Err(_), role) => {
                if let Role::Member(process) = role {
                    registry.detach(process);
                    self.hub.gateway.end_sleep();
                }
                registry.remove_rules(&connection.rules);
                (connection.role, connection.closed) = (Role::Stranger, true);
                return false;
            }
        }
        true
    }

    fn answer(
        &mut self,
        registry: &mut Registry,
        index: usize,
        request: Request,
        mut fds: Vec<OwnedFd>,
    ) -> Result<(Reply, Vec<OwnedFd>), Denial> {
        let is_attaching = matches!(request, Request::Attach { .. } | Request::Capture);
        let others = || self.connections.iter().filter(|it| is_attaching && !it.closed);
        let is_checked = others().any(|it| it.checks);
        let any_spool = others().find_map(|it| it.spool.as_ref()).map(OwnedFd::try_clone).transpose()?;
        let Connection { role, socket, rules, checks, spool, .. } = &mut self.connections[index];
        let reply = match (request, *role) {
            (Request::Hello { version: VERSION }, Role::Stranger) => {
                *role = Role::Visitor;
                Reply::Done
            }
            (Request::Hello { version }, _) => return Err(Denial::Version(version)),
            (_, Role::Stranger) => return Err(Denial::OutOfTurn),
            (Request::Hold, Role::Visitor) => {
                *role = Role::Holder;
                Reply::Done
            }
            (Request::Describe { node, equipment }, _) => Reply::Cards(registry.describe(&node, &equipment)?),
            (Request::ProvideShim(node), _) => registry.provide_shim(&node).map(|()| Reply::Done)?,
            (Request::RefreshCounters(node), _) => registry.refresh_counters(&node).map(|()| Reply::Done)?,
            (Request::Tally, _) => return in_file(&registry.tally()),
            (Request::Rules, _) => return in_file(&registry.board.list()),
            (Request::AddRule { rule, seed }, _) => {
                let id = registry.add_rule(rule.parse()?, seed)?;
                rules.extend(Some(id).filter(|_| *role == Role::Holder));
                Reply::RuleId(id)
            }
            (Request::RemoveRules(ids), _) => {
                for text in registry.remove_rules(&ids) {
                    registry.board.disown(&text);
                    registry.abroad.repeal(text);
                }
                Reply::Done
            }
            (Request::Instance(node), _) => return in_file(&registry.instance(&node)?),
            (Request::Findings, _) => return in_file(&registry.findings()),
            (Request::Inventory(node), _) => return in_file(&registry.inventory(&node)),
            (Request::Check, Role::Holder) => {
                *checks = true;
                Reply::Done
            }
            (Request::Capture, Role::Holder) if any_spool.is_some() => return Err(Denial::Captured),
            (Request::Capture, Role::Holder) => {
                *spool = fds.pop();
                Reply::Done
            }
            (Request::Peers, _) => return in_file(&registry.abroad.peers),
            (Request::Tenants, _) => return in_file(&registry.tenants()),
            (Request::Attach { node, tenancy, program }, Role::Visitor) => {
                let peer = getsockopt(socket, PeerCredentials).map_err(io::Error::from)?;
                let pid = peer.pid().try_into().ok().filter(|&pid| pid != 0);
                let (process, fds) = registry.attach(Tenant {
                    node,
                    tenancy,
                    program,
                    pid,
                    uid: peer.uid(),
                    queue_pairs: 0,
                })?;
                *role = Role::Member(process);
                return Ok((
                    Reply::Attached { process, is_checked },
                    fds.into_iter().chain(any_spool).collect(),
                ));
            }
            (Request::Take { card, resource, amount }, Role::Member(process)) => {
                registry.take(process, card, resource, amount).map(|()| Reply::Done)?
            }
            (Request::ClaimQp { card }, Role::Member(process)) => {
                Reply::Qp(registry.claim_qp(process, card)?)
            }
            (Request::ReleaseQp { card, qp }, Role::Member(process)) => {
                registry.release_qp(process, card, qp).map(|()| Reply::Done)?
            }
            (Request::LeaseKeys, Role::Member(process)) => {
                Reply::Keys { first: registry.lease_keys(process)? }
            }
            _ => return Err(Denial::OutOfTurn),
        };
        Ok((reply, Vec::new()))
    }
}

fn in_file(value: &impl Serialize) -> Result<(Reply, Vec<OwnedFd>), Denial> {
    let mut file =
        File::from(rustix::fs::memfd_create("softefa-reply", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)?;
    Ok((Reply::InFile, vec![file.into()]))
}

impl Connection {
    fn new(socket: OwnedFd, role: Role) -> Self {
        let (outbox, rules) = Default::default();
        Self { socket, role, outbox, rules, checks: false, spool: None, awaits: 0, closed: false }
    }

    fn flush(&mut self, registry: &Registry, hub: &Common) {
        while registry.abroad.has_heard(self.awaits)
            && let Some((reply, fds)) = self.outbox.front()
        {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            match protocol::send(&self.socket, reply, &fds, SendFlags::empty()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if protocol::is_congestion(&error) => return thread::sleep(SHORTAGE_PAUSE),
                // Any other failure is a closed socket, which the next read finds.
                Ok(()) | Err(_) => {}
            }
            if let (true, Role::Member(process)) = (reply.is_notice(), self.role) {
                registry.alert(process);
                (process == ProcessId::GATEWAY).then(|| hub.gateway.end_sleep());
            }
            self.outbox.pop_front();
        }
    }
}
