//! Which node a process is on, from the variables that softefa and the launchers have left it.
//!
//! The innermost choice must win, but launchers copy their own environment over that of their ranks. So each
//! choice that softefa makes also leaves a record, in a variable with a new name that no such copy can hide.

use std::num::NonZeroU32;
use std::{env, fmt};

use crate::topology::NodeName;

/// These give a process's rank. The innermost launcher's comes first, because torchrun and mpirun both run
/// inside Slurm steps.
pub const RANK_VARIABLES: [&str; 5] = ["RANK", MPI_RANKS[0], MPI_RANKS[1], MPI_RANKS[2], "SLURM_PROCID"];
const MPI_RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];

/// Each pair gives the number of ranks that a launcher has put on this host, and the number in all.
const TORCHRUN_SIZES: [&str; 2] = ["LOCAL_WORLD_SIZE", "WORLD_SIZE"];
const OPEN_MPI_SIZES: [&str; 2] = ["OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"];
const HYDRA_SIZES: [&str; 2] = ["MPI_LOCALNRANKS", "PMI_SIZE"];

/// Hydra names a rank's host in one of these, depending on its release and its vendor.
const HYDRA_HOSTS: [&str; 3] = ["PMI_HOSTNAME", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME", INTEL_HYDRA_HOST];
const INTEL_HYDRA_HOST: &str = "HYDRA_BSTRAP_LOCALHOST";
const SLURM_HOST: &str = "SLURMD_NODENAME";

/// What `SOFTEFA_NODE` and `SOFTEFA_NODES` say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    pub node: Option<NodeName>,
    /// Ranks are dealt over this many nodes.
    pub nodes: Option<NonZeroU32>,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map_or("", NodeName::as_str);
        write!(f, "{node}:{}", self.nodes.map_or(0, NonZeroU32::get))
    }
}

/// One choice of a node by softefa.
struct Record {
    node: Option<NodeName>,
    /// For the stand-in for ssh, this is the caller's [`Choice`]. For a run it is empty.
    replaced: String,
    /// This is the Slurm step in which the choice was made. Only another step can overrule it.
    slurm_step: String,
}

impl Record {
    fn variable(index: usize) -> String {
        format!("SOFTEFA_PLACED_{index}")
    }

    fn parse(text: &str) -> Self {
        let mut fields = text.splitn(3, '/');
        let mut next = || fields.next().unwrap_or_default();
        Self { node: next().parse().ok(), replaced: next().into(), slurm_step: next().into() }
    }
}

/// Returns the variable that records a run's choice of `node`, or of none.
pub fn record_of_run(node: Option<&NodeName>) -> (String, String) {
    next_record(node, "")
}

/// Returns the variable that records a login on `node`, by a caller whose variables say `replaced`.
pub fn record_of_login(node: &NodeName, replaced: &Choice) -> (String, String) {
    next_record(Some(node), &replaced.to_string())
}

pub fn has_record() -> bool {
    !records().is_empty()
}

/// Returns this process's node, unless nothing has chosen one. `exists` says whether the fabric has a node.
pub(crate) fn node(mut choice: Choice, exists: impl Fn(&NodeName) -> bool) -> Option<NodeName> {
    let host = |name: &&str| text(name)?.parse().ok().filter(&exists);
    let records = records();
    let mut is_in_new_step = false;
    if let Some(last) = records.last() {
        if is_forwarded(&choice, &records) {
            choice = Choice { node: last.node.clone(), nodes: None };
        }
        is_in_new_step = slurm_step() != last.slurm_step;
        // Intel's Hydra forwards the name of a batch job's first host to the ranks on all hosts.
        if is_in_new_step
            && let Some(node) = host(&SLURM_HOST).map(|it| host(&INTEL_HYDRA_HOST).unwrap_or(it))
        {
            // srun forwards softefa's choice, so any other is the program's own.
            return choice.node.filter(|own| Some(own) != last.node.as_ref()).or(Some(node));
        }
    }
    let Some(nodes) = choice.nodes else { return choice.node };
    // With `-launcher fork`, Hydra reaches its hosts without ssh.
    if choice.node.is_none()
        && is_spread(HYDRA_SIZES)
        && let Some(node) = HYDRA_HOSTS.iter().find_map(host)
    {
        return Some(node);
    }
    number_to_deal_by(is_in_new_step).map(|it| NodeName::numbered(it % nodes)).or(choice.node)
}

/// Says whether a launcher has carried `choice` past a login, as Hydra does with all its variables.
fn is_forwarded(choice: &Choice, records: &[Record]) -> bool {
    // Hydra sets no rank under `-pmi-port`.
    let is_launched = RANK_VARIABLES.iter().chain(&HYDRA_SIZES).any(|name| text(name).is_some());
    let mut logins = records.iter().rev().take_while(|record| !record.replaced.is_empty());
    is_launched && logins.any(|login| login.replaced == choice.to_string())
}

/// Returns the rank, or the number of the host where a launcher has several that are not nodes.
fn number_to_deal_by(is_in_new_step: bool) -> Option<u32> {
    let slurm_hosts = number("SLURM_STEP_NUM_NODES").filter(|_| is_in_new_step);
    if slurm_hosts > Some(1) {
        number("SLURM_NODEID")
    } else if is_spread(OPEN_MPI_SIZES) || is_spread(HYDRA_SIZES) {
        None
    } else if is_spread(TORCHRUN_SIZES) {
        // Workers stay with their torchrun, which another launcher may have dealt already.
        let slurm_rank = slurm_hosts.and(number("SLURM_PROCID"));
        first_number(&MPI_RANKS).or(slurm_rank).or(number("GROUP_RANK"))
    } else {
        first_number(&RANK_VARIABLES)
    }
}

fn is_spread([here, all]: [&str; 2]) -> bool {
    number(here).is_some_and(|here| Some(here) < number(all))
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok()
}

fn number(name: &str) -> Option<u32> {
    text(name)?.parse().ok()
}

fn first_number(names: &[&str]) -> Option<u32> {
    names.iter().find_map(|name| number(name))
}

/// Returns a text that differs between Slurm's steps, and between the hosts of one step.
fn slurm_step() -> String {
    let Some(host) = text(SLURM_HOST) else { return String::new() };
    let [job, step] = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| text(name).unwrap_or_default());
    format!("{host}:{job}.{step}")
}

/// Returns the records from the outermost to the innermost.
fn records() -> Vec<Record> {
    (0..).map_while(|index| text(&Record::variable(index))).map(|it| Record::parse(&it)).collect()
}

fn next_record(node: Option<&NodeName>, replaced: &str) -> (String, String) {
    let text = format!("{}/{replaced}/{}", node.map_or("", NodeName::as_str), slurm_step());
    (Record::variable(records().len()), text)
}
