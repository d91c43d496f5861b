//! The hub's sockets. It never waits for one client, which may be stopped in a debugger.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use serde::Serialize;
use softefa_fabric::control::protocol;
use softefa_fabric::control::protocol::{Reply, Request, VERSION};
use softefa_fabric::topology::{PortId, ProcessId, ProcessInfo, RunId};

use crate::registry::{Registry, RequestError};
use crate::state::{HubState, RunState};

/// The server pauses this long when descriptors have run out, since `poll` cannot wait for one.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(1);

/// The counters of a node whose files are mounted are written this often.
const COUNTER_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Unversioned,
    Client,
    KeepAlive,
    Attached(ProcessId),
    /// The process's node has been removed.
    Evicted(ProcessId),
}

struct Connection {
    socket: OwnedFd,
    role: Role,
    outbox: VecDeque<(Reply, Vec<OwnedFd>)>,
    /// These rules end with the connection.
    rules: Vec<u64>,
    run: Option<RunId>,
    checks: bool,
    spool: Option<OwnedFd>,
    trace: Option<OwnedFd>,
    /// Its reply waits until the linked hosts have this revision of our state. So a node or a rule is
    /// known everywhere by the time that its maker goes on.
    awaits: u64,
    closed: bool,
}

pub(crate) struct Server {
    listener: OwnedFd,
    hub: Arc<HubState>,
    connections: Vec<Connection>,
    /// This is closed for a moment to turn a caller away, when there is no other descriptor.
    spare: Option<OwnedFd>,
}

impl Server {
    pub fn new(listener: OwnedFd, hub: Arc<HubState>, gateway: Option<OwnedFd>) -> Self {
        let gateway = gateway.map(|socket| Connection::new(socket, Role::Attached(ProcessId::GATEWAY)));
        Self { spare: listener.try_clone().ok(), listener, hub, connections: gateway.into_iter().collect() }
    }

    pub fn run(mut self) {
        let (hub, mut refreshed_at) = (self.hub.clone(), Instant::now());
        loop {
            match hub.run_state() {
                RunState::Stop => return,
                RunState::StopWhenReleased if !self.is_held() => return,
                _ => {}
            }
            let events = self.wait();
            let registry = &mut *hub.registry();
            let revision = registry.remote_hosts.revision;
            // Departures go first: what a process held must be free for a request made after its end.
            for hung_up in [true, false] {
                for (index, events) in events.iter().enumerate() {
                    if events.contains(PollFlags::HUP) == hung_up && events.intersects(!PollFlags::OUT) {
                        while hub.run_state() != RunState::Stop && self.serve(registry, index) && hung_up {}
                    }
                }
            }
            if refreshed_at.elapsed() >= COUNTER_INTERVAL {
                registry.mounted_nodes().iter().for_each(|node| drop(registry.refresh_counters(node)));
                refreshed_at = Instant::now();
            }
            for connection in &mut self.connections {
                connection.flush(registry, &hub);
            }
            if registry.remote_hosts.revision != revision {
                hub.gateway.wake();
            }
            self.connections.retain(|connection| !connection.closed);
            self.accept();
        }
    }

    fn is_held(&self) -> bool {
        self.connections.iter().any(|c| c.role == Role::KeepAlive)
    }

