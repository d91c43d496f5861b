//! What the commands share: a fabric to run on, and the accounts at the end.

pub mod fabric_dir;
pub mod instruments;
pub mod program;
pub mod scratch;
pub mod supervisor;
pub mod variables;

use std::ffi::{OsStr, OsString};
use std::io;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use softefa_fabric::control::Client;
use softefa_fabric::environment;
use softefa_fabric::environment::Settings;
use softefa_fabric::telemetry::{Finding, StatsSnapshot};
use softefa_fabric::topology::{CardInfo, FabricDir, NodeName};
use softefa_hub::Hub;
use softefa_os::stderr::say;

use self::fabric_dir::OwnedFabricDir;
use self::instruments::Instruments;
use self::scratch::Scratch;
use self::supervisor::{Event, Supervisor};
use self::variables::NodeChoice;
use crate::exit;
use crate::options::RunOptions;
use crate::report::output::OutputFile;
use crate::report::symbols::Symbols;
use crate::report::{Report, findings, summary};
use crate::stand_ins::{nvidia, ssh};

/// The fields are dropped in this order.
pub struct Session<'a> {
    options: &'a RunOptions,
    supervisor: Supervisor,
    client: Option<Client>,
    /// `None` if the fabric is someone else's.
    hub: Option<Hub>,
    directory: OwnedFabricDir,
    scratch: Scratch,
    report_file: Option<OutputFile>,
    instruments: Instruments<'a>,
    nodes: Vec<NodeName>,
    /// The ids of those that this run added.
    rules: Vec<u64>,
    at_start: StatsSnapshot,
    findings_at_start: Vec<Finding>,
    interrupted: bool,
}

impl<'a> Session<'a> {
    /// Joins or hosts the fabric, and makes `nodes` and those that the options ask for.
    pub fn start(options: &'a RunOptions, nodes: &[NodeName]) -> Result<Self> {
        let supervisor = Supervisor::new(options.timeout)?;
        environment::start_logging()?;
        // The shim would find the same fault, but later and in every process.
        Settings::from_environment()?;
        let report_file =
            options.report.as_deref().map(|path| OutputFile::prepare(path, "--report")).transpose()?;
        let hub_config = options.hub_config.load()?;
        let scratch = Scratch::create()?;

        let given = options.fabric.as_ref().filter(|path| !path.is_empty());
        let path = given.map_or_else(|| scratch.path().join("fabric"), PathBuf::from);
        let directory = OwnedFabricDir::make(&path)?;
        let (mut client, hub) = directory.join_or_host(&hub_config)?;
        ensure!(
            hub.is_some() || options.hub_config.config.is_none(),
            "{} has its hub already; give --config to that, or use --fabric= for a new one",
            path.display()
        );
        if options.hub_config.count.is_some() {
            scratch.stand_in_for(ssh::NAME)?;
        }

        let nodes: Vec<_> = options.hub_config.numbered().chain(nodes.iter().cloned()).collect();
        for node in nodes.iter().filter(|node| hub_config.nodes.iter().all(|(planned, _)| planned != *node)) {
            client
                .make_node(node, hub_config.default_spec.clone())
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
        let rules = options
            .hub_config
            .faults
            .rules(&hub_config)?
            .into_iter()
            .map(|rule| client.add_rule(rule, hub_config.seed))
            .collect::<Result<_, _>>()?;
        let instruments = Instruments::start(&options.instruments, &mut client)?;
        let (at_start, findings_at_start) = (client.snapshot()?, client.findings()?);
        let client = Some(client);
        Ok(Self {
            options,
            supervisor,
            client,
            hub,
            directory,
            scratch,
            report_file,
            nodes,
            rules,
            at_start,
            findings_at_start,
            instruments,
            interrupted: false,
        })
    }

    pub fn is_checked(&self) -> bool {
        self.options.instruments.check
    }

    pub fn fabric(&self) -> &FabricDir {
        &self.directory.fabric
    }

    /// A directory that ends with the run.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn cards_of(&mut self, node: &NodeName) -> Result<Vec<CardInfo>> {
        Ok(self.client.as_mut().expect("only `finish` takes it").describe(node)?)
    }

    /// How many of them programs get.
    pub fn gpus_of(&mut self, node: &NodeName) -> Result<usize> {
        let instance = self.client.as_mut().expect("only `finish` takes it").instance(node)?;
        Ok(if self.options.gpus { instance.gpus().count() } else { 0 })
    }

