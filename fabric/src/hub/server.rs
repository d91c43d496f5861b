//! The hub's sockets. It never waits for one client, which may be stopped in a debugger.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use serde::Serialize;

use super::registry::{Denial, Registry};
use crate::Tenant;
use crate::directory::ProcessId;
use crate::protocol::{self, Reply, Request, VERSION};

/// The pause when descriptors have run out, which `poll` cannot wait for.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(super) enum Order {
    Serve,
    StopWhenReleased,
    Stop,
}

/// From the hub's owner to its thread.
pub(super) struct Orders {
    latest: AtomicU8,
    changed: OwnedFd,
}

impl Orders {
    pub fn new() -> io::Result<Self> {
        let changed = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { latest: AtomicU8::new(Order::Serve as u8), changed })
    }

    pub fn give(&self, order: Order) {
        self.latest.store(order as u8, Relaxed);
        let _ = rustix::io::write(&self.changed, &1u64.to_ne_bytes());
    }

    fn latest(&self) -> Order {
        let _ = rustix::io::read(&self.changed, &mut [0; 8]);
        Order::from_repr(self.latest.load(Relaxed)).unwrap_or(Order::Stop)
    }
}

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
    closed: bool,
}

pub(super) struct Server {
    listener: OwnedFd,
    orders: Arc<Orders>,
    registry: Registry,
    connections: Vec<Connection>,
}

impl Server {
    pub fn new(listener: OwnedFd, orders: Arc<Orders>, registry: Registry) -> Self {
        Self { listener, orders, registry, connections: Vec::new() }
    }

    pub fn run(mut self) {
        loop {
            match self.orders.latest() {
                Order::Stop => return,
                Order::StopWhenReleased if self.connections.iter().all(|c| c.role != Role::Holder) => return,
                _ => {}
            }
            let events = self.wait();
            // Departures go first: what a process held must be free for a request made after its end.
            for hung_up in [true, false] {
                for (index, events) in events.iter().enumerate() {
                    if events.contains(PollFlags::HUP) == hung_up && events.intersects(!PollFlags::OUT) {
                        while self.serve(index) && hung_up {}
                    }
                }
            }
            for connection in &mut self.connections {
                connection.flush(&self.registry);
            }
            self.connections.retain(|connection| !connection.closed);
            self.accept();
        }
    }

    /// The events of each connection.
    fn wait(&self) -> Vec<PollFlags> {
        // A client gets no new reply until it has taken the last, which bounds its outbox.
        let interest = |c: &Connection| match c.outbox.back() {
            None => PollFlags::IN,
            Some((Reply::Offer { .. }, _)) => PollFlags::IN | PollFlags::OUT,
            Some(_) => PollFlags::OUT,
        };
        let mut fds: Vec<_> = self.connections.iter().map(|c| PollFd::new(&c.socket, interest(c))).collect();
        fds.extend([&self.listener, &self.orders.changed].map(|fd| PollFd::new(fd, PollFlags::IN)));
        let _ = rustix::event::poll(&mut fds, None);
        fds[..self.connections.len()].iter().map(PollFd::revents).collect()
    }

    fn accept(&mut self) {
        match rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => {
                let outbox = VecDeque::new();
                self.connections.push(Connection {
                    socket,
                    role: Role::Stranger,
                    outbox,
                    rules: Vec::new(),
                    checks: false,
                    spool: None,
                    closed: false,
                });
            }
            Err(Errno::AGAIN) => {}
            Err(error) => {
                tracing::error!(%error, "cannot accept a connection");
                thread::sleep(SHORTAGE_PAUSE);
            }
        }
    }

    /// Serves one request, and says whether there was one.
    fn serve(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        match protocol::receive(&connection.socket, RecvFlags::empty()) {
            Ok((Request::Offer { to, slots }, ring)) => {
                let from = connection.role;
                let recipient = self.connections.iter_mut().find(|c| c.role == Role::Member(to));
                if let (Role::Member(from), Some(recipient)) = (from, recipient) {
                    recipient.outbox.push_back((Reply::Offer { from, slots }, ring));
                }
            }
            Ok((request, fds)) => {
                tracing::trace!(?request);
                let reply = self.answer(index, request, fds);
                self.connections[index].outbox.push_back(reply.unwrap_or_else(|denial| match denial {
                    Denial::Exhausted(resource) => (Reply::Exhausted(resource), Vec::new()),
                    denial => (Reply::Refused(denial.to_string()), Vec::new()),
                }));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            // Reported once if the peer left a message unread. What it sent is still queued.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
            Err(_) => {
                if let Role::Member(process) = std::mem::replace(&mut connection.role, Role::Stranger) {
                    self.registry.detach(process);
                }
                self.registry.board.remove(&connection.rules);
                connection.closed = true;
                return false;
            }
        }
        true
    }

    fn answer(
        &mut self,
        index: usize,
        request: Request,
        mut fds: Vec<OwnedFd>,
    ) -> Result<(Reply, Vec<OwnedFd>), Denial> {
        let is_attaching = matches!(request, Request::Attach { .. } | Request::Capture);
        let others = || self.connections.iter().filter(|it| is_attaching && !it.closed);
        let is_checked = others().any(|it| it.checks);
        let any_spool = others().find_map(|it| it.spool.as_ref()).map(OwnedFd::try_clone).transpose()?;
        let (registry, Connection { role, socket, rules, checks, spool, .. }) =
            (&mut self.registry, &mut self.connections[index]);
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
                let id = registry.board.add(*rule, seed)?;
                rules.extend(Some(id).filter(|_| *role == Role::Holder));
                Reply::RuleId(id)
            }
            (Request::RemoveRules(ids), _) => {
                registry.board.remove(&ids);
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
    fn flush(&mut self, registry: &Registry) {
        while let Some((reply, fds)) = self.outbox.front() {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            match protocol::send(&self.socket, reply, &fds, SendFlags::empty()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if protocol::is_congestion(&error) => return thread::sleep(SHORTAGE_PAUSE),
                // Any other failure is a closed socket, which the next read finds.
                Ok(()) | Err(_) => {}
            }
            if let (Reply::Offer { .. }, Role::Member(process)) = (reply, self.role) {
                registry.bell(process).count_offer();
            }
            self.outbox.pop_front();
        }
    }
}
