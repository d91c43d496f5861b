//! One bug: shrinks the trial that has shown it, and measures how often it repeats.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use softefa_fabric::telemetry::fingerprint;
use softefa_fabric::topology::NodeName;

use super::fault::{Trial, TrialKind};
use super::plan::Planned;
use super::runner::{Outcome, Recording, Runner};
use super::symptom::{Symptom, UsualOutput, Verdict, judge};

const REPEATS: usize = 4;
/// A simpler trial must show the bug so many times in a row, or its line would be of little use.
const CONFIRMATIONS: usize = 2;
const MAX_SHRINK_STEPS: usize = 24;

pub struct Bug {
    pub symptom: Symptom,
    pub trial: Trial,
    pub kind: TrialKind,
    /// This is the index of the point in the survey that the trial strikes.
    pub point: Option<usize>,
    pub time_limit: Duration,
    /// Counts the planned trials that have ended at this place.
    pub trials: usize,
    /// The trial was run again so many times, and so many of those showed the bug.
    pub runs: usize,
    pub repeats: usize,
    pub kept_in: PathBuf,
    /// This is the trial as it was before shrinking.
    original: Trial,
}

impl Bug {
    pub fn new(
        symptom: Symptom,
        planned: Planned,
        time_limit: Duration,
        outcome: &Outcome,
        keep: &Path,
    ) -> Result<Self> {
        let Planned { kind, trial, point } = planned;
        let name =
            format!("{}-{:08x}", symptom.kind, fingerprint((&symptom.name, trial.rules())) >> u32::BITS);
        let kept_in = outcome.keep(keep.join(name))?;
        Ok(Self {
            original: trial.clone(),
            symptom,
            trial,
            kind,
            point,
            time_limit,
            trials: 1,
            runs: 0,
            repeats: 0,
            kept_in,
        })
    }

    /// Runs a trial, and returns the runs that have shown this bug.
    fn showings(
        &self,
        runner: &mut Runner,
        trial: &Trial,
        times: usize,
        recording: Recording,
        usual: &UsualOutput,
    ) -> Result<Vec<(Symptom, Outcome)>> {
        let shows = |outcome: Outcome| match judge(trial, &outcome.observation, &outcome.output, usual) {
            Verdict::Bug(symptom) if symptom.is_like(&self.symptom) => Some((symptom, outcome)),
            _ => None,
        };
        Ok(runner.repeat(trial, times, self.time_limit, recording)?.into_iter().filter_map(shows).collect())
    }

    fn adopt(&mut self, showings: Vec<(Symptom, Outcome)>) -> Result<()> {
        if let Some((symptom, outcome)) = showings.into_iter().next() {
            self.symptom = symptom;
            outcome.keep(self.kept_in.clone())?;
        }
        Ok(())
    }

    pub fn shrink(
        &mut self,
        runner: &mut Runner,
        senders: &[NodeName],
        usual: &UsualOutput,
        deadline: Instant,
    ) -> Result<()> {
        let mut candidates = self.trial.simpler(senders).into_iter();
        let mut refuted = Vec::new();
        for _ in (0..MAX_SHRINK_STEPS).take_while(|_| Instant::now() < deadline) {
            let Some(candidate) = candidates.find(|it| !refuted.contains(it)) else { break };
            let showings = self.showings(runner, &candidate, CONFIRMATIONS, Recording::Nothing, usual)?;
            if showings.len() == CONFIRMATIONS {
                candidates = candidate.simpler(senders).into_iter();
                self.trial = candidate;
                self.adopt(showings)?;
            } else {
                refuted.push(candidate);
            }
        }
        Ok(())
    }

    pub fn measure(&mut self, runner: &mut Runner, usual: &UsualOutput) -> Result<()> {
        let mut showings = self.showings(runner, &self.trial, REPEATS, Recording::Trace, usual)?;
        // The mildest fault may lie at the edge of a race, and a line that always works is worth more.
        if showings.len() < REPEATS && self.trial != self.original {
            let of_original = self.showings(runner, &self.original, REPEATS, Recording::Trace, usual)?;
            if of_original.len() > showings.len() {
                (self.trial, showings) = (self.original.clone(), of_original);
            }
        }
        (self.runs, self.repeats) = (REPEATS, showings.len());
        self.adopt(showings)
    }
}
