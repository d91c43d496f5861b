//! The guest kernel's console, kept until there is a reason to show it.

use std::collections::VecDeque;
use std::io::{self, Write};

const KEPT_LINES: usize = 500;
const KEPT_REPORTS: usize = 8;
/// With these the kernel begins a WARN, a BUG, an oops, or a report of lockdep, a sanitizer, the slab allocator or
/// kmemleak. The last is init's.
const REPORTS: [&str; 12] = [
    "WARNING:",
    "BUG:",
    "kernel BUG at",
    "Oops",
    "general protection fault",
    "Unable to handle kernel",
    "Internal error:",
    "UBSAN:",
    "INFO: trying to register non-static key",
    "BUG ",
    "unreferenced object",
    AUDIT,
];
/// The DMA API's checks say this of MRs that share a page, which RDMA allows.
const OVERLAP: &str = "overlapping mappings";
pub const AUDIT: &str = "audit: ";

#[derive(Default)]
pub struct Console {
    recent: VecDeque<String>,
    /// Each has the lines from its start to that of the next. The first may have caused the rest.
    pub reports: Vec<Report>,
    /// This is the reason that the kernel gave for its panic.
    pub panic: Option<String>,
    /// The kernel has printed all that it will about its panic.
    pub has_halted: bool,
    /// The latest report is not kept, because it is a false alarm or one too many.
    is_skipping: bool,
}

pub struct Report {
    /// A WARN's own text comes before its start, as does the slab allocator's diagnosis.
    pub cause: Option<String>,
    pub lines: Vec<String>,
}

impl Console {
    pub fn record(&mut self, line: &[u8]) {
        let line: String =
            String::from_utf8_lossy(line).chars().filter(|&c| c == '\t' || !c.is_control()).collect();
        tracing::debug!(target: "console", "{line}");
        let message = without_prefix(&line);
        if let Some(reason) = message.strip_prefix("Kernel panic - not syncing: ") {
            self.panic.get_or_insert(reason.into());
        }
        self.has_halted |= message.starts_with("---[ end Kernel panic");
        // The slab allocator ends its own report with a WARN.
        if REPORTS.iter().any(|it| message.starts_with(it))
            && !(message.contains("mm/slub.c") && self.first_report().is_some())
        {
            let cause = self.cause();
            self.is_skipping =
                self.reports.len() == KEPT_REPORTS || cause.as_ref().is_some_and(|it| it.contains(OVERLAP));
            self.reports.extend((!self.is_skipping).then_some(Report { cause, lines: Vec::new() }));
        }
        if let Some(report) =
            self.reports.last_mut().filter(|it| !self.is_skipping && it.lines.len() < KEPT_LINES)
        {
            report.lines.push(message.into());
        }
        if self.recent.len() == KEPT_LINES {
            self.recent.pop_front();
        }
        self.recent.push_back(line);
    }

    fn cause(&self) -> Option<String> {
        let earlier: Vec<_> = self.recent.iter().rev().take(3).map(|it| without_prefix(it)).collect();
        let cause = match earlier.iter().position(|it| it.contains("[ cut here ]")) {
            Some(cut) => earlier[..cut].last(),
            None => earlier.iter().find(|it| !it.starts_with("===")).filter(|it| it.starts_with('[')),
        };
        cause.map(|it| it.to_string())
    }

    pub fn first_report(&self) -> Option<&str> {
        self.reports.first().map(|it| &*it.lines[0])
    }

    pub fn show(&self) {
        print(&self.recent);
    }

    pub fn show_reports(&self) {
        print(self.reports.iter().flat_map(|it| &it.lines));
    }
}

fn print<'a>(lines: impl IntoIterator<Item = &'a String>) {
    let text: String = lines.into_iter().flat_map(|line| [line, "\n"]).collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Skips the time and the caller, each in brackets.
fn without_prefix(mut line: &str) -> &str {
    while let Some((_, rest)) = line
        .strip_prefix('[')
        .and_then(|line| line.split_once(']'))
        .filter(|(field, _)| field.ends_with(|c: char| c.is_ascii_digit()))
    {
        line = rest;
    }
    line.trim_start()
}

#[cfg(test)]
mod tests {
    fn is_report(line: &str) -> bool {
        let mut console = super::Console::default();
        console.record(line.as_bytes());
        console.first_report().is_some()
    }

    #[test]
    fn mrs_may_overlap() {
        let mut console = super::Console::default();
        for cause in
            ["DMA-API: exceeded 7 overlapping mappings of cacheline 0x2f0000", "DMA-API: a real error"]
        {
            for line in ["------------[ cut here ]------------", cause, "WARNING: CPU: 0", "f+0x1/0x2"] {
                console.record(line.as_bytes());
            }
        }
        let reports: Vec<_> =
            console.reports.iter().map(|it| (it.cause.as_deref(), it.lines.len())).collect();
        assert_eq!(reports, [(Some("DMA-API: a real error"), 2)]);
    }

    #[test]
    fn reports_are_known_by_how_they_begin() {
        assert!(is_report("[   3.1] WARNING: CPU: 0 PID: 1 at efa_main.c:10"));
        assert!(is_report("[   3.1][  T12] BUG: KASAN: slab-use-after-free in efa_remove"));
        assert!(is_report("[   3.1] WARNING: possible circular locking dependency detected\r"));
        assert!(is_report("kernel BUG at mm/slub.c:1!"));
        assert!(!is_report("[   0.1] RETBleed: WARNING: Spectre v2 mitigation leaves CPU vulnerable"));
        assert!(!is_report("[   3.1] efa: loading out-of-tree module taints kernel."));
    }
}
