//! What the hub knows: nodes, cards, attached processes, and who holds what.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use rustix::rand::GetRandomFlags;
use softefa_device_model::{Instance, Key, QpNumber, Resource};
use strum::EnumCount;

use super::abroad::Abroad;
use super::{Exports, NodeFiles};
use crate::account::Account;
use crate::bell::Bells;
use crate::directory::{Directory, PROCESS_SLOTS, ProcessId, QP_SLOTS};
use crate::fault::board::Board;
use crate::fault::{BadRule, Placement, Rule};
use crate::protocol::{KEY_BLOCK, Origin, VERSION};
use crate::shared::{Others, Shared};
use crate::topology::{HostId, MAX_HOSTS, MAX_PROCESSES};
use crate::{
    CardId, CardInfo, CardTally, Equipment, FabricDir, Finding, Listing, MAX_CARDS, MAX_CARDS_PER_NODE,
    NodeName, Plan, Tally, Tenancy, Tenant, Urgency,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Denial {
    #[error("no {0} are left")]
    Exhausted(Resource),
    #[error("it speaks protocol {VERSION} and this softefa speaks {0}; use one version on a fabric")]
    Version(u32),
    #[error("a fabric has room for {MAX_CARDS} cards, and a node for {MAX_CARDS_PER_NODE}")]
    TooManyCards,
    #[error("{0} exists already, and its number of cards is {1}")]
    OtherCards(NodeName, usize),
    #[error("{0} exists already, and is not a {1}")]
    OtherInstance(NodeName, String),
    #[error("{0}")]
    Profile(String),
    #[error("{0} is in use, and a guest needs a node to itself; choose another with --node")]
    NotAlone(NodeName),
    #[error("the node {0} is on the host {1}; choose another name with --node")]
    Abroad(NodeName, String),
    #[error("two hosts have a node named {0}; start one of them again, with other names")]
    NameUsedTwice(NodeName),
    #[error("a fabric has room for {MAX_HOSTS} hosts")]
    TooManyHosts,
    #[error("a host has room for {MAX_PROCESSES} attached processes")]
    TooManyProcesses,
    #[error("another run is capturing this fabric")]
    Captured,
    #[error("the request is out of turn")]
    OutOfTurn,
    #[error("cannot write the node's files in {}: {}", .0.display(), .1)]
    Files(PathBuf, io::Error),
    #[error(transparent)]
    Rule(#[from] BadRule),
    #[error(transparent)]
    Io(#[from] io::Error),
}

const SLOT_QUARANTINE: usize = 16;

type Amounts = [u64; Resource::COUNT];

struct Member {
    /// Its node's.
    cards: Range<usize>,
    tenant: Tenant,
    account: Shared<Account>,
    /// In use or on credit, for each of its cards.
    granted: Vec<Amounts>,
    qps: Vec<(CardId, QpNumber)>,
    key_blocks: Vec<Key>,
}

pub(crate) struct Registry {
    fabric: FabricDir,
    files: Box<dyn NodeFiles>,
    default_equipment: Equipment,
    placements: Vec<(NodeName, Placement)>,
    pub board: Board,
    pub abroad: Abroad,
    pub(super) exports: Arc<Exports>,
    pub(super) directory: (Shared<Directory>, OwnedFd),
    pub(super) bells: (Shared<Bells>, OwnedFd),
    nodes: FxHashMap<NodeName, (Range<usize>, Instance)>,
    /// The cards, with the counts of the processes that have left.
    pub(super) settled: Tally,
    /// Those of the processes that have left.
    findings: Vec<Finding>,
    members: FxHashMap<ProcessId, Member>,
    /// The next name for each slot that has been given up.
    free_names: VecDeque<ProcessId>,
    slots_used: usize,
    /// Keeps the keys and QP numbers of linked hosts apart, most of the time.
    salt: usize,
    /// One supply for all cards, so that a key is never valid on the wrong one.
    free_key_blocks: VecDeque<Key>,
}

impl Registry {
    pub fn new(fabric: FabricDir, files: Box<dyn NodeFiles>, plan: &Plan) -> io::Result<Self> {
        let directory = Shared::<Directory>::create("softefa-directory", Others::Read)?;
        let mut prefix = [0; 4];
        rustix::rand::getrandom(&mut prefix, GetRandomFlags::empty())?;
        directory.0.add_host(HostId::from_random(prefix));
        let salt = if plan.links.is_some() { u32::from_ne_bytes(prefix) as usize } else { 0 };
        let mut free_key_blocks: VecDeque<_> =
            (KEY_BLOCK..1 << Key::BITS).step_by(KEY_BLOCK as usize).map(Key).collect();
        free_key_blocks.rotate_left(salt % free_key_blocks.len());
        let (mut board, mut abroad) = (Board::new()?, Abroad::default());
        abroad.revision = 1;
        for rule in &plan.rules {
            board.add(rule.clone(), plan.seed)?;
        }
        Ok(Self {
            board,
            abroad,
            exports: Arc::default(),
            placements: plan.placements.clone(),
            fabric,
            files,
            default_equipment: plan.default_equipment.clone(),
            directory,
            bells: Shared::create("softefa-bells", Others::Write)?,
            nodes: FxHashMap::default(),
            settled: Vec::new(),
            findings: Vec::new(),
            members: FxHashMap::default(),
            free_names: VecDeque::new(),
            slots_used: 0,
            salt,
            free_key_blocks,
        })
    }

    /// After a notice has been sent to it.
    pub fn alert(&self, process: ProcessId) {
        self.directory.0.count_notice(process);
        self.bells.0[process.slot()].ring(Urgency::Stalled);
    }

    pub fn origin(&self, process: ProcessId) -> Origin {
        Origin { process, cards: self.members.get(&process).map_or(0..0, |member| member.cards.clone()) }
    }

    pub fn add_rule(&mut self, rule: Rule, seed: u64) -> Result<u64, Denial> {
        self.abroad.revision += 1;
        Ok(self.board.add(rule, seed)?)
    }

    /// Gives their texts.
    pub fn remove_rules(&mut self, ids: &[u64]) -> Vec<String> {
        self.abroad.revision += u64::from(!ids.is_empty());
        self.board.remove(ids)
    }

    pub(super) fn has_node(&self, node: &NodeName) -> bool {
        self.nodes.contains_key(node)
    }

    pub(super) fn placement(&self, node: &NodeName) -> Placement {
        self.placements
            .iter()
            .find(|(it, _)| it == node)
            .map(|(_, placement)| placement.clone())
            .unwrap_or_default()
    }

    fn node(&mut self, node: &NodeName, wanted: &Equipment) -> Result<Range<usize>, Denial> {
        if let Some((cards, instance)) = self.nodes.get(node) {
            if let Some(other) =
                wanted.instance.as_ref().filter(|it| (&it.name, &it.card) != (&instance.name, &instance.card))
            {
                return Err(Denial::OtherInstance(node.clone(), other.name.clone().unwrap_or_default()));
            }
            let fits = wanted.cards.is_none_or(|count| count == cards.len());
            return if fits { Ok(cards.clone()) } else { Err(Denial::OtherCards(node.clone(), cards.len())) };
        }
        self.abroad.check_is_free(node)?;
        let Equipment { instance, cards } =
            if *wanted == Equipment::default() { &self.default_equipment } else { wanted };
        let instance = instance.as_deref().cloned().unwrap_or_default().with_cards(*cards);
        instance.check().map_err(Denial::Profile)?;
        let (first, count) = (self.settled.len(), instance.cards().count());
        if first + count > MAX_CARDS {
            return Err(Denial::TooManyCards);
        }
        let card = |(id, pci)| {
            let (gid, profile) = (self.directory.0.own_host().gid(id), instance.card.clone());
            CardTally::new(CardInfo {
                id,
                node: node.clone(),
                gid,
                pci,
                instance: instance.name.clone(),
                profile,
                host: None,
            })
        };
        let cards: Vec<_> = (first as u16..).map(CardId).zip(instance.cards()).map(card).collect();
        let written =
            self.files.create(&instance, &cards).and_then(|()| self.fabric.write_host_files(&cards[0].card));
        written.map_err(|cause| {
            let _ = std::fs::remove_dir_all(self.fabric.node_root(node));
            Denial::Files(self.fabric.path().into(), cause)
        })?;
        self.board.set_node(node, first..first + count, &self.placement(node))?;
        cards.iter().for_each(|it| self.directory.0.add_card(it.card.gid, it.card.id));
        self.settled.extend(cards);
        self.abroad.revision += 1;
        self.nodes.insert(node.clone(), (first..self.settled.len(), instance));
        tracing::debug!(%node, count, "made a node");
        Ok(first..self.settled.len())
    }

    pub fn describe(&mut self, node: &NodeName, equipment: &Equipment) -> Result<Vec<CardInfo>, Denial> {
        let cards = self.node(node, equipment)?;
        Ok(self.settled[cards].iter().map(|tally| tally.card.clone()).collect())
    }

    pub fn instance(&mut self, node: &NodeName) -> Result<Instance, Denial> {
        self.node(node, &Equipment::default())?;
        Ok(self.nodes[node].1.clone())
    }

    fn tally_of(&self, cards: Range<usize>) -> Tally {
        let mut tally = self.settled[cards.clone()].to_vec();
        for member in self.members.values() {
            for (card, account) in member.cards.clone().zip(member.account.cards.iter()) {
                if cards.contains(&card) {
                    account.add_to(&mut tally[card - cards.start], self.settled.len());
                    account.add_depths_to(&mut tally[card - cards.start]);
                }
            }
        }
        tally
    }

    pub fn tally(&self) -> Tally {
        let mut tally = self.tally_of(0..self.settled.len());
        self.exports.add_to(&mut tally);
        tally
    }

    pub fn refresh_counters(&mut self, node: &NodeName) -> Result<(), Denial> {
        let cards = self.node(node, &Equipment::default())?;
        let tally = self.tally_of(cards);
        Ok(self.files.refresh_counters(&tally)?)
    }

    pub fn provide_shim(&mut self, node: &NodeName) -> Result<(), Denial> {
        self.node(node, &Equipment::default())?;
        Ok(self.files.provide_shim(node)?)
    }

    pub fn tenants(&self) -> Vec<Tenant> {
        let members =
            self.members.values().map(|it| Tenant { queue_pairs: it.qps.len(), ..it.tenant.clone() });
        let mut tenants: Vec<_> = members.collect();
        tenants.sort_by_key(|tenant| tenant.pid);
        tenants
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = self.findings.clone();
        self.members.values().for_each(|it| it.account.journal.add_to(&mut findings, &it.tenant));
        findings
    }

    pub fn inventory(&self, node: &NodeName) -> Vec<Listing> {
        let members = self.members.iter().filter(|(_, member)| member.tenant.node == *node);
        let listings = members.flat_map(|(process, Member { account, tenant, .. })| {
            let owner = process.slot() as u32;
            account.inventory.items().map(move |(card, item)| Listing { card, owner, pid: tenant.pid, item })
        });
        listings.collect()
    }

    pub fn attach(&mut self, tenant: Tenant) -> Result<(ProcessId, Vec<OwnedFd>), Denial> {
        let (node, tenancy) = (&tenant.node.clone(), tenant.tenancy);
        let cards = self.node(node, &Equipment::default())?;
        let mut tenants = self.members.values().filter(|member| member.cards == cards);
        if tenants.any(|other| [other.tenant.tenancy, tenancy].contains(&Tenancy::Sole)) {
            return Err(Denial::NotAlone(node.clone()));
        }
        let (account, account_fd) = Shared::create("softefa-account", Others::Write)?;
        let fds = vec![
            self.directory.1.try_clone()?,
            self.bells.1.try_clone()?,
            account_fd,
            self.board.published.1.try_clone()?,
            self.board.scores.1.try_clone()?,
        ];
        let process = self.next_name().ok_or(Denial::TooManyProcesses)?;
        let granted = vec![Amounts::default(); cards.len()];
        self.members.insert(
            process,
            Member { cards, tenant, account, granted, qps: Vec::new(), key_blocks: Vec::new() },
        );
        self.directory.0.attach(process);
        tracing::debug!(%node, ?process, "attached");
        Ok((process, fds))
    }

    /// A responder remembers something for each slot that has sent to it, so few are used; and it may
    /// still get a late packet from a slot's last user, so none is used again at once.
    fn next_name(&mut self) -> Option<ProcessId> {
        if self.free_names.len() > SLOT_QUARANTINE || self.slots_used == MAX_PROCESSES {
            return self.free_names.pop_front();
        }
        self.slots_used += 1;
        Some(ProcessId(self.slots_used as u32))
    }

    pub fn detach(&mut self, process: ProcessId) {
        let Some(member) = self.members.remove(&process) else { return };
        for (card, qp) in member.qps {
            self.directory.0.set_owner(card, qp, None);
        }
        self.directory.0.detach(process);
        let all_cards = self.settled.len();
        for (tally, account) in self.settled[member.cards].iter_mut().zip(member.account.cards.iter()) {
            account.add_to(tally, all_cards);
        }
        member.account.journal.add_to(&mut self.findings, &member.tenant);
        self.free_key_blocks.extend(member.key_blocks);
        let next_name = process.0.checked_add(PROCESS_SLOTS as u32);
        self.free_names.push_back(ProcessId(next_name.unwrap_or(process.slot() as u32)));
        tracing::debug!(?process, "detached");
    }

    fn member(&mut self, process: ProcessId) -> Result<&mut Member, Denial> {
        self.members.get_mut(&process).ok_or(Denial::OutOfTurn)
    }

    fn card_of(&mut self, process: ProcessId, card: usize) -> Result<CardId, Denial> {
        let index = self.member(process)?.cards.clone().nth(card).ok_or(Denial::OutOfTurn)?;
        Ok(CardId(index as u16))
    }

    fn limit(&self, card: CardId, resource: Resource) -> u64 {
        self.settled[card.index()]
            .card
            .profile
            .limit(resource)
            .min(self.board.limit(card, resource).unwrap_or(u64::MAX))
    }

    /// Grants `amount`, and some credit so that the next few takes need no call.
    pub fn take(
        &mut self,
        process: ProcessId,
        card: usize,
        resource: Resource,
        amount: u64,
    ) -> Result<(), Denial> {
        let id = self.card_of(process, card)?;
        let limit = self.limit(id, resource);
        let mut users: Vec<_> =
            self.members.values_mut().filter(|member| member.cards.contains(&id.index())).collect();
        let mut taken = users.iter().map(|user| user.granted[card][resource as usize]).sum::<u64>();
        if limit.saturating_sub(taken) < amount {
            for user in &mut users {
                let granted = &mut user.granted[card][resource as usize];
                let unused = user.account.cards[card].credit(resource).swap(0, Relaxed).min(*granted);
                *granted -= unused;
                taken -= unused;
            }
        }
        let credit = limit
            .saturating_sub(taken)
            .checked_sub(amount)
            .ok_or(Denial::Exhausted(resource))?
            .min(limit / 256);
        let member = self.member(process)?;
        member.granted[card][resource as usize] += amount + credit;
        member.account.cards[card].credit(resource).fetch_add(credit, Relaxed);
        Ok(())
    }

    pub fn claim_qp(&mut self, process: ProcessId, card: usize) -> Result<QpNumber, Denial> {
        let id = self.card_of(process, card)?;
        // The lowest free one, as libfabric's tests expect, in a range that is the card's own.
        let first = (id.index() + 1 + self.salt) * QP_SLOTS;
        let numbers = (first..first + QP_SLOTS).map(|number| QpNumber(number as u16));
        let mut free = numbers.filter(|&qp| self.directory.0.occupant(id, qp).is_none());
        let in_use = (QP_SLOTS - free.clone().count()) as u64;
        let qp = free
            .next()
            .filter(|_| in_use < self.limit(id, Resource::Qp))
            .ok_or(Denial::Exhausted(Resource::Qp))?;
        self.directory.0.set_owner(id, qp, Some(process));
        self.settled[id.index()].queue_pairs += 1;
        self.member(process)?.qps.push((id, qp));
        Ok(qp)
    }

    pub fn release_qp(&mut self, process: ProcessId, card: usize, qp: QpNumber) -> Result<(), Denial> {
        let id = self.card_of(process, card)?;
        let qps = &mut self.member(process)?.qps;
        qps.swap_remove(qps.iter().position(|&held| held == (id, qp)).ok_or(Denial::OutOfTurn)?);
        self.directory.0.set_owner(id, qp, None);
        Ok(())
    }

    pub fn lease_keys(&mut self, process: ProcessId) -> Result<Key, Denial> {
        let block = self.free_key_blocks.pop_front().ok_or(Denial::Exhausted(Resource::Mr))?;
        self.member(process)?.key_blocks.push(block);
        Ok(block)
    }
}
