//! `run --slurm`: one run over all the hosts of a Slurm allocation.
//!
//! The run starts a helper on each host, in a step of its own. A helper makes a copy of the run's scratch
//! directory under the same path, with a hub in it, so the variables that launchers carry between hosts hold
//! everywhere. The run and its helpers talk in lines of JSON, over that step's stdin and stdout:
//!
//! 1. The run sends its [`Plan`] and a new key.
//! 2. Each helper answers with a [`Greeting`].
//! 3. The run sends all the hubs' addresses. It calls each of them, and each calls those after its own.
//! 4. Each helper answers once its links are up, and serves until its stdin closes.

pub mod helper;
pub mod prolog;

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Pid;
use rustix::rand::GetRandomFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softefa_fabric::control::Client;
use softefa_fabric::topology::{MAX_HOSTS, NodeName, NodeSpec, RunId};
use softefa_hub::{HubConfig, Links, SharedKey};

use super::fabric_dir::{self, RETRY_INTERVAL};
use super::supervisor::{Event, Supervisor};
use crate::options::RunOptions;
use crate::scratch::Scratch;

const LINK_PATIENCE: Duration = Duration::from_secs(60);
/// The helpers have this long to remove their files.
const END_PATIENCE: Duration = Duration::from_secs(10);

/// All that a host needs to know of the run.
#[derive(Serialize, Deserialize)]
struct Plan {
    run: RunId,
    scratch: PathBuf,
    /// Tells whether a host that finds the scratch directory there already is the run's own machine.
    boot_id: String,
    spec: NodeSpec,
    has_gpus: bool,
    no_shm: bool,
    /// The user's own task prolog runs before softefa's.
    users_prolog: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    node: NodeName,
    /// A host on the run's own machine has no hub, and uses the run's.
    address: Option<String>,
}

/// Returns the name of this host, as Slurm has it if this is one of its hosts.
pub fn this_host() -> Result<NodeName> {
    let name = env::var("SLURMD_NODENAME");
    let name = name.unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into());
    name.parse().with_context(|| format!("this host's name, {name}, cannot be that of a node"))
}

fn boot_id() -> Result<String> {
    // The extra dot keeps an enclosing run's shim from answering.
    fs::read_to_string("/proc/./sys/kernel/random/boot_id").context("cannot read this machine's boot id")
}

fn send(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    Ok(to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn await_links(client: &mut Client) -> Result<()> {
    fabric_dir::await_links(client, Instant::now() + LINK_PATIENCE)
        .context("the hosts must reach each other on any TCP port")
}

/// The step of helpers. Dropping it lets them end.
pub struct Allocation {
    pub nodes: Vec<NodeName>,
    srun: Pid,
    to_helpers: io::PipeWriter,
    from_helpers: Receiver<String>,
}

impl Allocation {
    /// Starts the helpers, and adds their links and nodes to the `config` of the run's own hub.
    pub fn start(
        (run, options): (RunId, &RunOptions),
        scratch: &Scratch,
        supervisor: &mut Supervisor,
        config: &mut HubConfig,
    ) -> Result<Self> {
        let hosts = env::var("SLURM_JOB_NUM_NODES").ok().and_then(|it| it.parse().ok());
        let hosts: usize =
            hosts.context("--slurm needs an allocation; run it in a batch script, or under salloc")?;
        ensure!(hosts < MAX_HOSTS, "--slurm takes up to {} hosts, and this job has {hosts}", MAX_HOSTS - 1);
        let plan = Plan {
            run,
            scratch: scratch.path().into(),
            boot_id: boot_id()?,
            spec: config.default_spec.clone(),
            has_gpus: options.gpus,
            no_shm: options.no_shm,
            users_prolog: env::var_os(prolog::VARIABLE).filter(|it| !it.is_empty()),
        };
        prolog::install(scratch, &plan)?;
        let mut key = [0; 32];
        rustix::rand::getrandom(&mut key, GetRandomFlags::empty())?;

        let mut allocation = Self::spawn(hosts, supervisor).context("cannot run srun")?;
        send(&allocation.to_helpers, &(plan, key))?;
        let mut peers = Vec::new();
        for _ in 0..hosts {
            let Greeting { node, address } = allocation.receive(supervisor)?;
            config.nodes.extend(address.is_none().then(|| (node.clone(), NodeSpec::default())));
            peers.extend(address);
            allocation.nodes.push(node);
        }
        send(&allocation.to_helpers, &peers)?;
        config.links = Some(Links { listener: None, peers, key: SharedKey::from(key), is_quiet: true });
        Ok(allocation)
    }

    fn spawn(hosts: usize, supervisor: &mut Supervisor) -> io::Result<Self> {
        let ((input, to_helpers), (answers, output)) = (io::pipe()?, io::pipe()?);
        let mut srun = Command::new("srun");
        srun.args(["--job-name=softefa", "--overlap", "--export=ALL", "--mpi=none", "--cpu-bind=none"]);
        srun.args(["--input=all", "--kill-on-bad-exit", "--quiet", "--wait=0", "--ntasks-per-node=1"]);
        srun.args([format!("--nodes={hosts}"), format!("--ntasks={hosts}")]);
        srun.arg(env::current_exe()?).arg("slurm-helper");
        // These would change the step's output, or add to it.
        for name in ["SLURM_LABELIO", "SLURM_STDOUTMODE", "SRUN_OUTPUT", prolog::VARIABLE] {
            srun.env_remove(name);
        }
        // The hubs must outlast the run's processes, even after Ctrl-C, to say what those did.
        let srun = supervisor.spawn_apart(srun.stdin(input).stdout(Stdio::from(output)).process_group(0))?;
        let (lines, from_helpers) = mpsc::channel();
        let read =
            move || BufReader::new(answers).lines().map_while(Result::ok).try_for_each(|it| lines.send(it));
        thread::Builder::new().name("softefa-srun".into()).spawn(read)?;
        Ok(Self { nodes: Vec::new(), srun, to_helpers, from_helpers })
    }

    /// Skips whatever else the step prints, such as the output of a site's prolog.
    fn receive<T: DeserializeOwned>(&self, supervisor: &mut Supervisor) -> Result<T> {
        loop {
            match self.from_helpers.recv_timeout(RETRY_INTERVAL).map(|line| serde_json::from_str(&line)) {
                Ok(Ok(message)) => return Ok(message),
                Err(RecvTimeoutError::Disconnected) => {
                    bail!("the step that starts a hub on each host has failed")
                }
                _ if supervisor.wait(Some(Duration::ZERO)) == Event::Nothing => {}
                _ => bail!("the run has ended before each host had its hub"),
            }
        }
    }

    /// Returns once every host is linked with every other.
    pub fn await_links(&self, client: &mut Client, supervisor: &mut Supervisor) -> Result<()> {
        self.nodes.iter().try_for_each(|_| self.receive::<NodeName>(supervisor).map(drop))?;
        await_links(client)
    }

    pub fn end(self, supervisor: &mut Supervisor) {
        drop(self.to_helpers);
        supervisor.await_end_of(self.srun, END_PATIENCE);
    }
}
