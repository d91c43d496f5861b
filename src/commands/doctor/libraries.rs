//! Whether rdma-core and libfabric find the card, and which of its features they are too old for.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;

use anyhow::Result;
use softefa_fabric::topology::NodeName;

use super::command_line::{CommandLine, excludes};
use super::linkage::Linkage;
use super::trial::{Subject, TrialResult};
use super::verdict::{Grade, Verdict};
use crate::session::Session;
use crate::session::program::file_contains;
use crate::session::variables::NodeChoice;

const INSTALL: &str = "install rdma-core with its providers, such as the package ibverbs-providers";

/// Gives the release of rdma-core that has each version of libefa's symbols, from its
/// `debian/ibverbs-providers.symbols`.
const LIBEFA_VERSIONS: [(&str, u32); 7] = [
    ("EFA_1.1", 26),
    ("EFA_1.2", 43),
    ("EFA_1.3", 50),
    ("EFA_1.4", 59),
    ("EFA_1.5", 63),
    ("EFA_1.6", 64),
    ("EFA_1.7", 65),
];

pub fn loader_error(program: &Path, error: &str) -> Verdict {
    let needed = LIBEFA_VERSIONS.iter().find(|(version, _)| error.contains(&format!("`{version}'")));
    let remedy = needed.map(|(_, release)| format!("; install rdma-core {release} or later"));
    (Grade::Problem, format!("{} cannot start: {error}{}", program.display(), remedy.unwrap_or_default()))
}

/// Tries the libraries that `program` uses, or without a program those that the loader finds.
pub fn examine(
    session: &mut Session,
    program: Option<&Linkage>,
    command: CommandLine,
) -> Result<Vec<Verdict>> {
    let none = Linkage::default();
    let [verbs, fabric] = ["libibverbs", "libfabric"].map(|stem| program.unwrap_or(&none).library(stem));
    let mut trials = Trials { session, own_path: std::env::current_exe()?.into(), verdicts: Vec::new() };

    let has_card = trials.finds_card(
        Subject::Libibverbs,
        &verbs,
        (Grade::Problem, format!("libibverbs is missing; {INSTALL}")),
        &format!("has no efa provider; {INSTALL}"),
    );
    if has_card {
        // The card has all of these.
        let features = [
            (Subject::SrdWrite, "RDMA write over SRD, which rdma-core 46 added"),
            (Subject::UnsolicitedWriteRecv, "unsolicited write-receive, which rdma-core 52 added"),
        ];
        features.into_iter().for_each(|(subject, feature)| trials.needs(subject, &verbs, feature));
    }
    if !program.is_none_or(Linkage::uses_libfabric) {
        return Ok(trials.verdicts);
    }

    let why_no_card = if !has_card {
        "cannot find the card until libibverbs does"
    } else {
        "was built without its efa provider; install one that has it, or configure yours with --enable-efa"
    };
    let if_absent = (Grade::Warning, "libfabric is missing; MPI and NCCL need it".into());
    if trials.finds_card(Subject::Libfabric, &fabric, if_absent, why_no_card) {
        let write = "the card's RDMA write, which libfabric 1.18 added; it makes each fi_write out of sends and reads";
        trials.needs(Subject::LibfabricWrite, &fabric, write);
        if program.is_none_or(|it| file_contains(&it.program, &["efa-direct"]))
            || command.0.contains(&"efa-direct".into())
        {
            trials.needs(Subject::EfaDirect, &fabric, "the fabric efa-direct, which libfabric 2.1 added");
        }
    }
    if let Some(list) = command.variable("FI_PROVIDER").filter(|list| excludes(&list.to_lowercase(), "efa")) {
        let grade = if program.is_some() { Grade::Problem } else { Grade::Warning };
        let text = format!("libfabric will not use the card, since FI_PROVIDER is {list}; set it to efa");
        trials.verdicts.push((grade, text));
    }
    Ok(trials.verdicts)
}

struct Trials<'a, 'b> {
    session: &'a mut Session<'b>,
    own_path: OsString,
    verdicts: Vec<Verdict>,
}

impl Trials<'_, '_> {
    /// Returns `None` if the library crashes.
    fn ask(&mut self, subject: Subject, library: &Path) -> Option<TrialResult> {
        let words = [self.own_path.clone(), "try-library".into(), subject.to_string().into(), library.into()];
        let mut trial = self.session.command(&words, NodeChoice::On(&NodeName::numbered(0)));
        trial.env("FI_PROVIDER", "efa").stdin(Stdio::null()).stdout(Stdio::null());
        TrialResult::from_repr(self.session.run_to_end(&mut trial))
    }

    fn finds_card(&mut self, subject: Subject, library: &Path, if_absent: Verdict, if_no_card: &str) -> bool {
        let (result, library) = (self.ask(subject, library), library.display());
        self.verdicts.push(match result {
            Some(TrialResult::Yes) => (Grade::Ok, format!("{library} finds the card")),
            Some(TrialResult::No) => (Grade::Problem, format!("{library} {if_no_card}")),
            Some(TrialResult::NoLibrary) => if_absent,
            None => (
                Grade::Problem,
                format!("{library} crashed while it looked for the card; SOFTEFA_LOG=debug shows where"),
            ),
        });
        result == Some(TrialResult::Yes)
    }

    fn needs(&mut self, subject: Subject, library: &Path, feature: &str) {
        if self.ask(subject, library) != Some(TrialResult::Yes) {
            self.verdicts.push((Grade::Warning, format!("{} is too old for {feature}", library.display())));
        }
    }
}
