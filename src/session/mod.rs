//! What the commands share: a fabric to run on, and the report at the end.

pub mod fabric_dir;
pub mod instruments;
mod membership;
pub mod mounts;
pub mod panics;
pub mod program;
pub mod slurm;
pub mod supervisor;
pub mod variables;
mod verdict;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::io;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Pid;
use softefa_fabric::control::Client;
use softefa_fabric::control::protocol::RunScope;
use softefa_fabric::environment;
use softefa_fabric::environment::Settings;
use softefa_fabric::telemetry::StatsSnapshot;
use softefa_fabric::topology::{CardInfo, FabricDir, NodeName, RunId};
use softefa_hub::HubConfig;
use softefa_os::clock;
use softefa_os::fifo::{RunFifo, Topic};
use softefa_os::stderr::say;

use self::instruments::Instruments;
use self::membership::Membership;
use self::slurm::Allocation;
use self::supervisor::{Event, Supervisor};
use self::variables::NodeChoice;
use self::verdict::Verdict;
use crate::exit;
use crate::options::RunOptions;
use crate::report::crashes::Crash;
use crate::report::observation::TimeOut;
use crate::report::output::OutputFile;
use crate::report::waits::Wait;
use crate::scratch::Scratch;
use crate::stand_ins::{gpus, ssh};

pub struct Session<'a> {
    options: &'a RunOptions,
    supervisor: &'a mut Supervisor,
    membership: &'a mut Membership,
    scratch: &'a Scratch,
    bypasses: RunFifo,
    report_file: Option<OutputFile>,
    instruments: Instruments<'a>,
    id: RunId,
    started: Instant,
    /// The run was given these nodes.
    nodes: Vec<NodeName>,
    /// Lists the fault rules that this run added.
    rule_ids: Vec<u64>,
    stats_at_start: StatsSnapshot,
    /// This is the start on the clock that findings use.
    started_at: u64,
    interrupted: bool,
    /// This is what the run was waiting for, once it has timed out or been interrupted.
    waits: Option<Vec<Wait>>,
    timed_out: Option<TimeOut>,
}

/// What a session borrows. It is given up after the session, in the order of the fields.
struct Resources {
    membership: Membership,
    scratch: Scratch,
    supervisor: Supervisor,
    config: HubConfig,
    report_file: Option<OutputFile>,
    allocation: Option<Allocation>,
    id: RunId,
}

impl Resources {
    fn new(options: &RunOptions) -> Result<Self> {
        let mut supervisor = Supervisor::new(options.timeout)?;
        environment::start_logging()?;
        // The shim would find the same fault, but later and in every process.
        Settings::from_environment()?;
        supervisor.split()?;
        let report_file = OutputFile::prepare_if_given(&options.report, "--report")?;
        let mut config = options.hub.load()?;
        let scratch = Scratch::create()?;
        let id = RunId(RandomState::new().hash_one(std::process::id()));
        let allocation = options
            .spans_allocation
            .then(|| Allocation::start((id, options), &scratch, &mut supervisor, &mut config));
        let allocation = allocation.transpose()?;
        let given = options.fabric.as_ref().filter(|path| !path.is_empty());
        let path = given.map_or_else(|| scratch.fabric(), PathBuf::from);
        let mut membership = Membership::join_or_host(&path, &config)?;
        if let Some(allocation) = &allocation {
            allocation.await_links(&mut membership.client, &mut supervisor)?;
        }
        Ok(Self { membership, scratch, supervisor, config, report_file, allocation, id })
    }
}

/// Joins or hosts the fabric, and makes `nodes` and those that the options ask for. `act` gets the session or
/// the reason why there is none, and returns softefa's exit status.
pub fn open(
    options: &RunOptions,
    nodes: &[NodeName],
    act: impl FnOnce(Result<Session>) -> Result<u8>,
) -> Result<u8> {
    let mut resources = match Resources::new(options) {
        Ok(resources) => resources,
        Err(error) => return act(Err(error)),
    };
    // Other runs may have joined by now, so even after an error the hub must stay for them.
    let status = act(Session::start(options, nodes, &mut resources)).unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        exit::FAILED
    });
    resources.supervisor.end_all();
    resources.allocation.into_iter().for_each(|it| it.end(&mut resources.supervisor));
    resources.membership.leave(&mut resources.supervisor, status);
    Ok(status)
}

/// Runs `commands` in a session, which returns their status. It then reports, and returns softefa's own.
pub fn conduct(
    options: &RunOptions,
    nodes: &[NodeName],
    commands: impl FnOnce(&mut Session) -> Result<u8>,
) -> Result<u8> {
    open(options, nodes, |session| {
        let mut session = session?;
        let status = commands(&mut session)?;
        session.finish(status)
    })
}

