//! Looks for the faults that break a program. A module uses only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | `results` | Says what was found and what was covered |
//! | `bug` | Shrinks a bug, and measures how often it repeats |
//! | `runner` | Runs trials |
//! | [`known`] | Reads the list of known bugs |
//! | `symptom`, `sanitizer` | Judge a trial |
//! | [`line`] | Makes a trial's command line |
//! | `plan` | Draws trials from the first run |
//! | `fault` | Describes a trial |

mod bug;
mod fault;
pub mod known;
pub mod line;
mod plan;
mod results;
mod runner;
mod sanitizer;
mod symptom;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use softefa_os::stderr::say;

use self::bug::Bug;
use self::fault::Trial;
use self::known::KnownBugs;
use self::line::BaseLine;
use self::plan::Planned;
use self::results::{Ending, Results};
use self::runner::{Interrupted, Job, Outcome, Recording, Runner};
use self::symptom::{Symptom, SymptomKind, UsualOutput, Verdict, judge};
use crate::report::output::OutputFile;
use crate::report::text::{counted, seconds};

/// Unless the user gives a time limit, a trial has this long, and so many times what a run without faults takes.
const SPARE_TIME: Duration = Duration::from_secs(3);
const SLOWDOWN: u32 = 3;
/// A trial that seems to hang gets so many times its limit, in case it is only slow.
const SECOND_CHANCE: u32 = 3;
/// A rule for all nodes is narrowed to so many of them in turn.
const MAX_SENDERS: usize = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Settings {
    pub line: BaseLine,
    pub budget: Duration,
    pub time_limit: Option<Duration>,
    pub jobs: usize,
    pub has_guests: bool,
    pub seed: u64,
    pub known: KnownBugs,
    pub keep: PathBuf,
    pub report: Option<OutputFile>,
    pub junit: Option<OutputFile>,
    pub is_quiet: bool,
}

struct Explorer {
    runner: Runner,
    results: Results,
    usual: UsualOutput,
    time_limit: Duration,
    /// The user has given the time limit, so whatever exceeds it has hung.
    is_limit_final: bool,
    keep: PathBuf,
    deadline: Instant,
    progress: Progress,
}

struct Progress {
    is_quiet: bool,
    shown_at: Instant,
}

impl Progress {
    fn say(&mut self, line: impl std::fmt::Display) {
        self.shown_at = Instant::now();
        if !self.is_quiet {
            say(line);
        }
    }
}

/// A trial that has ended at a place where none has before.
type Suspect = (Symptom, Planned, Outcome);

/// Returns softefa's exit status.
pub fn run(settings: Settings) -> Result<u8> {
    let Settings { line, budget, time_limit, jobs, has_guests, seed, known, keep, report, junit, is_quiet } =
        settings;
    let started = Instant::now();
    let mut progress = Progress { is_quiet, shown_at: started };
    let mut runner = Runner::new(line)?;
    let plain = Trial { seed, ..Trial::default() };
    progress.say("the first run has no faults");
    let mut first = runner.repeat(&plain, 1, time_limit.unwrap_or(budget), Recording::Survey)?.remove(0);
    if !has_passed(&plain, &first) {
        first.last_lines().for_each(|line| say(format_args!("  | {line}")));
        bail!(
            "the first run must pass with --check and no faults, but its status is {}; its output is in {}",
            first.observation.exit_status,
            first.keep(keep.join("first-run"))?.display()
        );
    }
    let survey = first.observation.survey.take().unwrap_or_default();
    ensure!(
        !survey.points.is_empty(),
        "the command used no card, so no fault can reach it; try `softefa doctor -- COMMAND`"
    );
    results::describe(&survey, first.duration).into_iter().for_each(|line| progress.say(line));

    (runner.jobs, runner.isolates) = (jobs, jobs > 1 && !has_guests);
    let duration = rehearse(&mut runner, &plain, first.duration, &mut progress)?;
    let own_limit = Duration::from_secs((SPARE_TIME + duration * SLOWDOWN).as_secs() + 1);
    let plan = plan::draw(&survey, seed, has_guests);
    let mut explorer = Explorer {
        results: Results::new(survey, &plan, known, seed),
        usual: UsualOutput::new(&first.output),
        time_limit: time_limit.unwrap_or(own_limit),
        is_limit_final: time_limit.is_some(),
        deadline: started + budget,
        runner,
        keep,
        progress,
    };
    explorer.results.ending = match explorer.explore(plan.into()) {
        Ok(ending) => ending,
        Err(error) if error.is::<Interrupted>() => Ending::Interrupted,
        Err(error) => {
            say(format_args!("{error:#}"));
            Ending::Error
        }
    };
    explorer.results.deliver(&explorer.runner.line, started.elapsed(), report, junit)
}

