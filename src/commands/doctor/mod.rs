//! `softefa doctor`: whether this machine or a program can be served, and what to do if not.

mod command_line;
mod libraries;
mod linkage;
mod mpich;
mod open_mpi;
pub mod trial;
mod verdict;
mod wheels;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use rustix::fs::{Dir, Mode, OFlags};
use softefa_fabric::topology::NodeName;

use self::command_line::CommandLine;
use self::linkage::Linkage;
use self::verdict::{Grade, Verdict};
use crate::options::RunOptions;
use crate::session::program::{Program, file_contains};
use crate::session::{self, program};

#[derive(Args)]
pub struct Doctor {
    /// A program to look at, or a launcher with its options and its program; nothing is run
    #[arg(trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

pub fn run(arguments: &Doctor) -> Result<u8> {
    let command = CommandLine(&arguments.program);
    let name = program_in(command);
    let mut verdicts = name.map(examine_file).transpose()?.unwrap_or_default();
    let linkage = name.map(|name| Linkage::of(name).unwrap_or_default());
    verdicts.extend(linkage.iter().flat_map(examine_linkage));

    let options = RunOptions { timeout: Some(Duration::from_secs(120)), ..RunOptions::default() };
    session::open(&options, &[NodeName::numbered(0)], |session| {
        match session {
            Ok(mut session) => {
                if linkage.as_ref().is_none_or(Linkage::uses_libibverbs) {
                    verdicts.extend(libraries::examine(&mut session, linkage.as_ref(), command)?);
                }
                session.check_for_panic()?;
            }
            Err(error) => verdicts.push((Grade::Problem, format!("{error:#}"))),
        }
        conclude(verdicts, linkage.as_ref(), command)
    })
}

/// Adds the verdicts that need no fabric, and prints them all.
fn conclude(mut verdicts: Vec<Verdict>, linkage: Option<&Linkage>, command: CommandLine) -> Result<u8> {
    match linkage {
        Some(linkage) => verdicts.extend(examine_mpi(linkage, command, Grade::Problem)),
        None => {
            let installed =
                ["ompi_info", "mpichversion"].into_iter().filter_map(|it| Linkage::of(it.as_ref()));
            verdicts.extend(installed.flat_map(|mpi| examine_mpi(&mpi, command, Grade::Warning)));
        }
    }
    verdicts.extend(wheels::examine(command));
    verdicts.extend(real_cards());

    for (grade, text) in &verdicts {
        writeln!(io::stdout(), "{:8} {}", format!("{grade}:"), text.replace(char::is_control, "?"))?;
    }
    Ok(verdicts.iter().any(|(grade, _)| *grade == Grade::Problem).into())
}

/// Returns the first word that is a program with RDMA libraries, which may follow a launcher, or else the
/// first.
fn program_in(command: CommandLine<'_>) -> Option<&OsStr> {
    let (first, rest) = command.0.split_first()?;
    let uses_rdma = |word: &&OsString| Linkage::of(word).is_some_and(|it| it.uses_libibverbs());
    let is_launcher = Linkage::of(first).is_some_and(|it| !it.uses_libibverbs());
    Some(rest.iter().filter(|_| is_launcher).find(uses_rdma).unwrap_or(first))
}

fn examine_file(name: &OsStr) -> Result<Vec<Verdict>> {
    let Program { path, loader } = Program::inspect(name)
        .with_context(|| format!("{} is not a program that can be read", name.display()))?;
    let shown = path.display();
    Ok(vec![match loader {
        Err(obstacle) if obstacle.yields_to_mounts() => (
            Grade::Problem,
            format!(
                "{shown} {obstacle}; with --mount it can find the cards and read their counters, but not open one"
            ),
        ),
        Err(obstacle) => (Grade::Problem, format!("{shown} {obstacle}")),
        Ok(_) if program::is_go(&path) => (
            Grade::Warning,
            format!(
                "{shown} is a Go program, so only the C code in it sees the cards and the node's name; \
                 if its Go code reads /sys or /dev/infiniband, use --mount or `softefa vm`"
            ),
        ),
        Ok(_) => (Grade::Ok, format!("the shim can enter {shown}")),
    }])
}

fn examine_linkage(linkage: &Linkage) -> Vec<Verdict> {
    let Linkage { program, libraries, errors } = linkage;
    let mut verdicts: Vec<_> = errors.iter().map(|error| libraries::loader_error(program, error)).collect();
    let own_path = std::env::current_exe().ok();
    let files = [program].into_iter().chain(libraries);
    for path in files.filter(|it| Some(*it) != own_path.as_ref() && !it.to_string_lossy().contains("libcuda"))
    {
        if program::has_static_cudart(path) {
            let text = "has cudart linked in, and so cannot use --gpus; build it with `--cudart shared`";
            verdicts.push((Grade::Warning, format!("{} {text}", path.display())));
        }
    }
    if !libraries.is_empty() && !linkage.uses_libibverbs() {
        let text =
            "names no RDMA library; if it loads one later, `softefa doctor` alone tries this machine's";
        verdicts.push((Grade::Ok, format!("{} {text}", program.display())));
    }
    verdicts
}

fn examine_mpi(linkage: &Linkage, command: CommandLine, grade: Grade) -> Vec<Verdict> {
    match linkage.mpi() {
        Some(library) if file_contains(library, &["ompi_mpi_comm_world"]) => {
            open_mpi::examine(library, linkage, command, grade)
        }
        Some(library) => mpich::examine(library, command, grade),
        None => Vec::new(),
    }
}

/// Looks for real cards with raw system calls, which an enclosing run's shim does not redirect.
fn real_cards() -> Option<Verdict> {
    let directory =
        rustix::fs::open("/sys/class/infiniband", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let names =
        Dir::new(directory).ok()?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    let advice = "programs under softefa see only its cards; run those that need the real ones outside it";
    (!names.is_empty()).then(|| {
        (Grade::Warning, format!("this machine's own {} will be hidden: {advice}", names.join(", ")))
    })
}
