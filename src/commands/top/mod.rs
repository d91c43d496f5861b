//! `softefa top`: a live view of a fabric.

mod view;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use softefa_fabric::control::Client;
use softefa_fabric::telemetry::{CardSnapshot, StatsSnapshot};
use softefa_fabric::topology::ProcessInfo;

use crate::options::FabricOption;
use crate::report::findings;
use crate::report::findings::FindingReport;
use crate::report::symbols::Symbols;
use crate::report::waits::{Scope, Waits};
use crate::session::supervisor::Supervisor;
use crate::session::{fabric_dir, supervisor};

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub fabric: FabricOption,
}

const INTERVAL: Duration = Duration::from_secs(1);
/// Signals are looked for this often.
const TICK: Duration = Duration::from_millis(100);

struct Sample {
    totals: StatsSnapshot,
    /// This is what happened in the last `seconds`.
    recent: StatsSnapshot,
    seconds: f64,
    taken: Instant,
    processes: Vec<ProcessInfo>,
    findings: Vec<FindingReport>,
    waits: Vec<String>,
}

impl Sample {
    fn take(client: &mut Client, symbols: &mut Symbols, earlier: Option<&Self>) -> Result<Self> {
        client.ask_hosts()?;
        let findings = client.findings()?;
        let processes = client.processes()?;
        let totals = client.snapshot()?;
        let taken = Instant::now();
        let mut recent = totals.clone();
        CardSnapshot::subtract_all(&mut recent, earlier.map_or(&totals, |it| &it.totals));
        let seconds = earlier.map_or(INTERVAL, |it| taken - it.taken).as_secs_f64();
        let findings = findings::reports(&findings, &findings, &totals, symbols);
        let waits = Waits::find(client, symbols, &Scope::WHOLE_FABRIC)?.lines();
        Ok(Self { totals, recent, seconds, taken, processes, findings, waits })
    }
}

pub fn run(arguments: &Top) -> Result<u8> {
    ensure!(io::stdout().is_terminal(), "top needs a terminal; `softefa status` prints the same once");
    let (fabric, mut client) = fabric_dir::connect(&arguments.fabric.path(), Duration::ZERO)?;
    let mut signals = Supervisor::new(None)?;
    let ended =
        watch(&mut ratatui::try_init()?, &mut client, &mut signals, &fabric.path().display().to_string());
    ratatui::restore();
    ended.map(|()| 0)
}

fn watch(
    terminal: &mut DefaultTerminal,
    client: &mut Client,
    signals: &mut Supervisor,
    title: &str,
) -> Result<()> {
    let mut symbols = Symbols::default();
    let mut first_row = 0usize;
    let mut sample = Sample::take(client, &mut symbols, None)?;
    while signals.wait(Some(Duration::ZERO)) != supervisor::Event::Interrupted {
        if sample.taken.elapsed() >= INTERVAL {
            sample = Sample::take(client, &mut symbols, Some(&sample))?;
        }
        first_row = first_row.min(sample.totals.len().saturating_sub(1));
        terminal.draw(|frame| view::draw(frame, title, &sample, first_row))?;
        if event::poll(TICK)?
            && let Event::Key(key) = event::read()?
        {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
                KeyCode::Down | KeyCode::Char('j') => first_row += 1,
                KeyCode::Up | KeyCode::Char('k') => first_row = first_row.saturating_sub(1),
                _ => {}
            }
        }
    }
    Ok(())
}