fn has_passed(plain: &Trial, outcome: &Outcome) -> bool {
    matches!(judge(plain, &outcome.observation, &outcome.output, &UsualOutput::default()), Verdict::Clean)
}

/// Makes sure that the program passes when trials run side by side, and otherwise runs them one at a time.
/// Returns how long it then takes.
fn rehearse(
    runner: &mut Runner,
    plain: &Trial,
    alone: Duration,
    progress: &mut Progress,
) -> Result<Duration> {
    if runner.jobs == 1 {
        return Ok(alone);
    }
    let limit = SPARE_TIME + alone * SLOWDOWN * SECOND_CHANCE;
    let reason = match runner.repeat(plain, runner.jobs, limit, Recording::Nothing) {
        Ok(all) if all.iter().all(|it| has_passed(plain, it)) => {
            return Ok(all.iter().map(|it| it.duration).fold(Duration::ZERO, Duration::max));
        }
        Ok(_) => "the command fails beside a copy of itself, or in a network of its own",
        Err(error) if error.is::<Interrupted>() => return Err(error),
        Err(_) => "this system gives them no networks of their own",
    };
    progress.say(format_args!("trials run one at a time, since {reason}"));
    (runner.jobs, runner.isolates) = (1, false);
    Ok(alone)
}

impl Explorer {
    fn explore(&mut self, mut plan: VecDeque<Planned>) -> Result<Ending> {
        let (trials, limit) = (counted(plan.len() as u64, "trial"), seconds(self.time_limit));
        self.progress
            .say(format_args!("{trials} to try, {} at a time, each for up to {limit}", self.runner.jobs));
        while !plan.is_empty() {
            if Instant::now() >= self.deadline {
                return Ok(Ending::Budget);
            }
            let mut suspects = Vec::new();
            let mut tried = self.try_until_suspect(&mut plan, &mut suspects);
            // After an interrupt this only lists them.
            for suspect in suspects {
                let investigated = self.investigate(suspect, tried.is_ok());
                tried = tried.and(investigated);
            }
            tried?;
        }
        Ok(Ending::Complete)
    }

    fn try_until_suspect(&mut self, plan: &mut VecDeque<Planned>, suspects: &mut Vec<Suspect>) -> Result<()> {
        let Self { runner, results, usual, time_limit, deadline, progress, .. } = self;
        runner.run(|ended: Option<(Job<Planned>, Outcome)>| {
            if let Some((Job { tag: planned, .. }, outcome)) = ended {
                let verdict = judge(&planned.trial, &outcome.observation, &outcome.output, usual);
                results.count(&planned, &verdict, *time_limit);
                if let Verdict::Bug(symptom) = verdict
                    && !results.add_to_its_bug(&symptom)
                {
                    suspects.push((symptom, planned, outcome));
                }
            }
            if progress.shown_at.elapsed() >= PROGRESS_INTERVAL {
                progress.say(results.progress());
            }
            let planned = (suspects.is_empty() && Instant::now() < *deadline).then(|| plan.pop_front())??;
            Some(Job {
                trial: planned.trial.clone(),
                time_limit: *time_limit,
                recording: Recording::Nothing,
                tag: planned,
            })
        })
    }

    fn investigate(&mut self, (mut symptom, planned, mut outcome): Suspect, may_run: bool) -> Result<()> {
        if self.results.add_to_its_bug(&symptom) {
            return Ok(());
        }
        if symptom.kind == SymptomKind::Hang && !self.is_limit_final && may_run {
            let longer = self.time_limit * SECOND_CHANCE;
            self.progress.say(format_args!("a trial seems to hang, so it gets {}", seconds(longer)));
            let again = self.runner.repeat(&planned.trial, 1, longer, Recording::Nothing);
            outcome =
                again.inspect_err(|_| self.results.note_unfinished(&planned, self.time_limit))?.remove(0);
            let verdict = judge(&planned.trial, &outcome.observation, &outcome.output, &self.usual);
            if outcome.observation.time_out.is_none() && outcome.duration > self.time_limit {
                self.time_limit = Duration::from_secs(outcome.duration.as_secs()) + SPARE_TIME;
            } else if !matches!(verdict, Verdict::Bug(_)) {
                self.results.note_unfinished(&planned, self.time_limit);
            }
            let Verdict::Bug(again) = verdict else { return Ok(()) };
            if self.results.add_to_its_bug(&again) {
                return Ok(());
            }
            symptom = again;
        }
        self.progress.say(format_args!("found: {}", symptom.name));
        let senders = self.results.senders(MAX_SENDERS);
        let bug = self.results.add_bug(Bug::new(symptom, planned, self.time_limit, &outcome, &self.keep)?);
        if may_run {
            bug.shrink(&mut self.runner, &senders, &self.usual, self.deadline)?;
            bug.measure(&mut self.runner, &self.usual)?;
        }
        Ok(())
    }
}
