//! What the hub knows: nodes, cards, attached processes, and who holds what.

mod card_numbers;
pub(crate) mod exports;
mod nodes;
pub(crate) mod numbering;
pub(crate) mod remote_hosts;
pub(crate) mod reports;
pub(crate) mod rules;
mod runs;
mod shortage;
mod waits;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use az::Az;
use rustc_hash::FxHashMap;
use rustix::process::Pid;
use rustix::rand::GetRandomFlags;
use softefa_device_model::abi::{Key, Operation, QpNumber};

use softefa_device_model::profile::{Instance, Resource};
use softefa_fabric::control::protocol::{Origin, VERSION};
use softefa_fabric::fault::{BadRule, Location, Rule};
use softefa_fabric::ring::{Urgency, Wakers};
use softefa_fabric::telemetry::{
    CardSnapshot, DriverCounter, Finding, ProcessStats, ResRow, Shortage, StatsSnapshot, Volume,
};
use softefa_fabric::topology::{
    CardId, CardInfo, CardSerial, FabricDir, HostId, MAX_CARDS, MAX_CARDS_PER_NODE, MAX_HOSTS, MAX_PROCESSES,
    NodeFileSet, NodeName, NodeSpec, NodeUse, PortId, ProcessId, ProcessInfo, QP_TABLE_SIZE, RouteTable,
    RunId,
};
use softefa_os::process_state::WatchedProcess;
use softefa_os::shm::{Others, Shared};
use strum::EnumCount;

