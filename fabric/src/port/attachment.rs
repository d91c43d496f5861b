//! What the ports of one process share: its place at the hub, and the tables that the hub has given it.

use std::sync::{Arc, Mutex};

use softefa_os::private_fd::PrivateFd;
use softefa_os::shm::{Others, Shared};

use super::allocator::KeyPool;
use crate::control::protocol::{Reply, Request};
use crate::control::{Client, ClientError};
use crate::environment;
use crate::fault::{OnStart, SharedRules, watch_receives};
use crate::ring::{RingSlots, WakerHandle};
use crate::telemetry::ProcessTelemetry;
use crate::telemetry::capture::CaptureWriter;
use crate::telemetry::trace::{Detail, Tracer, What};
use crate::topology::{CardInfo, FabricDir, NodeName, NodeUse, RouteTable};

pub struct Attachment {
    pub(super) client: Client,
    pub(super) routes: Arc<Shared<RouteTable>>,
    pub(super) telemetry: Arc<ProcessTelemetry>,
    pub(super) rules: Arc<SharedRules>,
    pub(super) waker: WakerHandle,
    pub(super) keys: Mutex<KeyPool>,
    pub(super) cards: Vec<CardInfo>,
    pub(super) ring_slots: RingSlots,
    pub(super) is_checked: bool,
}

impl Attachment {
    pub(super) fn new(
        fabric: &FabricDir,
        node: &NodeName,
        node_use: NodeUse,
        ring_slots: RingSlots,
    ) -> Result<Self, ClientError> {
        let mut client = Client::connect(fabric)?;
        let cards = client.describe(node)?;
        let program = match node_use {
            // A guest has its node's name for its host name.
            NodeUse::Exclusive => node.to_string(),
            NodeUse::Shared => {
                let name = std::fs::read("/proc/self/comm").unwrap_or_default();
                String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
            }
        };
        let request = Request::Attach {
            node: node.clone(),
            node_use,
            program: program.clone(),
            runs: environment::runs(),
        };
        let (Reply::Attached { process: owner, is_checked, is_captured, is_traced }, fds) =
            client.call(&request)?
        else {
            return Err(ClientError::Unexpected);
        };
        let mut fds = fds.into_iter();
        let mut next_fd = || fds.next().ok_or_else(ClientError::no_descriptors);
        let [routes, wakers, stats, faults, rule_stats] =
            [next_fd()?, next_fd()?, next_fd()?, next_fd()?, next_fd()?];
        let spool = is_captured.then(&mut next_fd).transpose()?;
        let trace = is_traced.then(next_fd).transpose()?;
        let map_tables = || {
            let tracer = trace.map(|fd| Tracer::open(fd, owner)).transpose()?.map(Arc::new);
            if let Some(tracer) = &tracer {
                let (pid, cards) = (std::process::id(), cards.iter().map(|it| it.gid).collect());
                tracer.record(What::Attached { node: node.clone(), program, pid, cards });
                if tracer.detail == Detail::Sites {
                    watch_receives();
                }
            }
            let on_start = tracer
                .clone()
                .map(|tracer| -> OnStart { Box::new(move |rule| tracer.record(What::Rule(rule.into()))) });
            let capture_writer = spool.map(|spool| CaptureWriter::start(PrivateFd::new(spool)?));
            let routes = Arc::new(Shared::map(routes, Others::Read)?);
            let rules = SharedRules::new(
                Shared::map(faults, Others::Read)?,
                Shared::map(rule_stats, Others::Write)?,
                on_start,
            );
            let (rules, stats) = (Arc::new(rules), Shared::map(stats, Others::Write)?);
            let telemetry = ProcessTelemetry::new(
                stats,
                rules.clone(),
                cards.clone(),
                capture_writer.transpose()?,
                tracer,
            );
            let waker = WakerHandle { wakers: Arc::new(Shared::map(wakers, Others::Write)?), owner };
            let (telemetry, keys) = (Arc::new(telemetry), Mutex::default());
            Ok(Self { client, routes, telemetry, rules, waker, keys, cards, ring_slots, is_checked })
        };
        map_tables().map_err(ClientError::Map)
    }

    /// Closes a forked child's copy of the hub's socket, so that the hub notices when the parent ends. The
    /// child did not inherit the mappings, so it must not unmap them.
    pub(super) fn abandon(self) {
        let Self { client, routes, telemetry, rules, waker, .. } = self;
        std::mem::forget((routes, telemetry, rules, waker));
        drop(client);
    }
}