impl<'a> Session<'a> {
    fn start(options: &'a RunOptions, nodes: &[NodeName], resources: &'a mut Resources) -> Result<Self> {
        let &mut Resources { id, .. } = resources;
        let Resources { membership, scratch, supervisor, config, report_file, allocation, .. } = resources;
        let (started, started_at) = (Instant::now(), clock::now());
        let fifo = |topic| RunFifo::create(scratch.path(), topic).context("cannot make a FIFO");
        supervisor.watch_for_panics(fifo(Topic::Panics)?);
        let is_host = membership.is_host();
        ensure!(
            is_host || options.hub.config.is_none(),
            "{} has its hub already; give --config to that, or use --fabric= for a new one",
            membership.fabric().path().display()
        );
        let client = &mut membership.client;
        // From now on the hub gives none of the run's nodes up to make room.
        let numbered_nodes = options.hub.node_count.unwrap_or(0);
        client.begin_run(RunScope { id, numbered_nodes, other_nodes: nodes.into(), is_host })?;
        if options.hub.node_count.is_some() {
            scratch.stand_in_for(ssh::NAME)?;
        }

        let nodes: Vec<_> = options.hub.numbered_nodes().chain(nodes.iter().cloned()).collect();
        for node in nodes.iter().filter(|node| config.nodes.iter().all(|(configured, _)| configured != *node))
        {
            client
                .make_node(node, config.default_spec.clone())
                .with_context(|| format!("cannot make {node}"))?;
        }
        if options.gpus {
            let has_gpus =
                nodes.iter().map(|node| gpus::has_gpus(client, node)).collect::<Result<Vec<_>>>()?;
            gpus::require_some(has_gpus.contains(&true))?;
            gpus::install_for_run(scratch)?;
        }
        let instances = || {
            let mut seen = HashSet::new();
            let all = config.nodes.iter().map(|(node, _)| node).chain(&nodes).filter(|it| seen.insert(*it));
            all.map(|node| Ok((node.clone(), client.instance(node)?))).collect()
        };
        let rule_ids = options
            .hub
            .faults
            .rules(&config.default_spec, instances)?
            .into_iter()
            .map(|rule| client.add_rule(rule, config.seed))
            .collect::<Result<_, _>>()?;
        let instruments = Instruments::start(&options.instruments, client)?;
        // A command runs on node0 by default, which is no reason to expect traffic there if a file names
        // others.
        let mut own_nodes: Vec<_> = config.nodes.iter().map(|(node, _)| node.clone()).collect();
        for node in if own_nodes.is_empty() { nodes } else { options.hub.numbered_nodes().collect() } {
            if !own_nodes.contains(&node) {
                own_nodes.push(node);
            }
        }
        client.ask_hosts()?;
        let stats_at_start = client.snapshot()?;
        Ok(Self {
            options,
            supervisor,
            membership,
            scratch,
            bypasses: fifo(Topic::Bypasses)?,
            report_file: report_file.take(),
            nodes: allocation.as_ref().map_or(own_nodes, |it| it.nodes.clone()),
            rule_ids,
            stats_at_start,
            started_at,
            instruments,
            interrupted: false,
            waits: None,
            timed_out: None,
            id,
            started,
        })
    }

    pub fn is_checked(&self) -> bool {
        self.options.instruments.check
    }

    pub fn fabric(&self) -> &FabricDir {
        self.membership.fabric()
    }

