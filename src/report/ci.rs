//! Results for a CI system: a JUnit file, and annotations under GitHub Actions.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use softefa_os::stderr::printable;

use super::findings::{self, FindingReport};
use super::output::OutputFile;
use super::symbols::SourceLocation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Passed,
    Skipped,
    /// It is worth a look, but fails nothing.
    Warned,
    Failed,
}

pub struct Case {
    /// This stays the same from run to run, so that a CI system can follow it.
    pub name: String,
    pub outcome: Outcome,
    /// The first line is the headline.
    pub lines: Vec<String>,
    pub frames: Vec<SourceLocation>,
}

impl Case {
    /// Returns a case for each group of findings that the summary shows.
    pub fn of_findings(all: &[FindingReport], has_failed: bool, is_checked: bool) -> Vec<Self> {
        let case = |alike: &[FindingReport]| {
            let (first, frames) = (&alike[0], alike[0].frames().to_vec());
            let place = frames
                .iter()
                .find_map(|it| it.function.as_ref())
                .map_or(String::new(), |it| format!(" in {it}"));
            Self {
                name: format!("{}[{}]{place}", first.severity, first.kind),
                outcome: if is_checked && first.fails_check() { Outcome::Failed } else { Outcome::Warned },
                lines: findings::group_lines(alike, has_failed),
                frames,
            }
        };
        findings::shown(all, has_failed).into_iter().map(case).collect()
    }

    fn text(&self) -> String {
        self.lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }

    fn to_junit(&self) -> TestCase {
        let mut status = match self.outcome {
            Outcome::Passed | Outcome::Warned => TestCaseStatus::success(),
            Outcome::Skipped => TestCaseStatus::skipped(),
            Outcome::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        };
        status.set_message(xml_text(&printable(self.lines.first().unwrap_or(&self.name))));
        status.set_description(xml_text(&self.text()));
        let mut case = TestCase::new(xml_text(&printable(&self.name)), status);
        case.set_classname("softefa");
        if matches!(self.outcome, Outcome::Passed | Outcome::Warned) {
            case.set_system_out(xml_text(&self.text()));
        }
        case
    }

    /// Returns a workflow command, at the innermost line that is in the repository.
    fn annotation(&self, repository: &Path) -> Option<String> {
        let level = match self.outcome {
            Outcome::Failed => "error",
            Outcome::Warned => "warning",
            Outcome::Passed | Outcome::Skipped => return None,
        };
        let data = |text: &str| text.replace('%', "%25").replace('\n', "%0A");
        let property = |text: &str| data(&printable(text)).replace(':', "%3A").replace(',', "%2C");
        let place = |frame: &SourceLocation| {
            let path = Path::new(frame.file.as_ref()?).canonicalize().ok()?;
            Some(format!(
                "file={},line={},",
                property(path.strip_prefix(repository).ok()?.to_str()?),
                frame.line?
            ))
        };
        let place = self.frames.iter().find_map(place).unwrap_or_default();
        Some(format!("::{level} {place}title=softefa%3A {}::{}", property(&self.name), data(&self.text())))
    }
}

/// XML cannot hold these two, even as references.
fn xml_text(text: &str) -> String {
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

pub fn write_junit(file: OutputFile, suite_name: &str, cases: &[Case]) -> Result<()> {
    let (mut report, mut suite) = (Report::new("softefa"), TestSuite::new(suite_name));
    suite.add_test_cases(cases.iter().map(Case::to_junit));
    report.add_test_suite(suite);
    file.write(|out| Ok(report.serialize(out)?))
}

/// Does nothing except under GitHub Actions, whose runner reads stderr too.
pub fn annotate(cases: &[Case]) {
    if env::var_os("GITHUB_ACTIONS").is_some_and(|it| it == "true") {
        let repository = PathBuf::from(env::var_os("GITHUB_WORKSPACE").unwrap_or(".".into()));
        let repository = repository.canonicalize().unwrap_or(repository);
        for line in cases.iter().filter_map(|case| case.annotation(&repository)) {
            let _ = writeln!(std::io::stderr(), "{line}");
        }
    }
}
