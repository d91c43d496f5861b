//! Runs trials side by side, each as a `softefa` process with a directory of its own.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::Pid;
use softefa_fabric::environment;
use softefa_os::namespace::give_own_network;
use tempfile::TempDir;

use super::fault::Trial;
use super::line::{BaseLine, GivenOption};
use crate::report::observation::Observation;
use crate::session::supervisor::{Event, Supervisor};

const OUTPUT: &str = "output.txt";
const REPORT: &str = "report.json";
const TRACE: &str = "trace.pftrace";
const OBSERVATION: &str = "observation.json";
/// A program that hangs may print without end, so only so much of each end of its output is read.
const OUTPUT_BYTES: u64 = 1 << 20;
const LINES_SHOWN: usize = 20;

/// Says what is recorded of a trial, beyond its verdict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recording {
    Nothing,
    Trace,
    Survey,
}

pub struct Job<T> {
    pub trial: Trial,
    pub time_limit: Duration,
    pub recording: Recording,
    /// The caller gets this back with the outcome.
    pub tag: T,
}

pub struct Outcome {
    pub observation: Observation,
    pub output: String,
    pub duration: Duration,
    directory: TempDir,
}

/// The user has asked for the end.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

pub struct Runner {
    pub line: BaseLine,
    pub jobs: usize,
    /// Each trial gets its own network, so that none takes the ports of another.
    pub isolates: bool,
    supervisor: Supervisor,
}

impl Runner {
    pub fn new(line: BaseLine) -> Result<Self> {
        Ok(Self { line, jobs: 1, isolates: false, supervisor: Supervisor::new(None)? })
    }

    /// Runs the jobs that `next` gives, until it gives none. `next` first gets each job that has ended since.
    pub fn run<T>(
        &mut self,
        mut next: impl FnMut(Option<(Job<T>, Outcome)>) -> Option<Job<T>>,
    ) -> Result<()> {
        let mut running = HashMap::new();
        let result = self.keep_running(&mut running, &mut next);
        self.supervisor.end_all();
        result
    }

    fn keep_running<T>(
        &mut self,
        running: &mut HashMap<Pid, (Job<T>, TempDir, Instant)>,
        next: &mut impl FnMut(Option<(Job<T>, Outcome)>) -> Option<Job<T>>,
    ) -> Result<()> {
        let mut ended = None;
        loop {
            while running.len() < self.jobs
                && let Some(job) = next(ended.take())
            {
                let directory = tempfile::Builder::new()
                    .prefix("softefa-trial-")
                    .tempdir()
                    .context("cannot make a directory for a trial")?;
                let pid = self.start(&job, directory.path()).context("cannot start a trial")?;
                running.insert(pid, (job, directory, Instant::now()));
            }
            if running.is_empty() {
                return Ok(());
            }
            let Event::Exited(pid, _) = self.supervisor.wait(None) else { bail!(Interrupted) };
            if let Some((job, directory, started)) = running.remove(&pid) {
                ended = Some((job, Outcome::read(directory, started.elapsed())?));
            }
        }
    }

    /// Runs one trial so many times.
    pub fn repeat(
        &mut self,
        trial: &Trial,
        times: usize,
        time_limit: Duration,
        recording: Recording,
    ) -> Result<Vec<Outcome>> {
        let mut jobs = (0..times).map(|_| Job { trial: trial.clone(), time_limit, recording, tag: () });
        let mut outcomes = Vec::new();
        self.run(|ended| {
            outcomes.extend(ended.map(|(_, outcome)| outcome));
            jobs.next()
        })?;
        Ok(outcomes)
    }

    fn start<T>(&mut self, job: &Job<T>, directory: &Path) -> io::Result<Pid> {
        let file = |option, name| GivenOption::new(option, directory.join(name));
        let mut options = vec![file("observation", OBSERVATION), file("report", REPORT)];
        match job.recording {
            Recording::Nothing => {}
            Recording::Trace => options.push(file("trace", TRACE)),
            Recording::Survey => options
                .extend(self.line.options_of_first_run.iter().cloned().chain([GivenOption::flag("survey")])),
        }
        let output = File::options().append(true).create(true).open(directory.join(OUTPUT))?;
        // This path names our own program, even if its file has been replaced since.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("softefa").args(self.line.words(&job.trial, job.time_limit, &options));
        command.env_remove(environment::FABRIC).process_group(0);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        if self.isolates {
            give_own_network(&mut command);
        }
        self.supervisor.spawn(&mut command)
    }
}

impl Outcome {
    fn read(directory: TempDir, duration: Duration) -> Result<Self> {
        let output =
            both_ends(&directory.path().join(OUTPUT)).context("cannot read the output of a trial")?;
        let Ok(bytes) = fs::read(directory.path().join(OBSERVATION)) else {
            // softefa has refused its options, or has a bug, and its last line says which.
            bail!(
                "{}",
                output.lines().last().unwrap_or("a trial was killed").trim_start_matches("softefa: ")
            );
        };
        Ok(Self { observation: serde_json::from_slice(&bytes)?, output, duration, directory })
    }

    pub fn last_lines(&self) -> impl Iterator<Item = &str> {
        self.output.lines().skip(self.output.lines().count().saturating_sub(LINES_SHOWN))
    }

    /// Saves the output, the report and any trace in a directory.
    pub fn keep(&self, directory: PathBuf) -> Result<PathBuf> {
        let save = || {
            fs::create_dir_all(&directory)?;
            for name in [REPORT, TRACE].into_iter().filter(|name| self.directory.path().join(name).exists()) {
                fs::copy(self.directory.path().join(name), directory.join(name))?;
            }
            fs::write(directory.join(OUTPUT), &self.output)
        };
        save().with_context(|| {
            format!("cannot write {}; choose another place with --keep", directory.display())
        })?;
        Ok(directory)
    }
}

fn both_ends(path: &Path) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.by_ref().take(OUTPUT_BYTES).read_to_end(&mut bytes)?;
    let tail = file.metadata()?.len().saturating_sub(OUTPUT_BYTES);
    if tail > OUTPUT_BYTES {
        bytes.extend(format!("\nsoftefa: {} bytes are left out here\n", tail - OUTPUT_BYTES).bytes());
        file.seek(SeekFrom::Start(tail))?;
    }
    file.take(OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
