//! `softefa doctor`: whether this machine or a program can be served, and what to do if not.

mod open_mpi;
pub mod trial;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use rustix::fs::{Dir, Mode, OFlags};
use softefa_fabric::topology::NodeName;

use self::trial::{Subject, TrialResult};
use crate::options::RunOptions;
use crate::session::program::{Program, find_on_path};
use crate::session::variables::NodeChoice;
use crate::session::{Session, program};

#[derive(Args)]
pub struct Doctor {
    /// A program to look at; it is not run
    #[arg(trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Grade {
    Ok,
    Warning,
    Problem,
}

type Verdict = (Grade, String);

pub fn run(arguments: &Doctor) -> Result<u8> {
    let mut verdicts = Vec::new();
    let mut libraries = Libraries::default();
    if let Some(name) = arguments.program.first() {
        let program = Program::inspect(name)
            .with_context(|| format!("{} is not a program that can be read", name.display()))?;
        verdicts.push(match &program.loader {
            Ok(loader) => {
                libraries = Libraries::of(&program.path, loader);
                (Grade::Ok, format!("the shim can enter {}", program.path.display()))
            }
            Err(obstacle) => (Grade::Problem, format!("{} {obstacle}", program.path.display())),
        });
    }
    let own = arguments
        .program
        .first()
        .and_then(|name| find_on_path(name))
        .filter(|path| Some(path) != std::env::current_exe().ok().as_ref());
    let files = own.iter().chain(&libraries.0).filter(|path| !path.to_string_lossy().contains("libcuda"));
    verdicts.extend(files.filter(|path| program::has_static_cudart(path)).map(|path| {
        (
            Grade::Warning,
            format!(
                "{} has cudart linked in, and so cannot use --gpus; build it with `--cudart shared`",
                path.display()
            ),
        )
    }));
    let options = RunOptions { timeout: Some(Duration::from_secs(120)), ..RunOptions::default() };
    match Session::start(&options, &[NodeName::numbered(0)]) {
        Ok(mut session) => {
            verdicts.extend(try_libraries(&mut session, &libraries)?);
            session.check_for_panic()?;
        }
        Err(error) => verdicts.push((Grade::Problem, format!("{error:#}"))),
    }
    verdicts.extend(open_mpi_settings(&libraries).into_iter().chain(real_cards()));
    for (grade, text) in &verdicts {
        writeln!(io::stdout(), "{:8} {}", format!("{grade}:"), text.replace(char::is_control, "?"))?;
    }
    Ok(verdicts.iter().any(|(grade, _)| *grade == Grade::Problem).into())
}

/// Lists the libraries that a program is linked with.
#[derive(Default)]
struct Libraries(Vec<PathBuf>);

impl Libraries {
    fn of(program: &Path, loader: &Path) -> Self {
        let listing =
            Command::new(loader).arg("--list").arg(program.canonicalize().unwrap_or_default()).output();
        let listing =
            String::from_utf8_lossy(&listing.map(|output| output.stdout).unwrap_or_default()).into_owned();
        Self(
            listing
                .lines()
                .filter_map(|line| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into()))
                .collect(),
        )
    }

    fn find(&self, stem: &str) -> Option<&PathBuf> {
        self.0.iter().find(|path| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{stem}.so")))
        })
    }
}

fn try_libraries(session: &mut Session, linked: &Libraries) -> Result<Vec<Verdict>> {
    let own_path = std::env::current_exe()?;
    let mut ask = |subject: Subject| {
        let library = linked.find(&subject.to_string()).cloned().unwrap_or(format!("{subject}.so.1").into());
        let words: [OsString; 4] = [
            own_path.clone().into(),
            "try-library".into(),
            subject.to_string().into(),
            library.clone().into(),
        ];
        let mut trial = session.command(&words, NodeChoice::On(&NodeName::numbered(0)));
        trial.env("FI_PROVIDER", "efa").stdin(Stdio::null()).stdout(Stdio::null());
        (TrialResult::from_repr(session.run_to_end(&mut trial)), library.display().to_string())
    };
    let verbs = ask(Subject::Libibverbs);
    let fabric = ask(Subject::Libfabric);
    let judge = |(result, library): &(_, String), if_absent: Verdict, if_no_card: &str| match result {
        Some(TrialResult::Card) => (Grade::Ok, format!("{library} finds the card")),
        Some(TrialResult::NoCard) => (Grade::Problem, format!("{library} {if_no_card}")),
        Some(TrialResult::NoLibrary) => if_absent,
        None => (
            Grade::Problem,
            format!("{library} crashed while it looked for the card; SOFTEFA_LOG=debug shows where"),
        ),
    };
    const INSTALL: &str = "install rdma-core with its providers, such as the package ibverbs-providers";
    let why_no_card = if verbs.0 == Some(TrialResult::Card) {
        "was built without its efa provider; install one that has it, or configure yours with --enable-efa"
    } else {
        "cannot find the card until libibverbs does"
    };
    Ok(vec![
        judge(
            &verbs,
            (Grade::Problem, format!("libibverbs is missing; {INSTALL}")),
            &format!("has no efa provider; {INSTALL}"),
        ),
        judge(&fabric, (Grade::Warning, "libfabric is missing; MPI and NCCL need it".into()), why_no_card),
    ])
}

fn open_mpi_settings(linked: &Libraries) -> Option<Verdict> {
    let installed =
        linked.find("libmpi").cloned().or_else(|| find_on_path("ompi_info".as_ref()))?.canonicalize().ok()?;
    let prefix = installed
        .ancestors()
        .find(|path| path.ends_with("bin") || path.ends_with("lib") || path.ends_with("lib64"))?
        .parent()?;
    let (value, source) = open_mpi::exclusion(prefix)?;
    let grade = if linked.find("libmpi").is_some() { Grade::Problem } else { Grade::Warning };
    Some((
        grade,
        format!(
            "Open MPI will not use the card, since {source} sets mtl to {value}; \
             give mpirun `--mca pml cm --mca mtl ofi`"
        ),
    ))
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