    /// Returns a directory that is removed when the run ends.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    fn client(&mut self) -> &mut Client {
        &mut self.membership.client
    }

    pub fn cards_of(&mut self, node: &NodeName) -> Result<Vec<CardInfo>> {
        Ok(self.client().describe(node)?)
    }

    /// Returns how many GPUs the node's programs get.
    pub fn gpus_of(&mut self, node: &NodeName) -> Result<usize> {
        let instance = self.client().instance(node)?;
        Ok(if self.options.gpus { instance.gpus().count() } else { 0 })
    }

    /// Returns the user's command, ready to run with the cards.
    pub fn command(&self, words: &[OsString], node_choice: NodeChoice) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        let gpus = self.options.gpus.then(|| self.scratch.path());
        command.envs(variables::attaching(&self.scratch.shim(), gpus, self.fabric(), node_choice));
        command.envs([variables::joining(self.id)]);
        if self.options.spans_allocation {
            command.env(slurm::prolog::VARIABLE, slurm::prolog::path(self.scratch));
        }
        let has_hosts = self.options.hub.node_count.is_some();
        if has_hosts {
            command.env(environment::HOSTS, self.scratch.programs());
            command.env("PATH", variables::prepended("PATH", &self.scratch.programs()));
        }
        command
    }

    /// Returns a command that runs `command` with the node's files mounted.
    pub fn with_mounts(&mut self, command: &Command, node: &NodeName, if_allowed: bool) -> Result<Command> {
        self.client().provide_mounts(node)?;
        Ok(mounts::wrap(command, &self.fabric().node_root(node), self.scratch(), if_allowed)?)
    }

    /// On failure, says why and returns the exit status for it.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Pid, u8> {
        if self.options.no_shm {
            command.env(variables::SHM_TRANSFER, "0");
        }
        let spawned = self.supervisor.spawn(command);
        spawned.map_err(|error| cannot_run(command.get_program(), &error, "install it, or give its path"))
    }

    /// Returns the exit status.
    pub fn run_to_end(&mut self, command: &mut Command) -> u8 {
        match self.spawn(command).and_then(|_| self.next_exit(None)) {
            Ok(Some((_, status))) | Err(status) => status,
            Ok(None) => unreachable!("the wait has no timeout"),
        }
    }

    /// Waits for a signal, which is the normal end of a server, and returns the exit status.
    pub fn await_interruption(&mut self) -> u8 {
        match self.supervisor.wait(None) {
            Event::TimedOut => self.time_out(),
            Event::Panicked => exit::FAILED,
            _ => {
                self.interrupted = true;
                0
            }
        }
    }

    /// Returns the next command to end and its status, or `None` after `timeout`.
    /// If the run must end, because its time is up or a process has panicked, the error is its exit status.
    pub fn next_exit(&mut self, timeout: Option<Duration>) -> Result<Option<(Pid, u8)>, u8> {
        loop {
            match self.supervisor.wait(timeout) {
                Event::Exited(pid, status) => return Ok(Some((pid, status))),
                Event::Nothing => return Ok(None),
                Event::Interrupted => {
                    self.on_interrupt();
                    self.supervisor.resume_commands();
                }
                Event::Panicked | Event::Parted => return Err(exit::FAILED),
                Event::TimedOut => return Err(self.time_out()),
            }
        }
    }

    /// Says whether a `kill` rule has ended a process.
    pub fn has_killed(&mut self) -> bool {
        self.client().rules().is_ok_and(|rules| rules.iter().any(|it| it.rule.kill && it.matches > 0))
    }

    pub fn was_interrupted(&self) -> bool {
        self.interrupted
    }

    /// Fails if a process of the run has panicked. The run that encloses this one, if any, fails too.
    pub fn check_for_panic(&self) -> Result<()> {
        if self.supervisor.has_seen_panic() {
            panics::tell_enclosing_run();
            // The process has said more, but its stderr may lead nowhere.
            bail!("a bug in softefa ended one of the run's processes, so the run fails");
        }
        Ok(())
    }

    /// Ends what is left of the run, reports, and returns softefa's exit status.
    fn finish(mut self, command_status: u8) -> Result<u8> {
        let ended_at = clock::now();
        self.supervisor.end_all();
        if self.supervisor.has_parted() {
            // softefa has been killed, so nobody is waiting for a report.
            return Ok(exit::FAILED);
        }
        let panicked = self.check_for_panic();
        self.supervisor.stop_watching_for_panics();
        let status = if panicked.is_ok() { command_status } else { exit::FAILED };

        let verdict = self.verdict(status)?;
        self.print(&verdict, status);
        let Verdict { report, own, mut failures, .. } = verdict;
        let crash = self.first_crash(ended_at);
        failures.extend(
            self.timed_out.iter().flat_map(|it| it.lines.clone()).chain(crash.iter().flat_map(Crash::lines)),
        );
        let reported = self.write_report(&report);
        let recorded = self.instruments.finish(&own, &report.findings, report.exit_status, failures);
        panicked.and(reported).and(recorded)?;
        self.write_observation(&report, crash).map(|()| report.exit_status)
    }
}

/// Says why a program could not be started, and returns the exit status for that.
pub fn cannot_run(program: &OsStr, error: &io::Error, if_missing: &str) -> u8 {
    if error.kind() == io::ErrorKind::NotFound {
        say(format_args!("cannot run {}: not found; {if_missing}", program.display()));
        exit::NOT_FOUND
    } else {
        say(format_args!("cannot run {}: {error}", program.display()));
        exit::CANNOT_EXECUTE
    }
}