use self::card_numbers::CardNumbers;
use self::exports::Exports;
use self::nodes::Node;
use self::numbering::{KeyBlocks, Share};
use self::remote_hosts::RemoteHosts;
use self::reports::RemoteFindings;
use self::rules::RuleSet;
use self::runs::Run;
use self::waits::Departed;
use crate::config::HubConfig;
use crate::node_files::NodeFiles;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("no {0} are left")]
    Exhausted(Resource, Option<Box<Shortage>>),
    #[error("it speaks protocol {VERSION} and this softefa speaks {0}; use one version on a fabric")]
    Version(u32),
    #[error(
        "a fabric has room for {MAX_CARDS} cards, and a node for {MAX_CARDS_PER_NODE}; \
         `softefa node remove` makes room"
    )]
    TooManyCards,
    #[error("there is no node {0}")]
    NoSuchNode(NodeName),
    #[error("the node {0} is on the host {1}; remove it there")]
    NotOurs(NodeName, String),
    #[error("this process's node has been removed")]
    Evicted,
    #[error("{0} exists already, and its number of cards is {1}")]
    OtherCards(NodeName, usize),
    #[error("{0} exists already, and is not a {1}")]
    OtherInstance(NodeName, String),
    #[error("{0} exists already, with another kernel, another driver or other device files")]
    OtherSystem(NodeName),
    #[error("{0}")]
    Profile(String),
    #[error("{0} is in use, and a guest needs a node to itself; choose another with --node")]
    NotAlone(NodeName),
    #[error("the node {0} is on the host {1}; choose another name with --node")]
    RemoteNode(NodeName, String),
    #[error("two hosts have a node named {0}; start one of them again, with other names")]
    NameUsedTwice(NodeName),
    #[error("a fabric has room for {MAX_HOSTS} hosts")]
    TooManyHosts,
    #[error("a host has room for {MAX_PROCESSES} attached processes")]
    TooManyProcesses,
    #[error("`softefa serve` is {0} this fabric")]
    Recorded(&'static str),
    #[error("the request is out of turn")]
    OutOfTurn,
    #[error("cannot write the node's files in {}: {}", .0.display(), .1)]
    Files(PathBuf, io::Error),
    #[error(transparent)]
    Rule(#[from] BadRule),
    #[error(transparent)]
    Io(#[from] io::Error),
}

const ID_QUARANTINE: usize = 16;

type Amounts = [u64; Resource::COUNT];

struct Process {
    /// These are the cards of its node.
    cards: Range<usize>,
    info: ProcessInfo,
    stats: Shared<ProcessStats>,
    /// It has these amounts in use or on credit, for each of its cards.
    granted: Vec<Amounts>,
    qps: Vec<(CardId, QpNumber)>,
    key_blocks: Vec<Key>,
    has_had_qp: bool,
    attached_at: Instant,
    /// This is `None` if the process is not visible in the hub's pid namespace.
    watched: Option<WatchedProcess>,
    /// Its counters hold these volumes for earlier cards with the same numbers. The key is the position of
    /// the card that has served, and the requester.
    forgotten: FxHashMap<(usize, CardId), [Volume; Operation::COUNT]>,
}

impl Process {
    /// Adds the counts of its card at `position` to `snapshot`, on a fabric of that many `cards`.
    fn add_counts(&self, position: usize, snapshot: &mut CardSnapshot, cards: usize) {
        self.stats.add_to(position, snapshot, cards);
        for (&(_, requester), volumes) in self.forgotten.iter().filter(|(key, _)| key.0 == position) {
            snapshot.subtract_served(requester, volumes);
        }
    }

    /// Only the process writes its counters, so what they hold for these cards is noted, and taken off later.
    fn forget_requesters(&mut self, requesters: &Range<usize>, all: &StatsSnapshot) {
        for (position, card) in self.cards.clone().enumerate() {
            let mut counts = CardSnapshot::new(all[card].card.clone());
            self.stats.add_to(position, &mut counts, all.len());
            let served =
                counts.served.into_iter().filter(|(requester, _)| requesters.contains(&requester.index()));
            self.forgotten.extend(served.map(|(requester, volumes)| ((position, requester), volumes)));
        }
    }
}

pub(crate) struct Registry {
    fabric: FabricDir,
    files: Box<dyn NodeFiles>,
    default_spec: NodeSpec,
    locations: Vec<(NodeName, Location)>,
    pub rule_set: RuleSet,
    pub remote_hosts: RemoteHosts,
    pub(crate) exports: Arc<Exports>,
    pub(crate) routes: (Shared<RouteTable>, OwnedFd),
    pub(crate) wakers: (Shared<Wakers>, OwnedFd),
    nodes: FxHashMap<NodeName, Node>,
    card_numbers: CardNumbers,
    next_serial: CardSerial,
    /// Each card has the counts of the processes that have left.
    pub(crate) cards: StatsSnapshot,
    /// These are the findings of the processes that have left.
    findings: Vec<Finding>,
    remote_findings: RemoteFindings,
    /// Each client that has asked for `--check` has an entry: its run, or `None` for the whole fabric.
    checks: Vec<Option<RunId>>,
    processes: FxHashMap<ProcessId, Process>,
    departed: Departed,
    runs: FxHashMap<RunId, Run>,
    /// Holds the next id for each index of the process table that has been given up.
    free_ids: VecDeque<ProcessId>,
    indexes_used: usize,
    /// This is `None` on a hub that takes no links.
    share: Option<Share>,
    key_blocks: KeyBlocks,
}

impl Registry {
    pub fn new(fabric: FabricDir, files: Box<dyn NodeFiles>, hub_config: &HubConfig) -> io::Result<Self> {
        let routes = Shared::<RouteTable>::create("softefa-routes", Others::Read)?;
        let mut prefix = [0; 4];
        rustix::rand::getrandom(&mut prefix, GetRandomFlags::empty())?;
        routes.0.add_host(HostId::from_random(prefix));
        let (mut rule_set, mut remote_hosts) = (RuleSet::new()?, RemoteHosts::default());
        remote_hosts.revision = 1;
        for rule in &hub_config.rules {
            rule_set.add(rule.clone(), hub_config.seed)?;
        }
        Ok(Self {
            rule_set,
            remote_hosts,
            exports: Arc::default(),
            locations: hub_config.locations.clone(),
            fabric,
            files,
            default_spec: hub_config.default_spec.clone(),
            routes,
            wakers: Shared::create("softefa-wakers", Others::Write)?,
            nodes: FxHashMap::default(),
            card_numbers: CardNumbers::default(),
            next_serial: CardSerial::default(),
            cards: Vec::new(),
            findings: Vec::new(),
            remote_findings: RemoteFindings::default(),
            checks: Vec::new(),
            processes: FxHashMap::default(),
            departed: Departed::default(),
            runs: FxHashMap::default(),
            free_ids: VecDeque::new(),
            indexes_used: 0,
            share: hub_config.links.is_some().then(Share::default),
            key_blocks: KeyBlocks::default(),
        })
    }

    /// Tells a process that a notice has been sent to it.
    pub fn alert(&self, process: ProcessId) {
        self.routes.0.count_notice(process);
        self.wakers.0.of(process).wake(Urgency::Stalled);
    }

    pub fn origin(&self, port: PortId) -> Origin {
        Origin { port, cards: self.processes.get(&port.process).map_or(0..0, |state| state.cards.clone()) }
    }

    pub fn add_rule(&mut self, rule: Rule, seed: u64) -> Result<u64, RequestError> {
        self.remote_hosts.revision += 1;
        Ok(self.rule_set.add(rule, seed)?)
    }

    /// Removes rules, and returns their texts.
    pub fn remove_rules(&mut self, ids: &[u64]) -> Vec<String> {
        self.remote_hosts.revision += u64::from(!ids.is_empty());
        self.rule_set.remove(ids)
    }

    pub(crate) fn has_node(&self, node: &NodeName) -> bool {
        self.nodes.contains_key(node)
    }

    pub(crate) fn location(&self, node: &NodeName) -> Location {
        self.locations
            .iter()
            .find(|(it, _)| it == node)
            .map(|(_, location)| location.clone())
            .unwrap_or_default()
    }

    pub fn describe(&mut self, node: &NodeName, spec: &NodeSpec) -> Result<Vec<CardInfo>, RequestError> {
        let cards = self.node(node, spec)?;
        Ok(self.cards[cards].iter().map(|snapshot| snapshot.card.clone()).collect())
    }

    pub fn instance(&mut self, node: &NodeName) -> Result<Instance, RequestError> {
        self.node(node, &NodeSpec::default())?;
        Ok(self.nodes[node].instance.clone())
    }

    fn snapshot_of(&self, cards: Range<usize>) -> StatsSnapshot {
        let mut snapshot = self.cards[cards.clone()].to_vec();
        for state in self.processes.values() {
            for (position, card) in state.cards.clone().enumerate() {
                if cards.contains(&card) {
                    state.add_counts(position, &mut snapshot[card - cards.start], self.cards.len());
                    state.stats.add_depths_to(position, &mut snapshot[card - cards.start]);
                }
            }
        }
        snapshot
    }

    pub fn snapshot(&self) -> StatsSnapshot {
        let mut snapshot = self.snapshot_of(0..self.cards.len());
        self.exports.add_to(&mut snapshot);
        snapshot
    }

    pub fn provide_files(
        &mut self,
        node: &NodeName,
        wanted: NodeFileSet,
    ) -> Result<NodeFileSet, RequestError> {
        let cards = self.node(node, &NodeSpec::default())?;
        let files = self.files.provide(&self.nodes[node].instance, &self.cards[cards], wanted);
        files.map_err(|cause| RequestError::Files(self.fabric.path().into(), cause))
    }

    pub fn refresh_counters(&mut self, node: &NodeName) -> Result<(), RequestError> {
        self.provide_files(node, NodeFileSet::DevicesAndSysfs)?;
        let cards = self.node(node, &NodeSpec::default())?;
        let mut snapshot = self.snapshot_of(cards);
        // A card sends its driver a keep-alive each second.
        let keep_alives = self.nodes[node].made_at.elapsed().as_secs();
        snapshot
            .iter_mut()
            .for_each(|card| card.set_driver_counter(DriverCounter::KeepAliveRcvd, keep_alives));
        Ok(self.files.refresh_counters(&snapshot)?)
    }

    /// The node is kept, since whoever has been given its shim may start at any time.
    pub fn provide_shim(&mut self, node: &NodeName) -> Result<(), RequestError> {
        self.add_node(node, &NodeSpec::default())?;
        self.provide_files(node, NodeFileSet::DevicesAndSysfs)?;
        Ok(self.files.provide_shim(node)?)
    }

    pub fn provide_gpus(&mut self, node: &NodeName) -> Result<(), RequestError> {
        self.provide_shim(node)?;
        Ok(self.files.provide_gpus(node)?)
    }

    pub fn provide_mounts(&mut self, node: &NodeName) -> Result<(), RequestError> {
        self.provide_files(node, NodeFileSet::DevicesAndSysfs)?;
        Ok(self.files.provide_mounts(node, &self.nodes[node].instance)?)
    }

    /// Nothing tells the hub when a program reads these nodes' counters.
    pub fn mounted_nodes(&self) -> Vec<NodeName> {
        self.files.mounted_nodes()
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        self.own_processes().into_iter().chain(self.remote_hosts.processes().cloned()).collect()
    }

    fn own_processes(&self) -> Vec<ProcessInfo> {
        let processes =
            self.processes.values().map(|it| ProcessInfo { queue_pairs: it.qps.len(), ..it.info.clone() });
        let mut processes: Vec<_> = processes.collect();
        processes.sort_by_key(|info| info.pid);
        processes
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.remote_findings.after(self.own_findings())
    }

    fn own_findings(&self) -> Vec<Finding> {
        let mut findings = self.findings.clone();
        self.processes.values().for_each(|it| it.stats.add_findings_to(&mut findings, &it.info));
        findings
    }

    pub fn restrack(&self, node: &NodeName) -> Vec<ResRow> {
        let processes = self.processes.iter().filter(|(_, state)| state.info.node == *node);
        let listings = processes.flat_map(|(process, Process { stats, info, .. })| {
            let owner = process.index().az();
            stats.resources().map(move |(card, item)| ResRow { card, owner, pid: info.pid, item })
        });
        listings.collect()
    }

    /// `info` has the runs that the process's environment names.
    pub fn attach(&mut self, mut info: ProcessInfo) -> Result<(ProcessId, Vec<OwnedFd>), RequestError> {
        let (node, node_use) = (&info.node.clone(), info.node_use);
        let cards = self.node(node, &NodeSpec::default())?;
        let mut processes = self.processes.values().filter(|state| state.cards == cards);
        if processes.any(|other| [other.info.node_use, node_use].contains(&NodeUse::Exclusive)) {
            return Err(RequestError::NotAlone(node.clone()));
        }
        let (stats, stats_fd) = Shared::create("softefa-stats", Others::Write)?;
        let fds = vec![
            self.routes.1.try_clone()?,
            self.wakers.1.try_clone()?,
            stats_fd,
            self.rule_set.published.1.try_clone()?,
            self.rule_set.rule_stats.1.try_clone()?,
        ];
        let process = self.next_id().ok_or(RequestError::TooManyProcesses)?;
        let of_runs = self.runs.values_mut().flat_map(|run| &mut run.findings);
        self.findings.iter_mut().chain(of_runs).for_each(|finding| finding.on_attach(info.pid));
        info.runs = self.runs_of(&info);
        let granted = vec![Amounts::default(); cards.len()];
        if let Some(pid) = info.pid {
            self.departed.came_back(pid);
        }
        let state = Process {
            watched: info.pid.and_then(|pid| Pid::from_raw(pid.az())).map(WatchedProcess::new),
            forgotten: FxHashMap::default(),
            cards,
            info,
            stats,
            granted,
            qps: Vec::new(),
            key_blocks: Vec::new(),
            has_had_qp: false,
            attached_at: Instant::now(),
        };
        self.processes.insert(process, state);
        self.wakers.0.reset(process);
        self.routes.0.attach(process);
        tracing::debug!(%node, ?process, "attached");
        Ok((process, fds))
    }

    /// Chooses a process's id. A responder keeps state for each index that has sent to it, so few are used.
    /// It may still get a late packet from an index's last user, so none is used again at once.
    fn next_id(&mut self) -> Option<ProcessId> {
        if self.free_ids.len() > ID_QUARANTINE || self.indexes_used == MAX_PROCESSES {
            return self.free_ids.pop_front();
        }
        self.indexes_used += 1;
        Some(ProcessId(self.indexes_used.az()))
    }

    pub fn detach(&mut self, process: ProcessId) {
        if self.processes.contains_key(&process) {
            self.withdraw(process);
            self.release_id(process);
        }
    }

    /// Call this once the process has ended, and so has stopped using its entries in the shared tables.
    pub fn release_id(&mut self, process: ProcessId) {
        self.free_ids.push_back(process.successor());
    }

    /// Takes back all that a process holds, except its id.
    fn withdraw(&mut self, process: ProcessId) {
        let Some(state) = self.processes.remove(&process) else { return };
        self.nodes.entry(state.info.node.clone()).and_modify(Node::note_departure);
        for &(card, qp) in &state.qps {
            self.routes.0.set_owner(card, qp, None);
        }
        self.routes.0.detach(process);
        let all_cards = self.cards.len();
        for (position, snapshot) in self.cards[state.cards.clone()].iter_mut().enumerate() {
            state.add_counts(position, snapshot, all_cards);
        }
        state.stats.add_findings_to(&mut self.findings, &state.info);
        self.add_to_runs(&state);
        self.key_blocks.give_back(&state.key_blocks);
        if state.has_had_qp {
            self.departed.add(self.waits_of(&state), state);
        }
        tracing::debug!(?process, "detached");
    }

    fn process(&mut self, process: ProcessId) -> Result<&mut Process, RequestError> {
        self.processes.get_mut(&process).ok_or(RequestError::OutOfTurn)
    }

    fn card_of(&mut self, process: ProcessId, card: usize) -> Result<CardId, RequestError> {
        let index = self.process(process)?.cards.clone().nth(card).ok_or(RequestError::OutOfTurn)?;
        Ok(CardId(index.az()))
    }

    fn limit(&self, card: CardId, resource: Resource) -> u64 {
        self.cards[card.index()]
            .card
            .profile
            .limit(resource)
            .min(self.rule_set.limit(card, resource).unwrap_or(u64::MAX))
    }

    /// Grants `amount`, and some credit so that the next few takes need no call.
    pub fn take(
        &mut self,
        process: ProcessId,
        card: usize,
        resource: Resource,
        amount: u64,
    ) -> Result<(), RequestError> {
        let id = self.card_of(process, card)?;
        let limit = self.limit(id, resource);
        let mut users: Vec<_> =
            self.processes.values_mut().filter(|state| state.cards.contains(&id.index())).collect();
        let mut taken = users.iter().map(|user| user.granted[card][resource as usize]).sum::<u64>();
        if limit.saturating_sub(taken) < amount {
            for user in &mut users {
                let granted = &mut user.granted[card][resource as usize];
                let unused = user.stats.credit(card, resource).swap(0, Relaxed).min(*granted);
                *granted -= unused;
                taken -= unused;
            }
        }
        let credit = limit
            .saturating_sub(taken)
            .checked_sub(amount)
            .ok_or_else(|| self.shortage(process, id, resource, amount, limit))?
            .min(limit / 256);
        let state = self.process(process)?;
        state.granted[card][resource as usize] += amount + credit;
        state.stats.credit(card, resource).fetch_add(credit, Relaxed);
        Ok(())
    }

    pub fn claim_qp(&mut self, port: PortId, card: usize) -> Result<QpNumber, RequestError> {
        let process = port.process;
        let id = self.card_of(process, card)?;
        let numbers: Vec<_> = match self.use_share() {
            Some(share) => {
                share.qp_numbers(self.nodes[&self.cards[id.index()].card.node].first_of_host + card).collect()
            }
            None => numbering::qp_numbers_on_one_host(id.index()).collect(),
        };
        let mut free = numbers.into_iter().filter(|&qp| self.routes.0.occupant(id, qp).is_none());
        let in_use = (QP_TABLE_SIZE - free.clone().count()) as u64;
        let limit = self.limit(id, Resource::Qp).min(QP_TABLE_SIZE as u64);
        let qp = free
            .next()
            .filter(|_| in_use < limit)
            .ok_or_else(|| self.shortage(process, id, Resource::Qp, 1, limit))?;
        self.routes.0.set_owner(id, qp, Some(port));
        self.cards[id.index()].queue_pairs += 1;
        let state = self.process(process)?;
        state.qps.push((id, qp));
        state.has_had_qp = true;
        Ok(qp)
    }

    pub fn release_qp(&mut self, process: ProcessId, card: usize, qp: QpNumber) -> Result<(), RequestError> {
        let id = self.card_of(process, card)?;
        let qps = &mut self.process(process)?.qps;
        qps.swap_remove(qps.iter().position(|&held| held == (id, qp)).ok_or(RequestError::OutOfTurn)?);
        self.routes.0.set_owner(id, qp, None);
        Ok(())
    }

    fn use_share(&mut self) -> Option<Share> {
        let share = self.share.as_mut()?;
        self.remote_hosts.revision += u64::from(!std::mem::replace(&mut share.is_in_use, true));
        Some(*share)
    }

    pub fn lease_keys(&mut self, process: ProcessId) -> Result<Key, RequestError> {
        let share = self.use_share();
        let block = self.key_blocks.take(share).ok_or(RequestError::Exhausted(Resource::Mr, None))?;
        self.process(process)?.key_blocks.push(block);
        Ok(block)
    }
}
