//! What the commands share: a fabric to run on, and the report at the end.

pub mod fabric_dir;
pub mod instruments;
pub mod panics;
pub mod program;
pub mod supervisor;
pub mod variables;
mod verdict;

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
use softefa_fabric::telemetry::{Finding, StatsSnapshot};
use softefa_fabric::topology::{CardInfo, FabricDir, NodeName, RunId};
use softefa_hub::Hub;
use softefa_os::panic::PanicFifo;
use softefa_os::stderr::say;

use self::fabric_dir::OwnedFabricDir;
use self::instruments::Instruments;
use self::supervisor::{Event, Supervisor};
use self::variables::NodeChoice;
use self::verdict::Verdict;
use crate::exit;
use crate::options::RunOptions;
use crate::report::output::OutputFile;
use crate::report::waits::Wait;
use crate::scratch::{self, Scratch};
use crate::stand_ins::{nvidia, ssh};

/// The fields are dropped in this order.
pub struct Session<'a> {
    options: &'a RunOptions,
    supervisor: Supervisor,
    /// It keeps the hub alive, and so [`Session::finish`] drops it before it waits for the hub.
    client: Option<Client>,
    /// This is `None` if the fabric is someone else's.
    hub: Option<Hub>,
    directory: OwnedFabricDir,
    scratch: Scratch,
    report_file: Option<OutputFile>,
    instruments: Instruments<'a>,
    id: RunId,
    started: Instant,
    /// The run was given these nodes.
    nodes: Vec<NodeName>,
    /// Lists the fault rules that this run added.
    rule_ids: Vec<u64>,
    stats_at_start: StatsSnapshot,
    findings_at_start: Vec<Finding>,
    interrupted: bool,
    /// This is what the run was waiting for, once it has timed out or been interrupted.
    waits: Option<Vec<Wait>>,
}

impl<'a> Session<'a> {
    /// Joins or hosts the fabric, and makes `nodes` and those that the options ask for.
    pub fn start(options: &'a RunOptions, nodes: &[NodeName]) -> Result<Self> {
        let started = Instant::now();
        let mut supervisor = Supervisor::new(options.timeout)?;
        environment::start_logging()?;
        // The shim would find the same fault, but later and in every process.
        Settings::from_environment()?;
        let report_file =
            options.report.as_deref().map(|path| OutputFile::prepare(path, "--report")).transpose()?;
        let config = options.hub.load()?;
        let scratch = Scratch::create()?;
        supervisor.watch_for_panics(PanicFifo::create(scratch.path()).context("cannot make a FIFO")?);

        let given = options.fabric.as_ref().filter(|path| !path.is_empty());
        let path = given.map_or_else(|| scratch.path().join("fabric"), PathBuf::from);
        let directory = OwnedFabricDir::make(&path)?;
        let (mut client, hub) = directory.join_or_host(&config)?;
        ensure!(
            hub.is_some() || options.hub.config.is_none(),
            "{} has its hub already; give --config to that, or use --fabric= for a new one",
            path.display()
        );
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
            let counts = nodes
                .iter()
                .map(|node| Ok(client.instance(node)?.gpus().count()))
                .collect::<Result<Vec<_>>>()?;
            ensure!(
                counts.iter().any(|&count| count > 0),
                "--gpus needs an instance type that has some, such as --instance p5en.48xlarge"
            );
            scratch.stand_in_for(nvidia::SMI)?;
            nvidia::install_libraries(&scratch.libraries())?;
        }
        let rule_ids = options
            .hub
            .faults
            .rules(&config)?
            .into_iter()
            .map(|rule| client.add_rule(rule, config.seed))
            .collect::<Result<_, _>>()?;
        let instruments = Instruments::start(&options.instruments, &mut client)?;
        let id = RunId(RandomState::new().hash_one(std::process::id()));
        client.begin_run(RunScope { id, nodes: nodes.clone(), is_host: hub.is_some() })?;
        // A command runs on node0 by default, which is no reason to expect traffic there if a file names others.
        let mut own_nodes: Vec<_> = config.nodes.iter().map(|(node, _)| node.clone()).collect();
        for node in if own_nodes.is_empty() { nodes } else { options.hub.numbered_nodes().collect() } {
            if !own_nodes.contains(&node) {
                own_nodes.push(node);
            }
        }
        let stats_at_start = client.snapshot()?;
        let findings_at_start = client.findings()?;
        Ok(Self {
            options,
            supervisor,
            client: Some(client),
            hub,
            directory,
            scratch,
            report_file,
            nodes: own_nodes,
            rule_ids,
            stats_at_start,
            findings_at_start,
            instruments,
            interrupted: false,
            waits: None,
            id,
            started,
        })
    }

    pub fn is_checked(&self) -> bool {
        self.options.instruments.check
    }

    pub fn fabric(&self) -> &FabricDir {
        &self.directory.fabric
    }

    /// Returns a directory that is removed when the run ends.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    fn client(&mut self) -> &mut Client {
        self.client.as_mut().expect("only `finish` drops it")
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
        command.envs(variables::attaching(&self.scratch.shim(), self.fabric(), node_choice));
        let runs = environment::runs().into_iter().chain([self.id]).map(|id| id.0.to_string());
        command.env(environment::RUNS, runs.collect::<Vec<_>>().join(","));
        let has_hosts = self.options.hub.node_count.is_some();
        if has_hosts {
            command.env(environment::HOSTS, self.scratch.programs());
        }
        if has_hosts || self.options.gpus {
            command.env("PATH", variables::prepended("PATH", &self.scratch.programs()));
        }
        if self.options.gpus {
            command
                .env("LD_LIBRARY_PATH", variables::prepended("LD_LIBRARY_PATH", &self.scratch.libraries()));
        }
        command
    }

    /// On failure, says why and returns the exit status for it.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Pid, u8> {
        if self.options.no_shm {
            command.env("FI_EFA_ENABLE_SHM_TRANSFER", "0");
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
                Event::Panicked => return Err(exit::FAILED),
                Event::TimedOut => return Err(self.time_out()),
            }
        }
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
    pub fn finish(mut self, command_status: u8) -> Result<u8> {
        self.supervisor.end_all();
        let panicked = self.check_for_panic();
        self.supervisor.stop_watching_for_panics();
        let status = if panicked.is_ok() { command_status } else { exit::FAILED };

        let verdict = self.verdict(status)?;
        self.client = None;
        self.print(&verdict, status);
        let Verdict { report, stats, .. } = verdict;
        let reported = self.write_report(&report);
        let captured = self.instruments.write_capture(&stats);
        if self.hub.is_some() {
            self.serve_other_runs();
            scratch::remove_shm_files(&stats.iter().map(|it| it.card.gid.to_string()).collect::<Vec<_>>());
        }
        panicked.and(reported).and(captured).map(|()| report.exit_status)
    }

    /// Runs that have joined this one's fabric still need its hub.
    fn serve_other_runs(&mut self) {
        let Some(hub) = self.hub.as_ref().filter(|_| !self.interrupted) else { return };
        hub.stop_when_released();
        for waited_ms in 0.. {
            if hub.has_stopped() || self.supervisor.wait(Some(Duration::from_millis(1))) != Event::Nothing {
                return;
            }
            if waited_ms == 1000 && !self.options.quiet {
                say(format_args!(
                    "serving {} until the other runs on it end",
                    self.fabric().path().display()
                ));
            }
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.supervisor.end_all();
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
