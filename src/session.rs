//! What the commands share: a fabric to run on, and the accounts at the end.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::process::Pid;
use softefa_fabric::environment::{self, Settings};
use softefa_fabric::{CardInfo, Client, ClientError, FabricDir, Hub, HubError, NodeName, Tally, say};
use softefa_verbs::sysfs;

use crate::cli::Common;
use crate::report::{Report, ReportFile};
use crate::scratch::{self, Scratch};
use crate::supervisor::{Event, Supervisor};
use crate::{exit, summary};

/// Where a command runs.
pub enum Placement<'a> {
    On(&'a NodeName),
    /// By its rank over this many nodes, or on `node0` if it has none.
    Dealt(u32),
    /// As in the enclosing run.
    Inherited,
}

/// Removes a directory that was made for the run, unless someone has put something in it.
struct MadeDirectory(PathBuf);

impl Drop for MadeDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

/// The fields are dropped in this order.
pub struct Session<'a> {
    options: &'a Common,
    supervisor: Supervisor,
    client: Option<Client>,
    /// `None` if the fabric is someone else's.
    hub: Option<Hub>,
    fabric: FabricDir,
    _made: Option<MadeDirectory>,
    scratch: Scratch,
    report_file: Option<ReportFile>,
    nodes: Vec<NodeName>,
    at_start: Tally,
    interrupted: bool,
}

impl<'a> Session<'a> {
    /// Joins or hosts the fabric, and makes `nodes` and those that the options ask for.
    pub fn start(options: &'a Common, nodes: &[NodeName]) -> Result<Self> {
        let supervisor = Supervisor::new(options.timeout)?;
        environment::start_logging()?;
        // The shim would find the same fault, but later and in every process.
        Settings::from_environment()?;
        let report_file = options.report.as_deref().map(ReportFile::prepare).transpose()?;
        let scratch = Scratch::create()?;

        let given = options.fabric.as_ref().filter(|path| !path.is_empty());
        let path = given.map_or_else(|| scratch.path().join("fabric"), PathBuf::from);
        let unusable = |error| {
            anyhow!(
                "cannot use {} as a fabric: {error:#}; give --fabric a directory that you can write to",
                path.display()
            )
        };
        let made = make_directory(&path).map_err(|error| unusable(error.into()))?;
        let fabric = FabricDir::new(path.canonicalize().map_err(|error| unusable(error.into()))?);
        let (mut client, hub) = join_or_host(&fabric)
            .map_err(|error| if error.is::<ClientError>() { error } else { unusable(error) })?;

        let nodes: Vec<_> =
            (0..options.nodes.unwrap_or(0)).map(NodeName::numbered).chain(nodes.iter().cloned()).collect();
        for node in &nodes {
            client
                .make_node(node, options.cards.map(usize::from))
                .with_context(|| format!("cannot make {node}"))?;
        }
        let at_start = client.tally()?;
        let client = Some(client);
        Ok(Self {
            options,
            supervisor,
            client,
            hub,
            fabric,
            _made: made,
            scratch,
            report_file,
            nodes,
            at_start,
            interrupted: false,
        })
    }

    pub fn fabric(&self) -> &FabricDir {
        &self.fabric
    }

    /// A directory that ends with the run.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn cards_of(&mut self, node: &NodeName) -> Result<Vec<CardInfo>> {
        Ok(self.client.as_mut().expect("only `finish` takes it").describe(node)?)
    }

    /// The user's command, ready to run with the cards.
    pub fn command(&self, words: &[OsString], placement: Placement) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.env("LD_PRELOAD", self.scratch.ld_preload()).env(environment::FABRIC, self.fabric.path());
        match placement {
            Placement::On(node) => {
                command.env(environment::NODE, node.as_str()).env_remove(environment::NODES)
            }
            Placement::Dealt(nodes) => {
                command.env(environment::NODES, nodes.to_string()).env_remove(environment::NODE)
            }
            Placement::Inherited => &mut command,
        };
        command
    }

    /// On failure, says why and gives the exit status for it.
    pub fn spawn(&mut self, command: &mut Command) -> Result<Pid, u8> {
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

    /// Ends what is left of the run, reports, and gives softefa's exit status.
    pub fn finish(mut self, mut status: u8) -> Result<u8> {
        self.supervisor.end_all();
        let mut client = self.client.take().expect("only this takes it");
        let mut tally = client.tally().context("cannot read the counters")?;
        drop(client);
        tally.iter_mut().zip(&self.at_start).for_each(|(now, then)| now.subtract(then));
        // A run on someone else's fabric speaks for its own nodes, and for those that it made.
        let is_ours = |card: &CardInfo| {
            self.hub.is_some() || self.nodes.contains(&card.node) || card.id.index() >= self.at_start.len()
        };
        let mut report = Report::new(&tally, is_ours);

        if !self.options.quiet {
            summary::lines(&report).into_iter().for_each(say);
        }
        if self.options.require_traffic && report.traffic.is_empty() && status == 0 {
            say("no card carried data, so --require-traffic fails the run");
            status = exit::FAILED;
        }
        report.exit_status = status;
        let written = self.report_file.take().map_or(Ok(()), |file| file.write(&report));
        if self.hub.is_some() {
            self.serve_other_runs();
            scratch::remove_shm_files(
                &tally.iter().map(|tally| tally.card.gid.to_string()).collect::<Vec<_>>(),
            );
        }
        written.map(|()| status)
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
                say(format_args!("serving {} until the other runs on it end", self.fabric.path().display()));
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

fn make_directory(path: &Path) -> io::Result<Option<MadeDirectory>> {
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => Ok(Some(MadeDirectory(path.into()))),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
        Err(error) => Err(error),
    }
}

/// Several runs may start on one directory at once, or as its hub stops. Its lock picks the host.
fn join_or_host(fabric: &FabricDir) -> Result<(Client, Option<Hub>)> {
    let join = || Client::connect(fabric).and_then(|mut client| client.hold().map(|()| client));
    let mut attempts = 0;
    loop {
        match Hub::start(fabric, sysfs::Writer::default()) {
            Ok(hub) => return Ok((join()?, Some(hub))),
            Err(HubError::Taken(_)) => {}
            Err(HubError::Io { step, cause, .. }) => return Err(anyhow!("cannot {step}: {cause}")),
        }
        attempts += 1;
        match join() {
            Err(ClientError::Connect { .. } | ClientError::Connection(_)) if attempts < 200 => {
                std::thread::sleep(Duration::from_millis(10));
            }
            joined => return Ok((joined?, None)),
        }
    }
}