    /// The user's command, ready to run with the cards.
    pub fn command(&self, words: &[OsString], placement: NodeChoice) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.envs(variables::attaching(&self.scratch.shim(), self.fabric(), placement));
        let has_hosts = self.options.hub_config.count.is_some();
        command.envs(has_hosts.then(|| (environment::HOSTS, self.scratch.programs())));
        command.envs(
            (has_hosts || self.options.gpus).then(|| variables::in_front("PATH", &self.scratch.programs())),
        );
        command.envs(
            self.options.gpus.then(|| variables::in_front("LD_LIBRARY_PATH", &self.scratch.libraries())),
        );
        command
    }

    /// On failure, says why and gives the exit status for it.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Pid, u8> {
        if self.options.no_shm {
            command.env("FI_EFA_ENABLE_SHM_TRANSFER", "0");
        }
        let spawned = self.supervisor.spawn(command);
        spawned.map_err(|error| cannot_run(command.get_program(), &error, "install it, or give its path"))
    }

    /// Gives the exit status.
    pub fn run_to_end(&mut self, command: &mut Command) -> u8 {
        let ended = self.spawn(command).and_then(|_| self.next_exit(None));
        ended.map_or_else(|ours| ours, |exit| exit.map_or(0, |(_, status)| status))
    }

    /// For a server, to which a signal is the normal end. Gives the exit status.
    pub fn await_interruption(&mut self) -> u8 {
        if self.supervisor.wait(None) == Event::TimedOut {
            return self.time_out();
        }
        self.interrupted = true;
        0
    }

    fn time_out(&self) -> u8 {
        say(format_args!("timed out after {} s", self.options.timeout.unwrap_or_default().as_secs_f64()));
        exit::TIMED_OUT
    }

    /// The next command to end, and its status; `None` after `patience`.
    /// When the run's time is up, says so and gives the exit status for it.
    pub fn next_exit(&mut self, patience: Option<Duration>) -> Result<Option<(Pid, u8)>, u8> {
        loop {
            match self.supervisor.wait(patience) {
                Event::Exited(pid, status) => return Ok(Some((pid, status))),
                Event::Nothing => return Ok(None),
                Event::Interrupted => self.interrupted = true,
                Event::TimedOut => return Err(self.time_out()),
            }
        }
    }

    pub fn was_interrupted(&self) -> bool {
        self.interrupted
    }

    /// Of the whole fabric, and the report on this run's part of it.
    fn collect_report(&mut self) -> Result<(StatsSnapshot, Report)> {
        let mut client = self.client.take().expect("only this takes it");
        let (mut findings, mut snapshot) = (client.findings()?, client.snapshot()?);
        let rules =
            client.rules()?.into_iter().filter(|rule| self.hub.is_some() || self.rules.contains(&rule.id));
        snapshot.iter_mut().zip(&self.at_start).for_each(|(now, then)| now.subtract(then));
        findings::subtract(&mut findings, &self.findings_at_start);
        // A run on someone else's fabric speaks for its own nodes, and for those that it made.
        let is_ours = |node: &NodeName| {
            self.hub.is_some()
                || self.nodes.contains(node)
                || self.at_start.iter().all(|it| it.card.node != *node)
        };
        let mut findings =
            findings::reports(&findings, &snapshot, &mut Symbols::default(), |it| is_ours(&it.node));
        self.instruments.mark_allowed(&mut findings);
        let report = Report {
            faults: rules.map(Into::into).collect(),
            findings,
            ..Report::new(&snapshot, |card| card.host.is_none() && is_ours(&card.node))
        };
        Ok((snapshot, report))
    }

    /// Ends what is left of the run, reports, and gives softefa's exit status.
    pub fn finish(mut self, mut status: u8) -> Result<u8> {
        self.supervisor.end_all();
        let (snapshot, mut report) = self.collect_report().context("cannot read the counters")?;
        if !self.options.quiet {
            summary::lines(&report, status != 0).into_iter().for_each(say);
        }
        if status == 0 && !self.instruments.passes(&report.findings) {
            status = exit::FAILED;
        }
        if self.options.require_traffic && report.traffic.is_empty() && status == 0 {
            say("no card carried data, so --require-traffic fails the run");
            status = exit::FAILED;
        }
        if status != 0 {
            summary::seed_line(&report).into_iter().for_each(say);
        }
        report.exit_status = status;
        let reported = self.report_file.take().map_or(Ok(()), |file| {
            file.write(|out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?))
        });
        let captured = self.instruments.write_capture(&snapshot);
        if self.hub.is_some() {
            self.serve_other_runs();
            scratch::remove_shm_files(
                &snapshot.iter().map(|snapshot| snapshot.card.gid.to_string()).collect::<Vec<_>>(),
            );
        }
        reported.and(captured).map(|()| status)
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

/// Says why, and gives the exit status for it.
pub fn cannot_run(program: &OsStr, error: &io::Error, if_missing: &str) -> u8 {
    if error.kind() == io::ErrorKind::NotFound {
        say(format_args!("cannot run {}: not found; {if_missing}", program.display()));
        exit::NOT_FOUND
    } else {
        say(format_args!("cannot run {}: {error}", program.display()));
        exit::CANNOT_EXECUTE
    }
}
