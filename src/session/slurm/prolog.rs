//! The task prolog, which gives a task the run's variables if `srun --export` has left them behind.
//!
//! Slurm runs it before each task, in that task's environment, and obeys the `export` lines that it prints.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use softefa_fabric::environment;
use softefa_fabric::topology::FabricDir;

use super::{Plan, this_host};
use crate::scratch::{self, Scratch};
use crate::session::variables::{self, NodeChoice};

pub const NAME: &str = "softefa-task-prolog";
/// srun takes this for its `--task-prolog`.
pub const VARIABLE: &str = "SLURM_TASK_PROLOG";
const PLAN: &str = "slurm.json";

pub fn path(scratch: &Scratch) -> PathBuf {
    scratch.programs().join(NAME)
}

pub(super) fn install(scratch: &Scratch, plan: &Plan) -> Result<()> {
    scratch.stand_in_for(NAME)?;
    fs::write(scratch.programs().join(PLAN), serde_json::to_vec(plan)?)
        .context("cannot write the task prolog's plan")
}

pub fn run(own_path: &Path) -> Result<u8> {
    let plan = fs::read(own_path.with_file_name(PLAN)).context("cannot read the task prolog's plan")?;
    let Plan { run, scratch, has_gpus, no_shm, users_prolog, .. } = serde_json::from_slice(&plan)?;
    if let Some(prolog) = users_prolog {
        let status =
            Command::new(&prolog).status().with_context(|| format!("cannot run {}", prolog.display()))?;
        if !status.success() {
            return Ok(1);
        }
    }
    if environment::runs().contains(&run) && variables::enclosing_run().is_some() {
        return Ok(0);
    }
    let (shim, fabric) = (scratch::shim_in(&scratch), FabricDir::new(scratch::fabric_in(&scratch)));
    let mut variables =
        variables::attaching(&shim, has_gpus.then_some(&scratch), &fabric, NodeChoice::On(&this_host()?));
    variables.push(variables::joining(run));
    variables.push((VARIABLE.into(), own_path.into()));
    variables.extend(no_shm.then(|| (variables::SHM_TRANSFER.into(), "0".into())));
    for (name, value) in
        variables.iter().filter(|(name, value)| !value.is_empty() || env::var_os(name).is_some())
    {
        writeln!(io::stdout(), "export {name}={}", value.display())?;
    }
    Ok(0)
}
