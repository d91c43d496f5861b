//! Draws one sample.

use std::cmp::Reverse;

use az::{Az, SaturatingAs};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Cell, Paragraph, Row, Table, Wrap};
use softefa_device_model::abi::Counter;
use softefa_device_model::error::Severity;
use softefa_fabric::telemetry::CardSnapshot;
use softefa_os::stderr::printable;

use super::Sample;
use crate::report::text::size;
use crate::report::{Report, Traffic, findings};

pub fn draw(frame: &mut Frame, fabric: &str, sample: &Sample, first_row: usize) {
    let Report { mut traffic, .. } = Report::new(&sample.recent, |_| true);
    traffic.sort_by_key(|pair| Reverse(pair.bytes()));
    let rows = |count: usize| Constraint::Max(count.min(100).az::<u16>() + 3);
    // Most lines wrap once. The box appears only while something waits.
    let wait_rows =
        if sample.waits.is_empty() { Constraint::Length(0) } else { rows(2 * sample.waits.len() - 1) };
    let [title, top, middle, waiting, bottom] = Layout::vertical([
        Constraint::Length(1),
        rows(sample.totals.iter().filter(|it| !it.card.is_removed).count()),
        rows(traffic.len().min(12)),
        wait_rows,
        Constraint::Min(6),
    ])
    .areas(frame.area());
    let keys = "   q quits, ↑ ↓ scroll".dim();
    frame.render_widget(Line::from(vec!["softefa top ".bold(), printable(fabric).into(), keys]), title);
    frame.render_widget(cards(sample, first_row), top);
    frame.render_widget(pairs(sample, &traffic), middle);
    frame.render_widget(waits(sample), waiting);
    frame.render_widget(problems(sample), bottom);
}

fn number(text: impl ToString) -> Cell<'static> {
    Line::from(text.to_string()).right_aligned().into()
}

fn per_second(sample: &Sample, amount: u64) -> u64 {
    (amount as f64 / sample.seconds).saturating_as()
}

/// A column is a heading and a width. Those after the first two hold numbers, but for one without a width.
fn table<'a>(title: &'a str, columns: &[(&'a str, u16)], rows: impl Iterator<Item = Row<'a>>) -> Table<'a> {
    let heading = |(index, &(name, width)): (usize, &(&'a str, u16))| {
        if index < 2 || width == 0 { name.into() } else { number(name) }
    };
    let widths = columns
        .iter()
        .map(|&(_, width)| if width == 0 { Constraint::Fill(1) } else { Constraint::Length(width) });
    let header = Row::new(columns.iter().enumerate().map(heading)).bold().cyan();
    Table::new(rows, widths).header(header).block(Block::bordered().title(title))
}

fn cards(sample: &Sample, first_row: usize) -> Table<'_> {
    let row = |(total, recent): (&CardSnapshot, &CardSnapshot)| {
        let rate = |counter| per_second(sample, recent.counter(counter));
        let processes = sample.processes.iter().filter(|it| it.node == total.card.node);
        let programs: Vec<_> = processes.map(|it| printable(&it.program)).collect();
        let errors = total.errors().map(|(_, count)| count).fold(0, u64::saturating_add);
        let [sends, receives] = total.depths;
        let alarming = |count: u64, color| number(count).fg(if count > 0 { color } else { Color::Reset });
        Row::new([
            total.card.node.to_string().into(),
            total.card.device_name().into(),
            number(size(rate(Counter::TxBytes))),
            number(size(rate(Counter::RxBytes))),
            number(rate(Counter::TxPkts)),
            number(sends),
            number(receives),
            alarming(rate(Counter::RetransPkts), Color::Yellow),
            alarming(errors, Color::Red),
            format!(" {}", programs.join(" ")).into(),
        ])
    };
    let columns = [
        ("node", 10),
        ("card", 10),
        ("out/s", 10),
        ("in/s", 10),
        ("packets/s", 9),
        ("sends", 5),
        ("recvs", 6),
        ("resent/s", 8),
        ("errors", 6),
        (" programs", 0),
    ];
    table(
        "Cards",
        &columns,
        sample
            .totals
            .iter()
            .zip(&sample.recent)
            .filter(|(total, _)| !total.card.is_removed)
            .skip(first_row)
            .map(row),
    )
}

fn pairs<'a>(sample: &Sample, traffic: &[Traffic]) -> Table<'a> {
    let row = |pair: &Traffic| {
        let [sends, reads, writes] =
            [pair.send, pair.read, pair.write].map(|it| number(per_second(sample, it.operations)));
        let bytes = number(size(per_second(sample, pair.bytes())));
        let share = pair.bytes() as f64 / traffic[0].bytes().max(1) as f64;
        let bar = format!(" {}", "■".repeat((share * 30.0).ceil().saturating_as())).green();
        Row::new([
            pair.from.to_string().into(),
            pair.to.to_string().into(),
            bytes,
            sends,
            reads,
            writes,
            bar.into(),
        ])
    };
    let columns = [
        ("from", 10),
        ("to", 10),
        ("bytes/s", 10),
        ("sends/s", 10),
        ("reads/s", 9),
        ("writes/s", 9),
        ("", 0),
    ];
    table("Traffic", &columns, traffic.iter().map(row))
}

fn waits(sample: &Sample) -> Paragraph<'_> {
    let lines: Vec<_> = sample.waits.iter().map(|line| Line::from(printable(line))).collect();
    Paragraph::new(lines).wrap(Wrap { trim: false }).block(Block::bordered().title("Waiting"))
}

fn problems(sample: &Sample) -> Paragraph<'_> {
    let lines = findings::shown(&sample.findings, false).into_iter().map(|alike| {
        Line::from(printable(&findings::headline(alike))).fg(match alike[0].severity {
            Severity::Misuse => Color::Red,
            Severity::Error => Color::Yellow,
            Severity::Note => Color::Reset,
        })
    });
    Paragraph::new(lines.collect::<Vec<_>>())
        .wrap(Wrap { trim: false })
        .block(Block::bordered().title("Findings"))
}
