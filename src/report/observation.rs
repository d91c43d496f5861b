//! What a run tells `explore` of itself. Both are the same program, so this format may change at will.

use serde::{Deserialize, Serialize};
use softefa_device_model::error::FindingKind;

use super::Report;
use super::crashes::Crash;
use super::findings::{self, FindingReport};
use super::survey::Survey;
use super::symbols::SourceLocation;

#[derive(Serialize, Deserialize)]
pub struct Observation {
    pub exit_status: u8,
    /// These are the rules that have matched.
    pub matched: Vec<String>,
    pub crash: Option<Crash>,
    pub misuse: Option<Misuse>,
    pub time_out: Option<TimeOut>,
    pub survey: Option<Survey>,
}

/// The first finding that fails `--check`.
#[derive(Serialize, Deserialize)]
pub struct Misuse {
    pub kind: FindingKind,
    pub lines: Vec<String>,
    pub frames: Vec<SourceLocation>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TimeOut {
    pub is_data_moving: bool,
    /// These explain the hang.
    pub lines: Vec<String>,
    /// This is where the likeliest process polls, if any does.
    pub frames: Vec<SourceLocation>,
}

impl Observation {
    pub fn new(
        report: &Report,
        crash: Option<Crash>,
        time_out: Option<TimeOut>,
        survey: Option<Survey>,
    ) -> Self {
        let misuse = |alike: &[FindingReport]| Misuse {
            kind: alike[0].kind,
            lines: findings::group_lines(alike, false),
            frames: alike[0].frames().to_vec(),
        };
        Self {
            exit_status: report.exit_status,
            matched: report.faults.iter().filter(|it| it.matches > 0).map(|it| it.rule.clone()).collect(),
            misuse: report.findings.chunks(1).find(|it| it[0].fails_check()).map(misuse),
            crash,
            time_out,
            survey,
        }
    }
}