    /// Sleeps, and returns the events of each connection.
    fn wait(&self) -> Vec<PollFlags> {
        let registry = self.hub.registry();
        // A client gets no new reply until it has taken the last, which bounds its outbox.
        let interest = |c: &Connection| match c.outbox.back() {
            None => PollFlags::IN,
            Some(_) if !registry.remote_hosts.have_acked(c.awaits) => PollFlags::empty(),
            Some((reply, _)) if reply.is_notice() => PollFlags::IN | PollFlags::OUT,
            Some(_) => PollFlags::OUT,
        };
        let mut fds: Vec<_> = self.connections.iter().map(|c| PollFd::new(&c.socket, interest(c))).collect();
        let limit = COUNTER_INTERVAL.try_into().ok().filter(|_| !registry.mounted_nodes().is_empty());
        drop(registry);
        fds.extend([
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.hub.server, PollFlags::IN),
        ]);
        let _ = rustix::event::poll(&mut fds, limit.as_ref());
        if fds.last().is_some_and(|waker| !waker.revents().is_empty()) {
            self.hub.server.drain();
        }
        fds[..self.connections.len()].iter().map(PollFd::revents).collect()
    }

    fn accept(&mut self) {
        let accept =
            || rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        match accept() {
            Ok(socket) => self.connections.push(Connection::new(socket, Role::Unversioned)),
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

    /// Linux limits the descriptors that a user has in transit. One that was just received has made room for
    /// itself, so it is passed on before another sender can take that room.
    fn notify(&mut self, registry: &Registry, process: ProcessId, notice: Reply, fds: Vec<OwnedFd>) {
        if let Some(recipient) = self.connections.iter_mut().find(|c| c.role == Role::Attached(process)) {
            recipient.outbox.push_back((notice, fds));
            recipient.flush(registry, &self.hub);
        }
    }

    /// Serves one request, and says whether there was one.
    fn serve(&mut self, registry: &mut Registry, index: usize) -> bool {
        let connection = &mut self.connections[index];
        match (protocol::receive(&connection.socket, RecvFlags::empty()), connection.role) {
            (Ok((Request::Offer { from, to, slots, serial }, ring)), Role::Attached(process)) => {
                let origin = registry.origin(PortId { process, index: from });
                self.notify(registry, to.process, Reply::Offer { origin, to: to.index, slots, serial }, ring)
            }
            (Ok((Request::Decline { to, serial }, _)), Role::Attached(by)) => {
                self.notify(registry, to.process, Reply::Declined { by, to: to.index, serial }, Vec::new())
            }
            (Ok((Request::WakeGateway, _)), Role::Attached(_)) => self.hub.gateway.end_sleep(),
            (
                Ok((Request::Offer { .. } | Request::Decline { .. } | Request::WakeGateway, _)),
                Role::Evicted(_),
            ) => {}
            (Ok((request, fds)), _) => {
                tracing::trace!(?request);
                let is_shared = matches!(
                    request,
                    Request::Describe { .. }
                        | Request::AddNode { .. }
                        | Request::RemoveNode(_)
                        | Request::AddRule { .. }
                        | Request::RemoveRules(_)
                        | Request::BeginRun(_)
                        | Request::Check
                        | Request::AskHosts
                );
                let reply = self.handle_request(registry, index, request, fds);
                let connection = &mut self.connections[index];
                connection.awaits = if is_shared { registry.remote_hosts.revision } else { 0 };
                connection.outbox.push_back(reply.unwrap_or_else(|error| match error {
                    RequestError::Exhausted(resource, why) => (Reply::Exhausted(resource, why), Vec::new()),
                    error => (Reply::Refused(error.to_string()), Vec::new()),
                }));
            }
            (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => return false,
            // This is reported once if the peer left a message unread. What it sent is still queued.
            (Err(error), _) if error.kind() == io::ErrorKind::ConnectionReset => {}
            (Err(_), role) => {
                if let Role::Attached(process) = role {
                    registry.detach(process);
                    self.hub.gateway.end_sleep();
                } else if let Role::Evicted(process) = role {
                    registry.release_id(process);
                }
                registry.remove_rules(&connection.rules);
                if connection.checks {
                    registry.end_check(connection.run);
                }
                if let Some(run) = connection.run {
                    registry.end_run(run);
                }
                (connection.role, connection.closed) = (Role::Unversioned, true);
                return false;
            }
        }
        true
    }

    fn handle_request(
        &mut self,
        registry: &mut Registry,
        index: usize,
        request: Request,
        mut fds: Vec<OwnedFd>,
    ) -> Result<(Reply, Vec<OwnedFd>), RequestError> {
        let mut servers = self.connections.iter().filter(|it| it.role == Role::KeepAlive && it.run.is_none());
        let is_recorded = match request {
            Request::Capture => servers.any(|it| it.spool.is_some()),
            Request::Trace => servers.any(|it| it.trace.is_some()),
            _ => false,
        };
        let Connection { role, socket, rules, run, checks, spool, trace, .. } = &mut self.connections[index];
        let reply = match (request, *role) {
            (Request::Hello { version: VERSION }, Role::Unversioned) => {
                *role = Role::Client;
                Reply::Done
            }
            (Request::Hello { version }, _) => return Err(RequestError::Version(version)),
            (_, Role::Unversioned) => return Err(RequestError::OutOfTurn),
            // Its QPs are gone already, and it should be able to clean up.
            (Request::ReleaseQp { .. }, Role::Evicted(_)) => Reply::Done,
            (_, Role::Evicted(_)) => return Err(RequestError::Evicted),
            (Request::Release, Role::KeepAlive) => {
                *role = Role::Client;
                let is_stopping = self.hub.run_state() != RunState::Serve && !self.is_held();
                // The host relies on this answer, so no later client may hold the hub after all.
                if is_stopping {
                    self.hub.set_run_state(RunState::Stop);
                }
                Reply::Released { is_stopping }
            }
            (Request::Hold, Role::Client) => {
                *role = Role::KeepAlive;
                Reply::Done
            }
            (Request::Describe { node, spec }, _) => Reply::Cards(registry.describe(&node, &spec)?),
            (Request::AddNode { node, spec }, _) => registry.add_node(&node, &spec).map(|()| Reply::Done)?,
            (Request::RemoveNode(node), _) => {
                for process in registry.remove_node(&node)? {
                    let attached =
                        self.connections.iter_mut().filter(|it| it.role == Role::Attached(process));
                    attached.for_each(|connection| connection.role = Role::Evicted(process));
                }
                self.hub.gateway.end_sleep();
                Reply::Done
            }
            (Request::Nodes, _) => return in_file(&registry.nodes()),
            (Request::ProvideFiles(node, wanted), _) => Reply::Files(registry.provide_files(&node, wanted)?),
            (Request::ProvideShim(node), _) => registry.provide_shim(&node).map(|()| Reply::Done)?,
            (Request::ProvideGpus(node), _) => registry.provide_gpus(&node).map(|()| Reply::Done)?,
            (Request::GpuMemory(node), _) => return Ok((Reply::Done, vec![registry.gpu_memory(&node)?])),
            (Request::RefreshCounters(node), _) => registry.refresh_counters(&node).map(|()| Reply::Done)?,
            (Request::ProvideMounts(node), _) => registry.provide_mounts(&node).map(|()| Reply::Done)?,
            (Request::AskHosts, _) => {
                registry.remote_hosts.ask();
                Reply::Done
            }
            (Request::StatsSnapshot, _) => return in_file(&registry.snapshot()),
            (Request::Rules, _) => return in_file(&registry.rule_set.list()),
            (Request::AddRule { rule, seed }, _) => {
                let id = registry.add_rule(rule.parse()?, seed)?;
                if *role == Role::KeepAlive {
                    rules.push(id);
                }
                Reply::RuleId(id)
            }
            (Request::RemoveRules(ids), _) => {
                for text in registry.remove_rules(&ids) {
                    registry.rule_set.drop_remote(&text);
                    registry.remote_hosts.revoke(text);
                }
                Reply::Done
            }
            (Request::Instance(node), _) => return in_file(&registry.instance(&node)?),
            (Request::Findings, _) => return in_file(&registry.findings()),
            (Request::Waits, _) => return in_file(&registry.waits()),
            (Request::BeginRun(scope), Role::KeepAlive) if run.is_none() && !*checks => {
                *run = Some(scope.id);
                registry.begin_run(scope);
                Reply::Done
            }
            (Request::RunSnapshot(id), _) => return in_file(&registry.run_snapshot(id)),
            (Request::RunFindings(id), _) => return in_file(&registry.run_findings(id)),
            (Request::ResTrack(node), _) => return in_file(&registry.restrack(&node)),
            (Request::Check, Role::KeepAlive) if !*checks => {
                *checks = true;
                registry.begin_check(*run);
                Reply::Done
            }
            (Request::Capture, Role::KeepAlive) if is_recorded => {
                return Err(RequestError::Recorded("capturing"));
            }
            (Request::Trace, Role::KeepAlive) if is_recorded => {
                return Err(RequestError::Recorded("tracing"));
            }
            (Request::Trace, Role::KeepAlive) => {
                *trace = fds.pop();
                Reply::Done
            }
            (Request::Capture, Role::KeepAlive) => {
                *spool = fds.pop();
                Reply::Done
            }
            (Request::Peers, _) => return in_file(&registry.remote_hosts.peers),
            (Request::Processes, _) => return in_file(&registry.processes()),
            (Request::Attach { node, node_use, program, runs }, Role::Client) => {
                let peer = getsockopt(socket, PeerCredentials).map_err(io::Error::from)?;
                let pid = peer.pid().try_into().ok().filter(|&pid| pid != 0);
                let info =
                    ProcessInfo { node, node_use, program, pid, uid: peer.uid(), queue_pairs: 0, runs };
                let (process, mut fds) = registry.attach(info)?;
                *role = Role::Attached(process);
                // One run's instruments are not for another's processes. The innermost run captures or traces.
                let is_over_it = |it: &&Connection| it.run.is_none_or(|run| registry.is_in_run(process, run));
                let holders =
                    || self.connections.iter().filter(|it| it.role == Role::KeepAlive).filter(is_over_it);
                let spool = holders().rev().find_map(|it| it.spool.as_ref());
                let trace = holders().rev().find_map(|it| it.trace.as_ref());
                for file in spool.into_iter().chain(trace) {
                    fds.push(file.try_clone()?);
                }
                let (is_captured, is_traced) = (spool.is_some(), trace.is_some());
                let is_checked = registry.is_checked(process);
                return Ok((Reply::Attached { process, is_checked, is_captured, is_traced }, fds));
            }
            (Request::Take { card, resource, amount }, Role::Attached(process)) => {
                registry.take(process, card, resource, amount).map(|()| Reply::Done)?
            }
            (Request::ClaimQp { card, port: index }, Role::Attached(process)) => {
                Reply::Qp(registry.claim_qp(PortId { process, index }, card)?)
            }
            (Request::ReleaseQp { card, qp }, Role::Attached(process)) => {
                registry.release_qp(process, card, qp).map(|()| Reply::Done)?
            }
            (Request::LeaseKeys, Role::Attached(process)) => {
                Reply::Keys { first: registry.lease_keys(process)? }
            }
            _ => return Err(RequestError::OutOfTurn),
        };
        Ok((reply, Vec::new()))
    }
}

fn in_file(value: &impl Serialize) -> Result<(Reply, Vec<OwnedFd>), RequestError> {
    let mut file =
        File::from(rustix::fs::memfd_create("softefa-reply", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)?;
    Ok((Reply::InFile, vec![file.into()]))
}

impl Connection {
    fn new(socket: OwnedFd, role: Role) -> Self {
        Self {
            socket,
            role,
            outbox: VecDeque::new(),
            rules: Vec::new(),
            run: None,
            checks: false,
            spool: None,
            trace: None,
            awaits: 0,
            closed: false,
        }
    }

    fn flush(&mut self, registry: &Registry, hub: &HubState) {
        while registry.remote_hosts.have_acked(self.awaits)
            && let Some((reply, fds)) = self.outbox.front()
        {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            match protocol::send(&self.socket, reply, &fds, SendFlags::empty()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if protocol::is_congestion(&error) => return thread::sleep(SHORTAGE_PAUSE),
                // Any other failure is a closed socket, which the next read finds.
                Ok(()) | Err(_) => {}
            }
            if reply.is_notice()
                && let Role::Attached(process) = self.role
            {
                registry.alert(process);
                if process == ProcessId::GATEWAY {
                    hub.gateway.end_sleep();
                }
            }
            self.outbox.pop_front();
        }
    }
}
